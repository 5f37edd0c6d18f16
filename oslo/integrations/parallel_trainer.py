"""What replaces `transformers.Trainer`'s own methods when the model is parallel."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import transformers
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Sampler
from transformers.trainer_pt_utils import LengthGroupedSampler

from oslo import call_context
from oslo.call_context import Batch
from oslo.compat import trainer_private
from oslo.compat.wrapped import model_in
from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.shard import Shard, local_shards, records
from oslo.integrations import loaders, refusals, sharded_state
from oslo.integrations.accelerator import ReplicaAccelerator
from oslo.integrations.checkpoints import SavingTrainer
from oslo.integrations.zero import ZeroAccelerator, stop_earlier_engines
from oslo.modeling.step import forward_backward
from oslo.modeling.summary import summary
from oslo.parallel.data.engine import mesh_of


class ParallelTrainer(SavingTrainer):
    """Stands directly above `transformers.Trainer` among a trainer's classes."""

    loss_mean_over: Literal["tokens", "rows"]
    needs_even_batches: bool
    gather_function: Callable[..., Any]
    _scheduler_section: dict[str, Any] | None = None  # of a DeepSpeed config
    _has_trained = False

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        runs_deepspeed = self.args.deepspeed and not model_in(self.model)._has_fsdp
        self.accelerator = (ZeroAccelerator if runs_deepspeed else ReplicaAccelerator).from_accelerator(
            self.accelerator, self.model, self._ddp_options(), self.needs_even_batches
        )
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        self._flop_parameters = _count_besides_embeddings(self.accelerator.engine.model)

    def _ddp_options(self) -> dict[str, Any]:
        args = self.args
        options = {
            "find_unused_parameters": args.ddp_find_unused_parameters,
            "bucket_cap_mb": args.ddp_bucket_cap_mb,
            "broadcast_buffers": args.ddp_broadcast_buffers,
            "static_graph": args.ddp_static_graph,
        }
        return {name: value for name, value in options.items() if value is not None}

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("hyperparameter_search does not work with a parallel model. Launch one run for each trial.")

    # Data

    def build_dataloader(self, build: Callable[[], DataLoader]) -> DataLoader:
        # Samplers and the seeds of worker processes go by the arguments' process count and index.
        with trainer_private.counting_processes_as(self.accelerator, self.args):
            return build()

    def adapt_train_sampler(self, sampler: Sampler | None) -> Sampler | None:
        if not isinstance(sampler, LengthGroupedSampler):
            return sampler
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return loaders.GroupedByEpoch(sampler, self.accelerator.num_processes, seed)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, loaders.ReplicaStream):
            return dataloader.skipping(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        replicas = 1 if self.accelerator.split_batches else self.accelerator.num_processes
        return args.train_batch_size * args.gradient_accumulation_steps * replicas

    # Steps

    def before_training(self, max_steps: int) -> None:
        accelerator = self.accelerator
        if not (isinstance(accelerator, ZeroAccelerator) and accelerator.has_started):
            stop_earlier_engines(accelerator.engine.model)
            if self.args.deepspeed:
                self._follow_deepspeed_config(max_steps)
        if not self._has_trained and self._mesh.world.rank == 0:
            print(summary(accelerator.engine), flush=True)
        self._has_trained = True

    def _follow_deepspeed_config(self, max_steps: int) -> None:
        args = self.args
        with trainer_private.counting_processes_as(self.accelerator, args):
            settings = sharded_state.settled_deepspeed(args, self.model, max_steps)
        self._scheduler_section = settings.pop("scheduler", None)
        optimizer_section = settings.pop("optimizer", None)
        if optimizer_section and self.optimizer is None:
            trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            self.optimizer = sharded_state.configured_optimizer(optimizer_section, trained)
        elif optimizer_section and not self._has_trained:
            raise ValueError("The trainer was given an optimizer, and the DeepSpeed config has one. Leave one out.")
        if isinstance(self.accelerator, ZeroAccelerator):
            self.create_optimizer()
            settings.setdefault("gradient_clipping", args.max_grad_norm)
            sizes = args.per_device_train_batch_size, args.gradient_accumulation_steps
            self.optimizer = self.accelerator.start(self.model, self.optimizer, settings, *sizes)

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        # The first call that follows every way of getting an optimizer, a subclass's `create_optimizer` included.
        refusals.check_built_optimizer(self.optimizer if optimizer is None else optimizer, self.model)
        if self._scheduler_section:
            self.lr_scheduler = sharded_state.configured_scheduler(self._scheduler_section, optimizer or self.optimizer)
        return super().create_scheduler(num_training_steps, optimizer)

    @property
    def has_stock_loss(self) -> bool:
        """Whether the loss is the one that the model returns."""
        is_overridden = getattr(self.compute_loss, "__func__", None) is not transformers.Trainer.compute_loss
        return not is_overridden and self.compute_loss_func is None and self.label_smoother is None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """With stages, the model's own loss runs under the model's own schedule."""
        if self._mesh.pipeline.size == 1 or not self.has_stock_loss:
            return super().training_step(model, inputs, num_items_in_batch)

        model.train()
        self.optimizer.train()  # type: ignore[attr-defined]  # accelerate's wrapper has it
        batch = dict(trainer_private.prepare_inputs(self, inputs))
        passes_count = self.model_accepts_loss_kwargs and num_items_in_batch is not None
        if passes_count:
            batch["num_items_in_batch"] = num_items_in_batch
        is_part_of_step = passes_count if self.loss_is_scaled_for_ga is None else self.loss_is_scaled_for_ga
        scale = 1 if is_part_of_step else 1 / self.current_gradient_accumulation_steps

        weight: Any = scale * self.accelerator.loss_weight
        with self.compute_loss_context_manager(), call_context.using(returns_whole_batch=False):
            loss = forward_backward(model, loss_weight=weight, scaler=self.accelerator.scaler, **batch)
        if (period := self.args.torch_empty_cache_steps) and self.state.global_step % period == 0:
            clear_device_cache()
        return loss * scale

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.gather_function == self.accelerator.gather:  # as Seq2SeqTrainer sets it, which would keep a filler
            self.gather_function = self.accelerator.gather_for_metrics
        return super().evaluation_loop(*args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        if prediction_loss_only and self.has_stock_loss:
            inputs = {**inputs, "output_logits": False}
        return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    # Sizes of the whole model

    def floating_point_ops(self, inputs: Batch) -> float:  # type: ignore[override]
        """This rank's share. The Trainer adds up all the ranks'."""
        name = self.model.main_input_name
        if name not in inputs or self.accelerator.has_filler:
            return 0
        return 6 * inputs[name].numel() * self._flop_parameters / self._mesh.replica.size

    def get_num_trainable_parameters(self) -> int:
        """Call it on every rank."""
        model = self.accelerator.engine.model
        shards = local_shards(model).items()
        return sum(_sizes([shard for parameter, shard in shards if parameter.requires_grad], model).values())


def _sizes(shards: list[Shard], model: nn.Module) -> dict[str, int]:
    """The sizes of the whole parameters that the ranks of a replica list between them, by name."""
    own = {shard.name: math.prod(shard.shape) for shard in shards if shard.is_primary}
    return {name: size for sizes in all_gather_objects(own, mesh_of(model).model) for name, size in sizes.items()}


def _count_besides_embeddings(model: nn.Module) -> int:
    embeddings = [records(module).get("weight") for module in model.modules() if isinstance(module, nn.Embedding)]
    return sum(_sizes([shard for shard in local_shards(model).values() if shard not in embeddings], model).values())
