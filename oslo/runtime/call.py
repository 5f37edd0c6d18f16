"""One call of a sharded or fused model: the checks that come first, and then the way to run it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from transformers.utils import ModelOutput

from oslo import call_context
from oslo.compat.patches import is_stock
from oslo.distributed.random import derive_seed, seeded
from oslo.kernels import native
from oslo.kernels.weight_casts import casts_of_region, sharing_casts
from oslo.mixers.rows import check_documents
from oslo.nested import tensors_in
from oslo.parallel.data import detect
from oslo.parallel.data.choice import engine_of
from oslo.parallel.data.engine import Engine
from oslo.parallel.data.fsdp import FsdpEngine
from oslo.parallel.pipeline.gpipe import WholeBatch
from oslo.parallel.pipeline.one_f_one_b import MicroBatches, check_last_loop_ended
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.pipeline.two_chunks import pending_loss
from oslo.runtime import batch as batches
from oslo.runtime import isolation, optimizer_steps, refusals, split_rows
from oslo.runtime.agreement import agree, agreeing_with_expert_ranks
from oslo.runtime.scoring import Scorer
from oslo.runtime.staged import StagedCall
from oslo.runtime.state import ParallelModel, Placement


class Call:
    """Made by the model's `forward` for each call. It checks the batch, picks the engine, and runs any stages."""

    def __init__(self, model: ParallelModel, forward: Callable[..., ModelOutput], batch: dict[str, Any]) -> None:
        """`forward` is transformers' own, bound to the model. `batch` has the call's arguments by name."""
        context = call_context.current
        self._model = model
        self._placement = model._placement
        self._is_generating = context.generating_model is model
        self._backward_follows = context.backward_follows
        self._returns_whole_batch = context.returns_whole_batch and not context.backward_follows
        self._scorer = Scorer(model, forward, batch)
        self._seed: int | None = None  # of the dropout, which all the ranks of a replica share

        return_dict = batch.get("return_dict")
        self._returns_tuple = not (model.config.return_dict if return_dict is None else return_dict)
        batch["return_dict"] = True
        # The batch is checked and cut on the host. `Scorer` sends it to the device when the model runs.
        is_decoding = self._is_generating or batches.has_cache(batch)
        self._batch = batch if self._placement is None or is_decoding else batches.with_indices_on_host(batch)
        if batches.has_packed_documents(self._batch):
            isolation.require(model)
            self._batch["use_cache"] = False  # or transformers would not look for them
        if model._following is not None and model._following.is_needed:
            check_documents(model, self._batch)

    def run(self) -> Any:
        """Returns the model's usual output, except from a training call with stages.

        There, 1F1B returns an iterator over the micro-batches' outputs. The interleaved and zero-bubble schedules
        return a dict of losses, which get their values when `backward` runs the schedule.
        """
        context = call_context.current
        if not context.backward_follows and context.embed is None and context.head is None:
            return self._run()
        # `__init__` has read these requests. They are cleared so that a model which this one calls does not get them.
        with call_context.using(backward_follows=False, embed=None, head=None):
            return self._run()

    def _run(self) -> Any:
        placement = self._placement
        if placement is None or (placement.mesh.world.size == 1 and placement.units is None):
            return self._finish(self._score())

        has_graph = torch.is_grad_enabled() and (bool(self._scorer.losses) or self._returns_whole_batch)
        trains_stages = placement.stage is not None and has_graph
        with self._in_step_with_expert_ranks(placement):
            self._check(placement, trains_stages)
        if placement.gradients is not None:
            optimizer_steps.watch(self._model)  # which may be a copy of the one that was sharded
        engine = self._engine(placement)
        engine.before_call()
        if placement.stage is None:
            output = self._run_blocks(placement, engine)
        else:
            output = self._run_stages(placement.stage, engine, trains_stages)
        engine.watch_backward(output)
        return output

    def _in_step_with_expert_ranks(self, placement: Placement) -> AbstractContextManager[None]:
        if placement.mesh.expert.size == 1 or self._is_generating:
            return nullcontext()
        return agreeing_with_expert_ranks(self._model, self._batch, bool(self._scorer.losses))

    def _run_blocks(self, placement: Placement, engine: Engine) -> Any:
        guard = nullcontext() if placement.guard is None else placement.guard.checked_call(is_stock(self._model))
        with guard, self._dropout_stream(0, 0):
            return self._finish(engine.with_weights(self._score, self._backward_follows))

    def _score(self) -> ModelOutput:
        """Calls under one autocast share the 16-bit weights that their graphs keep, until a backward pass."""
        if not self._keeps_casts():
            return self._scorer.score(self._batch)
        casts = casts_of_region()
        with sharing_casts(casts):
            output = self._scorer.score(self._batch)
        for tensor in tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(lambda _: casts.clear())
        return output

    def _keeps_casts(self) -> bool:
        if torch.compiler.is_compiling() or self._backward_follows or not torch.is_grad_enabled():
            return False
        if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
            return False
        return not (self._model.is_activation_checkpointing or engine_of(self._model).partitions_weights)

    def _check(self, placement: Placement, trains_stages: bool) -> None:
        """Raises on every rank of the replica, before any of them computes. Also settles the dropout's seed."""
        model, batch = self._model, self._batch
        if placement.is_sharded:
            native.refuse_tracing()
            returns_micro_batches = trains_stages and not (self._backward_follows or self._returns_whole_batch)
            refusals.check_options(model, batch, trains_stages, returns_micro_batches)
        if placement.stage is not None:
            check_last_loop_ended(placement.stage)
        if self._is_generating:
            return
        if placement.is_sharded or model.training:
            seed = agree(model, batch, trains_stages=trains_stages, needs_seed=model.training)
            self._seed = seed if model.training else None
        if placement.is_sharded:
            refusals.check_batch(model, self._scorer.task, batch, self._scorer.loss_fn is not None)
        if self._scorer.divides_rows:
            split_rows.check_batch(model, batch)

    def _engine(self, placement: Placement) -> Engine:
        if (engine := self._model._calling_engine) is not None:
            return engine
        if placement.units is not None:
            return FsdpEngine(self._model)
        has_replicas_to_average = placement.mesh.gradient.size > 1 and torch.is_grad_enabled()
        if (placement.is_sharded or has_replicas_to_average) and not self._is_generating:
            return detect.calling_engine(self._model, placement.mesh)
        return Engine(self._model)

    def _run_stages(self, stage: Stage, engine: Engine, trains: bool) -> Any:
        call = StagedCall(self._model, stage, self._scorer, engine, self._batch, self._dropout_stream)
        if trains and self._scorer.needs_whole_batch:
            output = WholeBatch(self._model, stage, call.micro_batches(), engine, call.loss_of_whole_batch).run()
            if self._backward_follows or self._returns_whole_batch:
                return self._finish(output)
            engine.watch_backward(output)
            return MicroBatches.of_one(stage, self._finish(output))
        if self._scorer.head is not None or (trains and self._returns_whole_batch):
            with torch.set_grad_enabled(trains):
                work = call.micro_batches()
                return self._finish(call.without_fillers(WholeBatch(self._model, stage, work, engine).run()))
        if not trains:
            return self._finish(call.infer())
        work = call.micro_batches()
        if stage.schedule == "1f1b":
            return MicroBatches.scheduled(stage, work, engine, self._returns_tuple)
        return {"loss": pending_loss(self._model, stage, work, engine)}

    def _finish(self, output: Any) -> Any:
        return output.to_tuple() if self._returns_tuple and isinstance(output, ModelOutput) else output

    def _dropout_stream(self, chunk: int, micro_batch: int) -> AbstractContextManager[None]:
        """One stream for the tensor ranks of a stage, however their own generators stand; another for each replica."""
        if self._seed is None or self._placement is None:
            return nullcontext()
        mesh = self._placement.mesh
        return seeded(derive_seed(self._seed, mesh.data.rank, chunk, micro_batch), mesh.device)
