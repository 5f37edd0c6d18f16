"""One call of a model that has pipeline stages: cuts the batch, and gives a schedule the passes to run."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.utils import ModelOutput

from oslo import call_context
from oslo.call_context import Batch, WeightCasts
from oslo.distributed.collectives import all_gather
from oslo.kernels.weight_casts import sharing_casts
from oslo.nested import edited
from oslo.parallel.balancing import uncounted
from oslo.parallel.data.engine import Engine
from oslo.parallel.pipeline.failure import Failure, RowShapes
from oslo.parallel.pipeline.runner import Runner
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.pipeline.work import AuxiliaryLoss, ChunkResult, Work, shared_results
from oslo.runtime import batch as batches
from oslo.runtime import images
from oslo.runtime.losses import router_loss
from oslo.runtime.losses.router_loss import RouterLoss
from oslo.runtime.losses.tasks import share
from oslo.runtime.scoring import Scorer
from oslo.runtime.state import ParallelModel
from oslo.transfer import upload

DropoutStream = Callable[[int, int], AbstractContextManager[None]]  # for a chunk and a micro-batch
_DECODED = ("decoder_input_ids", "decoder_inputs_embeds")


class StagedCall:
    """Cuts one call's batch into micro-batches, and computes a chunk of blocks on each as a schedule asks."""

    def __init__(
        self,
        model: ParallelModel,
        stage: Stage,
        scorer: Scorer,
        engine: Engine,
        batch: Batch,
        dropout_stream: DropoutStream,
    ) -> None:
        self._model = model
        self._stage = stage
        self._scorer = scorer
        self._engine = engine
        self._dropout_stream = dropout_stream
        # Once the batch is cut into micro-batches: its largest position, and how many of them are not fillers.
        self._largest_position: Tensor | None = None
        self._real_count = 0

        # No stage has all the routers' logits, so their auxiliary loss is computed here and not by the model.
        self._routers: RouterLoss | None = None
        if router_loss.is_wanted(model, batch):
            batch = {**batch, router_loss.SWITCH: False}
            if scorer.head is not None or router_loss.is_used(model):
                self._routers = RouterLoss(model, self._stage.mesh, is_for_head=scorer.head is not None)
        # The earlier stages get no labels, from which an encoder-decoder would make its decoder's input.
        if len(stage.stacks) > 1 and batch.get("labels") is not None and all(batch.get(x) is None for x in _DECODED):
            batch = {**batch, "decoder_input_ids": _decoder_input_ids(model, batch["labels"])}
        self._batch = batch

    def infer(self) -> ModelOutput:
        """The whole batch in one pass without a graph. The output's cache is this stage's own."""
        stage = self._stage
        batch = self._batch
        scorer = self._scorer
        forward = self._with_weights(scorer.score if stage.is_last else scorer.pass_through, batch)
        failure = Failure(stage, self._row_shapes, spans_replicas=self._engine.partitions_weights)

        def run() -> ModelOutput:
            runner = Runner(stage, failure, [_rows(batch)])
            if len(stage.stacks) == 1 or batch.get("encoder_outputs") is None:
                return shared_results(runner.relay(forward), scorer.losses, stage)
            output = runner.relay(forward, range(len(stage.stacks[0]), stage.chunks[-1].stop))
            given = {name: value for name, value in output.items() if name.startswith("encoder_")}  # every stage has it
            return edited(shared_results(edited(output, **dict.fromkeys(given)), scorer.losses, stage), **given)

        with self._dropout_stream(stage.mesh.pipeline.rank, 0):
            if self._routers is None:
                return run()
            with torch.no_grad():
                output = self._routers.count(batch, run)
        aux_loss = self._routers.reduce()
        term = self._routers.coefficient * aux_loss
        return edited(output, aux_loss=aux_loss, **{name: output[name] + term for name in scorer.losses})

    def micro_batches(self) -> Work:
        """The forward passes of a training call, for a schedule to run."""
        if self._batch.get("encoder_outputs") is not None:
            raise ValueError(
                "With pipeline stages, a training call runs the encoder itself. Leave encoder_outputs out."
            )
        size = self._model._placed().micro_batch_size
        micro_batches = batches.split(self._batch, size)
        images.deal(self._model, self._batch, micro_batches)
        has_expert_ranks = self._stage.mesh.expert.size > 1  # which average their gradients without an engine too
        failure = Failure(self._stage, self._row_shapes, self._engine.reduces_gradients or has_expert_ranks)
        if isinstance(positions := self._batch.get("position_ids"), Tensor):
            self._largest_position = upload(positions.max(), self._stage.mesh.device)

        has_loss_fn = self._scorer.loss_fn is not None
        is_whole = self._scorer.needs_whole_batch
        weights = self._loss_fn_weights(micro_batches) if has_loss_fn and not is_whole else []
        routers = None if has_loss_fn else self._routers  # their loss is part of the head's, which loss_fn replaces
        self._real_count = len(micro_batches)
        micro_batches += micro_batches[-1:] * self._count_fillers()
        auxiliary_loss = None if routers is None else self._auxiliary_loss(routers, micro_batches, failure)

        # The schedule may run later, when the caller's or DeepSpeed's autocast block has ended.
        device_type = self._stage.mesh.device.type.replace("meta", "cpu")  # which has no autocast
        autocast_dtype = torch.get_autocast_dtype(device_type)
        is_autocast = torch.is_autocast_enabled(device_type)
        casts: WeightCasts = {}

        def forward(chunk: int, index: int) -> ChunkResult:
            micro = micro_batches[index]
            is_filler = index >= self._real_count
            if chunk < len(self._stage.chunks) - 1:
                run = self._with_weights(self._scorer.pass_through, micro)
            elif is_whole:
                run = self._with_weights(self._scorer.without_loss, micro)
            elif has_loss_fn:
                run = self._with_weights(partial(self._loss_fn_share, 0 if is_filler else weights[index]), micro)
            else:
                run = self._with_weights(self._no_loss_share if is_filler else self._loss_share, micro)
            autocast = torch.autocast(device_type, autocast_dtype, is_autocast)
            with (
                self._stage.only(self._model, chunk),
                autocast,
                sharing_casts(casts),
                call_context.using(first_row=min(index, self._real_count - 1) * size),
                uncounted(self._model, is_filler),
                self._dropout_stream(chunk, index),
            ):
                if routers is None:
                    output = run()
                    router_term = None
                else:
                    output, router_term = routers.with_gradient(self._as_routers_count_it(micro, index), run)
            caches = [name for name, value in output.items() if isinstance(value, Cache)]
            return ChunkResult(edited(output, **dict.fromkeys(caches)), router_term)

        return Work(list(map(_rows, micro_batches)), self._scorer.losses, forward, auxiliary_loss, failure)

    def loss_of_whole_batch(self, logits: Tensor) -> Tensor:
        """Takes the joined logits of all the micro-batches."""
        labels = upload(self._batch["labels"], logits.device)
        with self._dropout_stream(self._stage.no_chunk, 0):
            return self._scorer.own_loss(logits[: _rows(self._batch)], labels).float().reshape(())

    def without_fillers(self, output: ModelOutput) -> ModelOutput:
        """Takes the joined outputs of all the micro-batches."""
        rows = _rows(self._batch)
        return edited(output, **{name: value[:rows] for name, value in output.items() if value.ndim})

    def _count_fillers(self) -> int:
        """Each micro-batch is an exchange between expert ranks, so a replica with fewer repeats its last one."""
        counts = all_gather(torch.tensor(self._real_count, device="cpu"), self._stage.mesh.expert)
        return int(counts.max()) - self._real_count

    def _as_routers_count_it(self, micro: Batch, index: int) -> Batch:
        """A filler is all padding to them."""
        if index < self._real_count:
            return micro
        return {"attention_mask": torch.zeros(batches.main_input(micro).shape[:2], device="cpu")}

    def _with_weights(self, forward: Callable[[Batch], ModelOutput], batch: Batch) -> Callable[[], ModelOutput]:
        def run() -> ModelOutput:
            with call_context.using(largest_position=self._largest_position):
                return self._engine.with_weights(partial(forward, batch))

        return run

    def _row_shapes(self) -> RowShapes:
        """From a pass over one row, on stubs alone."""
        stage = self._stage
        decoded = {name: torch.zeros_like(x[:1]) for name in _DECODED if (x := self._batch.get(name)) is not None}
        forward = self._with_weights(self._scorer.pass_through, batches.blank_row(self._batch) | decoded)
        on_stubs = stage.connected(lambda x, _: x, lambda *_: None, stage.no_chunk)
        with torch.no_grad(), self._dropout_stream(0, 0), stage.only(self._model, stage.no_chunk), on_stubs as call:
            output = forward()
        return RowShapes(call.elements, output)

    def _auxiliary_loss(
        self, routers: RouterLoss, micro_batches: list[dict[str, Any]], failure: Failure
    ) -> AuxiliaryLoss:
        """Counts the routers' choices in a pass without a graph, with the dropout that the real pass will have."""
        stage = self._stage
        with self._engine.holding_weights():  # since replicas may have different numbers of micro-batches
            for index, micro in enumerate(micro_batches):
                forward = self._with_weights(self._scorer.pass_through, {**micro, "logits_to_keep": 1})
                with torch.no_grad(), self._dropout_stream(stage.mesh.pipeline.rank, index):
                    run = partial(Runner(stage, failure, [_rows(micro)]).relay, forward)
                    routers.count(self._as_routers_count_it(micro, index), run)
        return AuxiliaryLoss(routers.reduce(), routers.coefficient)

    def _loss_share(self, micro: Batch) -> ModelOutput:
        """The output, with the micro-batch's terms of the whole batch's losses."""
        output = self._scorer.score(micro)
        if not self._scorer.losses:
            return output
        return edited(output, **self._scorer.task.shares(output, micro, self._batch, self._model.config))

    def _no_loss_share(self, filler: Batch) -> ModelOutput:
        output = self._scorer.score(filler)
        return edited(output, **{name: share(output[name], 0, 1) for name in self._scorer.losses})

    def _loss_fn_weights(self, micro_batches: list[dict[str, Any]]) -> list[float]:
        """Each micro-batch's part of what `loss_fn` averages over. A batch without targets goes by its rows."""
        counts = []
        if self._scorer.mean_over == "tokens":
            counts = [int(self._scorer.task.count(micro, "loss", self._model.config)) for micro in micro_batches]
        if not any(counts):
            counts = list(map(_rows, micro_batches))
        return [count / sum(counts) for count in counts]

    def _loss_fn_share(self, weight: float, micro: Batch) -> ModelOutput:
        if not weight:  # a mean of nothing would have a NaN gradient, whatever its weight
            output = self._scorer.without_loss(micro)
            return edited(output, loss=output["logits"][:0].float().sum())
        output = self._scorer.score(micro)
        return edited(output, loss=output["loss"].float().reshape(()) * weight)


def _decoder_input_ids(model: ParallelModel, labels: Tensor) -> Tensor:
    shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    if shift is None:
        raise ValueError(f"With pipeline stages, {type(model).__name__} needs decoder_input_ids beside its labels.")
    return shift(labels)


def _rows(batch: Batch) -> int:
    return len(batches.main_input(batch))
