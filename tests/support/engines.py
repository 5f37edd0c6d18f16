"""Three clipped steps under a data-parallel engine, and the same steps by plain transformers on the global batch."""

import contextlib
import copy
from dataclasses import dataclass, fields, replace

import torch
from torch.nn.parallel import DistributedDataParallel

import oslo
from oslo.parallel.data.deepspeed_setup import forget_last_mpu, skip_inference_all_reduce
from tests.support import models
from tests.support.compare import assert_same, outputs_of, weights

RATE, STEPS, ACCUMULATED, ROWS = 0.5, 3, 2, 5


@dataclass(frozen=True)
class Recipe:
    engine: str = "ddp"  # or "plain" for one replica, "zero0" to "zero3", "fsdp", or "hsdp" in groups of two
    name: str = "GPT2LMHeadModel"  # whose embedding is tied
    fused: bool = True
    clip: float = 0.3
    offload: bool = False
    checkpointing: str | None = None  # "reentrant" or "non-reentrant"
    frozen: tuple[str, ...] = ()
    dtype: torch.dtype = torch.float32  # of the weights that compute; those that are updated are fp32
    autocast: bool = False

    def __str__(self):
        changed = [field.name for field in fields(self)[1:] if getattr(self, field.name) != field.default]
        return " ".join([self.engine, *(f"{name}={getattr(self, name)}" for name in changed)])

    def prepare(self, model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not any(part in name for part in self.frozen))
        if self.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": self.checkpointing == "reentrant"})
        return model.train()

    @property
    def fsdp_arguments(self):
        if self.engine not in ("fsdp", "hsdp"):
            return {}
        return {
            "fsdp": True,
            "fsdp_shard_size": 2 if self.engine == "hsdp" else None,
            "fsdp_cpu_offload": self.offload,
            "fsdp_param_dtype": None if self.dtype == torch.float32 else self.dtype,
        }

    def casting(self):
        return torch.autocast("cpu", torch.bfloat16, enabled=self.autocast)

    def batch(self, step, part, replica):
        """All have the same number of targets, so the mean of their means is the mean over the global batch."""
        return models.labelled(self.name, ROWS, seed=100 * step + 10 * part + replica)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=RATE, momentum=0.9)


def reference(recipe, replicas):
    """Each step's gradient norm, and the final weights."""
    stored = torch.float32 if recipe.fsdp_arguments else recipe.dtype  # FSDP2 casts only what it gathers
    master = recipe.prepare(models.plain(recipe.name).to(stored).float())
    optimizer, norms = sgd(master.parameters()), []
    for step in range(STEPS):
        parts = [recipe.batch(step, part, replica) for part in range(ACCUMULATED) for replica in range(replicas)]
        model = copy.deepcopy(master).to(recipe.dtype)
        with recipe.casting():
            loss = model(**{key: torch.cat([part[key] for part in parts]) for key in parts[0]}).loss
        loss.backward()
        for kept, used in zip(master.parameters(), model.parameters(), strict=True):
            kept.grad = None if used.grad is None else used.grad.float()
        norms.append(torch.nn.utils.clip_grad_norm_(master.parameters(), recipe.clip))
        assert norms[-1] > recipe.clip
        optimizer.step()
    return torch.stack(norms), weights(master.to(stored))


def start_deepspeed(model, optimizer, config, with_mpu=True):
    """As a user would. `optimizer` may be a function of the trained parameters."""
    import deepspeed

    skip_inference_all_reduce()
    forget_last_mpu()
    any_optimizer = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    return deepspeed.initialize(
        model=model.gpu_modules(),
        model_parameters=[parameter for parameter in model.gpu_parameters() if parameter.requires_grad],
        optimizer=optimizer,
        mpu=model.mpu if with_mpu else None,
        config={"train_micro_batch_size_per_gpu": ROWS, "gradient_clipping": 0, **any_optimizer, **config},
    )[0]


def deepspeed_engine(model, recipe, with_mpu=True):
    zero = {"stage": int(recipe.engine[-1]), "reduce_bucket_size": 2000, "allgather_bucket_size": 2000}
    if recipe.engine == "zero3":
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 2000}
    if recipe.offload:
        zero["offload_optimizer"] = {"device": "cpu"}
        zero |= {"offload_param": {"device": "cpu"}} if recipe.engine == "zero3" else {}
    config = {
        "gradient_accumulation_steps": ACCUMULATED,
        "gradient_clipping": recipe.clip,
        "bf16": {"enabled": recipe.dtype == torch.bfloat16},
        "fp16": {"enabled": recipe.dtype == torch.float16, "initial_scale_power": 8},
        "torch_autocast": {"enabled": recipe.autocast, "dtype": "bfloat16"},
        "zero_optimization": zero,
    }
    return start_deepspeed(model, sgd, config, with_mpu)


class Training:
    """The loops that users write."""

    def __init__(self, recipe, layout):
        self.recipe, self.layout = recipe, layout
        model = models.sharded(recipe.name, layout, recipe.fused, 2, fsdp=recipe.fsdp_arguments)
        self.model = self.wrapped = recipe.prepare(model)
        if recipe.engine.startswith("zero"):
            self.wrapped = deepspeed_engine(self.model, recipe)
            return
        self.optimizer = sgd(self.model.gpu_parameters())
        if recipe.engine == "ddp":
            group = self.model.mpu.get_data_parallel_group()
            self.wrapped = DistributedDataParallel(self.model.gpu_modules(), process_group=group)

    def step(self, step):
        """Returns the gradient norm, or None if the engine does not tell."""
        replica = self.model.mpu.get_data_parallel_rank()
        batches = [self.recipe.batch(step, part, replica) for part in range(ACCUMULATED)]
        return self._with_deepspeed(batches) if self.recipe.engine.startswith("zero") else self._with_torch(batches)

    def _with_deepspeed(self, batches):
        engine = self.wrapped
        for batch in batches:
            if self.layout.schedule == "1f1b":
                for output in outputs_of(engine(**batch)):
                    engine.backward(output.loss)
            else:
                oslo.forward_backward(engine, **batch)
            engine.step()
        return engine.get_global_grad_norm()

    def _with_torch(self, batches):
        for batch in batches:
            waits = self.recipe.engine == "ddp" and batch is not batches[-1]
            with self.wrapped.no_sync() if waits else contextlib.nullcontext(), self.recipe.casting():
                oslo.forward_backward(self.wrapped, loss_weight=1 / ACCUMULATED, **batch)
        norm = self.model.clip_grad_norm_(self.recipe.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


def train(recipe, layout, folder=None):
    training = Training(recipe, layout)
    norms = [training.step(step) for step in range(STEPS)]
    if folder:
        training.model.save_pretrained_with_parallel(folder / "split")
        training.model.save_pretrained(folder / "merged")
    return None if norms[0] is None else torch.tensor(list(map(float, norms))), weights(training.model)


def check_training(ranks, recipe, layout, folder=None):
    """Returns the reference's weights."""
    expected_norms, expected = reference(recipe, layout.data)
    norms, results = zip(*ranks.run(layout.size, train, recipe, layout, folder), strict=True)
    assert_same(results, expected)
    if recipe.engine != "zero0":  # which keeps no norm in fp32
        assert_same(norms, expected_norms)
    return expected


def check_16_bit_training(ranks, recipe, layout):
    """It ends as near to the weights of fp32 training as plain transformers in 16 bits does."""
    exact = reference(replace(recipe, dtype=torch.float32, autocast=False), layout.data)[1].values
    mixed = reference(recipe, layout.data)[1].values
    for _, result in ranks.run(layout.size, train, recipe, layout):
        ours, theirs = [], []
        for name, (shard, value) in result.values.items():
            truth, eager = (shard.take(whole[name][1], torch.empty(value.shape)) for whole in (exact, mixed))
            ours.append((value - truth).flatten())
            theirs.append((eager - truth).flatten())
        assert 0.1 * torch.cat(theirs).norm() < torch.cat(ours).norm() < 1.1 * torch.cat(theirs).norm()
