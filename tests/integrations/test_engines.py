"""DDP and DeepSpeed over a sharded model, against plain transformers on the global batch."""

import copy

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import oslo
from oslo.integrations.deepspeed import skip_inference_all_reduce
from tests.support import models
from tests.support.compare import assert_same, error_from, outputs_of, weights
from tests.support.models import Layout

NAME = "GPT2LMHeadModel"
RATE, CLIP, ACCUMULATED = 0.5, 0.3, 2


def batch_for(step, part, replica):
    return models.labelled(NAME, rows=5, seed=100 * step + 10 * part + replica)


def reference(replicas, dtype=torch.float32):
    """Computes in `dtype`, and updates fp32 master weights."""
    master = models.plain(NAME).to(dtype).float()
    optimizer = torch.optim.SGD(master.parameters(), lr=RATE, momentum=0.9)
    for step in range(3):
        model = copy.deepcopy(master).to(dtype).train()
        for part in range(ACCUMULATED):
            for replica in range(replicas):
                (model(**batch_for(step, part, replica)).loss / (ACCUMULATED * replicas)).backward()
        for kept, used in zip(master.parameters(), model.parameters(), strict=True):
            kept.grad = used.grad.float()
        assert torch.nn.utils.clip_grad_norm_(master.parameters(), CLIP) > CLIP
        optimizer.step()
    return weights(master.to(dtype))


def engine_for(model, stage, with_mpu=True, **config):
    import deepspeed

    skip_inference_all_reduce()
    deepspeed.utils.groups.mpu = None  # it remembers the last test's
    config = {
        "train_micro_batch_size_per_gpu": 5,
        "gradient_accumulation_steps": ACCUMULATED,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2000},
        "zero_allow_untested_optimizer": True,
        **config,
    }
    return deepspeed.initialize(
        model=model.gpu_modules(),
        model_parameters=model.gpu_parameters(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=RATE, momentum=0.9),
        mpu=model.mpu if with_mpu else None,
        config=config,
    )[0]


def under_deepspeed(layout, stage, folder=None, **config):
    model = models.sharded(NAME, layout, fused=True, micro_batch_size=2).train()
    engine = engine_for(model, stage, **config)
    for step in range(3):
        for part in range(ACCUMULATED):
            for output in outputs_of(engine(**batch_for(step, part, model.mpu.get_data_parallel_rank()))):
                engine.backward(output.loss)
            engine.step()
    if folder:
        model.save_pretrained(folder)
    return weights(model)


def under_ddp(layout):
    model = models.sharded(NAME, layout, fused=True, micro_batch_size=2).train()
    ddp = DistributedDataParallel(model.gpu_modules(), process_group=model.mpu.get_data_parallel_group())
    optimizer = torch.optim.SGD(model.gpu_parameters(), lr=RATE, momentum=0.9)
    for step in range(3):
        first, second = (batch_for(step, part, model.mpu.get_data_parallel_rank()) for part in range(ACCUMULATED))
        with ddp.no_sync():
            oslo.forward_backward(ddp, loss_weight=1 / ACCUMULATED, **first)
        oslo.forward_backward(ddp, loss_weight=1 / ACCUMULATED, **second)
        model.clip_grad_norm_(CLIP)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


LAYOUTS = [Layout(2, 2), Layout(2, 1, 2), Layout(1, 2, 2)]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_ddp_gives_the_reference_weights(ranks, layout):
    assert_same(ranks.run(layout.size, under_ddp, layout), reference(layout.data))


@pytest.mark.parametrize(
    ("layout", "stage"),
    [(layout, stage) for layout in LAYOUTS for stage in range(3 if layout.pipeline > 1 else 4)],
    ids=str,
)
def test_zero_gives_and_saves_the_reference_weights(ranks, tmp_path, layout, stage):
    expected = reference(layout.data)
    assert_same(ranks.run(layout.size, under_deepspeed, layout, stage, tmp_path), expected)
    assert_same([weights(oslo.GPT2LMHeadModel.from_pretrained(tmp_path))], expected)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_bf16_ends_where_mixed_precision_in_one_process_does(ranks, stage):
    exact, mixed = reference(1).values, reference(1, torch.bfloat16).values
    for result in ranks.run(4, under_deepspeed, Layout(2, 2), stage, bf16={"enabled": True}):
        ours, theirs = [], []
        for name, (shard, value) in result.values.items():
            truth, eager = (shard.take(whole[name][1], torch.empty(value.shape)) for whole in (exact, mixed))
            ours.append((value - truth).flatten())
            theirs.append((eager - truth).flatten())
        assert torch.cat(ours).norm() < 1.1 * torch.cat(theirs).norm()


WRAPPERS = {
    "ZeRO stage 3 does not work with pipeline stages": lambda model: engine_for(model, 3),
    "pass mpu=model.mpu": lambda model: engine_for(model, 0, with_mpu=False),
    "find_unused_parameters": lambda model: DistributedDataParallel(
        model, process_group=model.mpu.get_data_parallel_group(), find_unused_parameters=True
    ),
    "process_group=model.mpu.get_data_parallel_group()": DistributedDataParallel,
}


def wrapped_wrongly(message, layout):
    even = {"vocab_size": 102, "n_head": 2, "n_inner": 36}  # so that the engines' own checks of shapes pass
    model = models.sharded(NAME, layout, **even).train()
    return error_from(oslo.forward_backward, WRAPPERS[message](model), **models.labelled(NAME))


@pytest.mark.parametrize(
    ("message", "layout"), list(zip(WRAPPERS, [Layout(1, 2), Layout(2, 1)] * 2, strict=True)), ids=str
)
def test_an_engine_that_would_train_wrongly_is_refused(ranks, message, layout):
    errors = ranks.run(2, wrapped_wrongly, message, layout)
    assert all(message in error for error in errors), errors
