"""Makes the replicas' losses add up to the loss that one process computes on the global batch.

Each of R replicas takes a mean over its own c_r targets, and the engine averages their gradients. The mean over all
the targets is that average when replica r's loss has the weight

    w_r = R * c_r / sum(c).

A loss that divides by `num_items_in_batch` = N is given N * w_r / R in its place, so the same weight is right for it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments
from transformers.trainer_pt_utils import find_batch_size

from oslo import call_context
from oslo.compat import trainer_private
from oslo.distributed.collectives import all_gather
from oslo.integrations import refusals
from oslo.integrations.noise import scaling_noise
from oslo.integrations.routers import balancing_over_replicas
from oslo.runtime.losses.router_loss import ReplicaShare
from oslo.runtime.losses.tasks import IGNORED

if TYPE_CHECKING:
    from oslo.integrations.parallel_trainer import ParallelTrainer as _Trainer
else:
    _Trainer = object


class ReplicaSteps(_Trainer):
    """Comes first among a parallel trainer's classes, so it holds for a subclass's own steps and losses too."""

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple[list[Any], Any]:
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        accelerator = self.accelerator
        if items is None or accelerator.num_processes == 1 or not accelerator.gradient_state.end_of_dataloader:
            return batches, items
        with _within_replica(self.args):
            last_items = trainer_private.count_items(self, batches[-1])
        assert last_items is not None  # the Trainer has just counted it among the others
        filler_items = last_items if accelerator.ends_with_filler else last_items * 0
        if self.args.average_tokens_across_devices:
            filler_items = accelerator.reduce(filler_items)
        return batches, items - filler_items

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Returns the global batch's loss, on every rank."""
        weight = self._replica_weight(inputs, is_sum=self.has_stock_loss and num_items_in_batch is not None)
        if weight is not None and num_items_in_batch is not None:
            if self.args.average_tokens_across_devices:
                num_items_in_batch = num_items_in_batch * weight / self.accelerator.num_processes
            num_items_in_batch = torch.where(weight > 0, num_items_in_batch, 1)
        with (
            self._one_replica(weight),
            self._keeping_logits(),
            scaling_noise(self),
            self.accelerator.weighting_loss(weight),
        ):
            loss = super().training_step(model, inputs, num_items_in_batch)
        return self._global_loss(loss, weight)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """Returns the global batch's loss, and this replica's logits and labels."""
        weight = self._replica_weight(inputs)
        with self._one_replica(weight):
            loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        return None if loss is None else self._global_loss(loss, weight), logits, labels

    @contextmanager
    def _one_replica(self, weight: Tensor | None) -> Iterator[None]:
        """In the body, code that was written for one process sees its replica as that process."""
        model = self.accelerator.engine.model
        refusals.check_forward(model)
        share = None if weight is None else ReplicaShare(self._mesh.data, weight, self.accelerator.has_filler)
        with (
            _within_replica(self.args),
            self.accelerator.without_filler(),
            self.accelerator.engine.calling(),
            call_context.using(returns_whole_batch=True, replica_share=share),
            balancing_over_replicas(model),
        ):
            yield

    @contextmanager
    def _keeping_logits(self) -> Iterator[None]:
        """A sharded or fused model leaves the logits out when it has labels, but a subclass's loss may read them."""
        if self.has_stock_loss:
            yield
            return
        with self.model.register_forward_pre_hook(_ask_for_logits, with_kwargs=True):
            yield

    def _replica_weight(self, inputs: Any, is_sum: bool = False) -> Tensor | None:
        """w_r for this batch, or None if there is one replica.

        Args:
            is_sum: the loss divides by `num_items_in_batch`, so any weight but 0 is right for it. A replica without
                targets then keeps one, since its tokens count in the routers' loss.
        """
        replicas = self._mesh.data
        if replicas.size == 1:
            return None
        rows = len(inputs) if isinstance(inputs, list) else find_batch_size(inputs) or 1
        counts = torch.zeros(2, device=self.args.device)
        if not self.accelerator.has_filler:
            counts[0] = self._count_targets(inputs)
            counts[1] = rows
            if is_sum and self.args.average_tokens_across_devices:
                counts.clamp_(min=1)
        all_targets, all_rows = all_gather(counts, replicas).sum(0)
        return replicas.size * torch.where(all_targets > 0, counts[0] / all_targets, counts[1] / all_rows)

    def _count_targets(self, inputs: Any) -> Tensor | int:
        """0 where the loss goes by rows."""
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        goes_by_tokens = self.loss_mean_over == "tokens" and self.args.average_tokens_across_devices
        if not goes_by_tokens or not isinstance(labels, Tensor):
            return 0
        with _within_replica(self.args):
            items = trainer_private.count_items(self, inputs)
        if items is not None:
            return items
        is_causal = self.model.can_generate() and not self.model.config.is_encoder_decoder
        return ((labels[..., 1:] if is_causal else labels) != IGNORED).sum()

    def _global_loss(self, loss: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return loss
        weighted = torch.where(weight > 0, loss * weight, 0)  # a mean over no targets is NaN
        return all_gather(weighted, self._mesh.data).mean(0)


@contextmanager
def _within_replica(args: TrainingArguments) -> Iterator[None]:
    """Keeps the Trainer, and losses modelled on its own, from counting or scaling for the other replicas."""
    averages = args.average_tokens_across_devices
    args.average_tokens_across_devices = False
    try:
        yield
    finally:
        args.average_tokens_across_devices = averages


def _ask_for_logits(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if kwargs.get("labels") is None or kwargs.get("fused_lm_head"):  # with which TRL asks for log-probabilities
        return None
    return args, {"output_logits": True, **kwargs}
