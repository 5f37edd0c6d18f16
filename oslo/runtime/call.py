"""One call of a sharded or fused model."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from oslo import call_context
from oslo.compat.patches import is_stock
from oslo.compat.transformers_private import has_custom_loss
from oslo.distributed.random import derive_seed, seeded
from oslo.families import isolation
from oslo.kernels import native
from oslo.losses import router_loss
from oslo.losses.lm_loss import edited, forward_without_logits
from oslo.losses.router_loss import RouterLoss
from oslo.losses.tasks import Batch, CausalLm, Task, task_of
from oslo.parallel.data.detect import NoReplicas, calling_engine
from oslo.parallel.pipeline.failure import Failure, RowShapes, row_shapes
from oslo.parallel.pipeline.inference import infer, relay
from oslo.parallel.pipeline.one_f_one_b import MicroBatches, check_last_loop_ended
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.pipeline.two_chunks import pending_loss
from oslo.runtime import batch as batches
from oslo.runtime import refusals
from oslo.runtime.agreement import agree
from oslo.runtime.state import Placement

LossFunction = Callable[[Tensor, Tensor], Tensor]


class Call:
    """`forward` is transformers' own, bound to the model."""

    def __init__(self, model: PreTrainedModel, forward: Callable[..., Any], batch: dict[str, Any]) -> None:
        self.model, self.forward = model, forward
        self.placement: Placement | None = model._placement
        self.task = task_of(model) or Task()
        self.mean_over = batch.pop("mean_over", "tokens")
        if self.mean_over not in ("tokens", "rows"):
            raise ValueError(f'mean_over must be "tokens" or "rows", not {self.mean_over!r}.')
        self.loss_fn: LossFunction | None = batch.pop("loss_fn", None)
        self.backward_follows = call_context.current.backward_follows
        self.head = call_context.current.head
        if embed := call_context.current.embed:
            self.forward = lambda input_ids, **rest: forward(inputs_embeds=embed(input_ids), **rest)
        wants_logits, return_dict = batch.pop("output_logits", None), batch.get("return_dict")
        self.wants_tuple = not (model.config.return_dict if return_dict is None else return_dict)
        batch["return_dict"] = True
        self.given = batch  # usually still on the host, where counting its labels waits for no device
        self.batch = batches.to_device(batch, self.placement.mesh.device) if self.placement else batch
        if batches.has_packed_documents(self.batch):
            isolation.require(model)
            self.batch["use_cache"] = False  # or transformers would not look for them
        self.losses = self.task.losses(batch)
        self.skips_logits = (
            isinstance(self.task, CausalLm)
            and (model.training or wants_logits is False)
            and bool(self.losses)
            and (model._fuses_head or (self.placement is not None and self.placement.is_sharded))
            and not (wants_logits or self.loss_fn or has_custom_loss(model))
        )
        self.seed: int | None = None
        if self.loss_fn and (batch.get("labels") is None or "labels" not in self.task.labels):
            raise ValueError("loss_fn needs labels, and a model with a head that takes them.")

    def run(self) -> Any:
        with call_context.using(backward_follows=False, embed=None, head=None):
            return self._run()

    def _run(self) -> Any:
        is_generating = call_context.current.generating_model is self.model
        placement = self.placement
        if placement is None or placement.mesh.world.size == 1:
            return self._run_whole()

        stage = placement.stage
        trains_stages = stage is not None and bool(self.losses) and torch.is_grad_enabled()
        if placement.is_sharded:
            native.refuse_tracing()
            refusals.check_options(self.model, self.batch, trains_stages, self.backward_follows)
        if stage is not None:
            check_last_loop_ended(stage)
            stage.boundary.largest_position = None
        if not is_generating and (placement.is_sharded or self.model.training):
            seed = agree(self.model, self.batch, trains_stages=trains_stages, needs_seed=self.model.training)
            self.seed = seed if self.model.training else None
        if placement.is_sharded and not is_generating:
            refusals.check_batch(self.model, self.task, self.batch, bool(self.loss_fn))
            replicas = calling_engine(self.model, placement.mesh)
            if stage is not None and trains_stages:
                return self._train_stages(stage, placement.micro_batch_size, replicas)

        with self._dropout_stream(placement.mesh.pipeline.rank):
            return self._run_whole() if stage is None else self._finish(self._infer(stage))

    def _run_whole(self) -> Any:
        """The call on a rank that has every block."""
        guard = self.placement.guard if self.placement else None
        with guard.checked_call(is_stock(self.model)) if guard else nullcontext():
            return self._finish(self._score(self.batch))

    def _failure(self, stage: Stage, batch: Batch, has_engine: bool = False) -> Failure:
        return Failure(stage, partial(self._row_shapes, stage, batch), has_engine)

    def _row_shapes(self, stage: Stage, batch: Batch) -> RowShapes:
        return row_shapes(self.model, stage, partial(self._pass_through, batches.blank_row(batch)))

    def _infer(self, stage: Stage) -> ModelOutput:
        batch, routers = self._routers(stage)
        compute = partial(self._score if stage.is_last else self._pass_through, batch)
        run = partial(infer, stage, compute, self.losses, self._failure(stage, batch), len(batches.main_input(batch)))
        if routers is None:
            return run()
        with torch.no_grad():
            output = routers.count(batch, run)
        aux_loss, term = routers.settle()
        return edited(output, aux_loss=aux_loss, **{name: output[name] + term for name in self.losses})

    def _routers(self, stage: Stage) -> tuple[Batch, RouterLoss | None]:
        """If the auxiliary loss of experts is wanted, it is computed here and not by the model."""
        if not router_loss.is_wanted(self.model, self.batch):
            return self.batch, None
        batch = {**self.batch, router_loss.SWITCH: False}
        return batch, RouterLoss(self.model, stage.mesh) if router_loss.is_used(self.model) else None

    def _train_stages(self, stage: Stage, micro_batch_size: int, replicas: Any) -> MicroBatches | dict[str, Tensor]:
        batch, routers = self._routers(stage)
        micro_batches, last_chunk = batches.split(batch, micro_batch_size), len(stage.chunks) - 1
        losses = ["loss"] if self.loss_fn else self.losses
        # The schedule runs later, when the caller's or DeepSpeed's autocast block has ended.
        device = stage.mesh.device.type.replace("meta", "cpu")  # which has no autocast
        autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        rows = [len(batches.main_input(micro)) for micro in micro_batches]
        failure = self._failure(stage, batch, has_engine=not isinstance(replicas, NoReplicas))
        if isinstance(positions := batch.get("position_ids"), Tensor):
            stage.boundary.largest_position = positions.max()
        weights = self._loss_fn_weights(micro_batch_size) if self.loss_fn else []
        router_terms: deque[Tensor] = deque()
        if self.loss_fn:
            routers = None  # their loss is part of the head's, which loss_fn replaces
        if routers:
            for index, micro in enumerate(micro_batches):
                forward = partial(self._pass_through, {**micro, "logits_to_keep": 1})
                with torch.no_grad(), self._dropout_stream(stage.mesh.pipeline.rank, index):
                    routers.count(micro, partial(relay, stage, forward, failure, rows[index]))
            aux_loss, router_term = (value / len(micro_batches) for value in routers.settle())

        def compute(chunk: int, index: int) -> ModelOutput:
            if chunk != last_chunk:
                run = partial(self._pass_through, micro_batches[index])
            elif self.loss_fn:
                run = partial(self._loss_fn_share, micro_batches[index], weights[index])
            else:
                run = partial(self._score_share, micro_batches[index])
            with torch.autocast(device, *autocast), self._dropout_stream(chunk, index):
                if routers is None:
                    output = run()
                else:
                    output, term = routers.with_gradient(micro_batches[index], run)
                    router_terms.append(term + router_term)
            return edited(output, **{name: None for name, value in output.items() if isinstance(value, Cache)})

        def finish(output: ModelOutput) -> Any:
            if routers is not None:
                output = edited(output, loss=output.loss + router_terms.popleft(), aux_loss=aux_loss)
            return self._finish(output)

        def loss_of(chunk: int, index: int) -> Tensor | None:
            loss = compute(chunk, index).get(losses[0])
            if routers is None:
                return loss
            return router_terms.pop() + (-router_term if loss is None else loss)  # its value counts in one chunk

        if stage.schedule == "1f1b":
            replicas.expect_micro_batches()
            own_chunk = partial(compute, stage.mesh.pipeline.rank)
            return MicroBatches(stage, own_chunk, rows, losses, replicas, finish, failure)
        with self._dropout_stream(0):
            per_row = self._row_shapes(stage, batch).hidden_elements
        sizes = [per_row * count for count in rows]
        return dict.fromkeys(losses, pending_loss(self.model, stage, loss_of, sizes, failure))

    def _score_share(self, micro: Batch) -> ModelOutput:
        """With the micro-batch's terms of the whole batch's losses."""
        output = self._score(micro)
        return edited(output, **self.task.shares(output, micro, self.batch, self.model.config))

    def _loss_fn_weights(self, micro_batch_size: int) -> list[float]:
        """Each micro-batch's part of what `loss_fn` averages over. A batch without targets goes by its rows."""
        micro_batches = batches.split(self.given, micro_batch_size)
        counts = [0]
        if self.mean_over == "tokens":
            counts = [int(self.task.count(micro, "loss", self.model.config)) for micro in micro_batches]
        if not any(counts):
            counts = [len(batches.main_input(micro)) for micro in micro_batches]
        return [count / sum(counts) for count in counts]

    def _loss_fn_share(self, micro: Batch, weight: float) -> ModelOutput:
        if not weight:  # a mean of nothing would have a NaN gradient, whatever its weight
            output = self.forward(**self.task.without_labels(micro))
            return edited(output, loss=output.logits[:0].float().sum())
        output = self._score(micro)
        return edited(output, loss=output.loss.float().reshape(()) * weight)

    def _score(self, batch: Batch) -> ModelOutput:
        """The forward pass on a rank that has the head."""
        if self.head is not None:
            return self.head(self.forward, batch)
        if self.skips_logits:
            return forward_without_logits(self.model, self.forward, batch, self.model._fuses_head)
        if self.loss_fn:
            output = self.forward(**self.task.without_labels(batch))
            loss = self.loss_fn(output.logits, batch["labels"])
            if self.placement and self.placement.stage and not (isinstance(loss, Tensor) and loss.numel() == 1):
                raise ValueError("With pipeline stages, loss_fn must return a tensor with one element: a mean.")
            return edited(output, loss=loss)
        return self.forward(**batch)

    def _pass_through(self, batch: Batch) -> ModelOutput:
        """The forward pass on an earlier stage. Its output has the last stage's shapes, and no losses."""
        output = self.forward(**self.task.without_labels(batch))
        return edited(output, logits=None) if self.skips_logits else output

    def _finish(self, output: Any) -> Any:
        return output.to_tuple() if self.wants_tuple and isinstance(output, ModelOutput) else output

    def _dropout_stream(self, chunk: int, micro_batch: int = 0) -> AbstractContextManager[None]:
        """One stream for the tensor ranks of a stage, however their own generators stand; another for each replica."""
        if self.seed is None or self.placement is None:
            return nullcontext()
        mesh = self.placement.mesh
        return seeded(derive_seed(self.seed, mesh.data.rank, chunk, micro_batch), mesh.device)
