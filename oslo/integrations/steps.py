"""Makes the replicas' losses add up to the loss that one process computes on the global batch.

Each of R replicas takes a mean over its own c_r targets, and the engine averages their gradients. The mean over all
the targets is that average when replica r's loss has the weight

    w_r = R * c_r / sum(c).

A loss that divides by `num_items_in_batch` = N is given N * w_r / R in its place, so the same weight is right for it.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from transformers import DataCollatorWithFlattening, PreTrainedModel, Trainer, TrainingArguments
from transformers.trainer_pt_utils import find_batch_size
from transformers.utils import ModelOutput

from oslo import call_context
from oslo.compat import trainer_private
from oslo.compat.fields import overriding
from oslo.distributed.collectives import all_gather
from oslo.integrations import refusals
from oslo.nested import edited
from oslo.parallel.balancing import uncounted
from oslo.parallel.context.decoder import current_split
from oslo.parallel.data.engine import mesh_of
from oslo.runtime.losses import router_loss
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
            _scaling_noise(self),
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
            _balancing_over_replicas(model),
            uncounted(model, share is not None and share.is_filler),
        ):
            yield

    def _keeping_logits(self) -> AbstractContextManager[Any]:
        """A sharded or fused model leaves the logits out when it has labels, but a subclass's loss may read them."""
        if self.has_stock_loss:
            return nullcontext()
        return self.model.register_forward_pre_hook(_ask_for_logits, with_kwargs=True)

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


def _within_replica(args: TrainingArguments) -> AbstractContextManager[None]:
    """Keeps the Trainer, and losses modelled on its own, from counting or scaling for the other replicas."""
    return overriding(args, average_tokens_across_devices=False)


def _ask_for_logits(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if kwargs.get("labels") is None or kwargs.get("fused_lm_head"):  # with which TRL asks for log-probabilities
        return None
    return args, {"output_logits": True, **kwargs}


@contextmanager
def _scaling_noise(trainer: Trainer) -> Iterator[None]:
    """In the body, NEFTune's noise has the size that it has in one process.

    transformers draws it from [-m, m], with m = alpha / sqrt(length x hidden_size), and takes the length from what the
    embedding is given. That is a part of each row on a context rank, and a replica's own padding on a replica. The
    embedding's alpha makes up for the difference.
    """
    model = trainer.accelerator.engine.model
    embedding = None if trainer.neftune_noise_alpha is None else model.get_input_embeddings()
    if embedding is None or not hasattr(embedding, "neftune_noise_alpha"):
        yield
        return
    alpha = embedding.neftune_noise_alpha
    # One process would then put all the replicas' documents in one row.
    is_flattened = getattr(trainer, "padding_free", False) or isinstance(
        trainer.data_collator, DataCollatorWithFlattening
    )
    global_lengths: dict[int, int] = {}  # by the replica's

    def exchange_lengths(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        ids = args[0] if args else kwargs.get("input_ids")
        if isinstance(ids, Tensor) and torch.is_grad_enabled():  # replicas need not generate equally often
            own = torch.tensor(0 if trainer.accelerator.has_filler else ids.shape[-1], device="cpu")
            lengths = all_gather(own, trainer.accelerator.engine.mesh.data)
            global_lengths[ids.shape[-1]] = int(lengths.sum() if is_flattened else lengths.max())

    def set_alpha(module: nn.Module, args: Any) -> None:
        seen = args[0].shape[1]
        split = current_split()
        length = split.parts.length if split is not None and seen == len(split.parts.own) else seen
        embedding.neftune_noise_alpha = alpha * math.sqrt(seen / global_lengths.get(length, length))

    with (
        overriding(embedding, neftune_noise_alpha=alpha),
        cast(nn.Module, trainer.model).register_forward_pre_hook(exchange_lengths, with_kwargs=True),
        embedding.register_forward_pre_hook(set_alpha),
    ):
        yield


def _balancing_over_replicas(model: PreTrainedModel) -> AbstractContextManager[Any]:
    """Makes the routers' loss the global batch's, by the call context's `replica_share`. Stages do that themselves."""
    mesh = mesh_of(model)
    if mesh.data.size == 1 or mesh.pipeline.size > 1:
        return nullcontext()
    return model.register_forward_hook(_with_global_loss, with_kwargs=True)


def _with_global_loss(model: PreTrainedModel, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    is_generating = not torch.is_grad_enabled() and kwargs.get("labels") is None
    has_trls_head = kwargs.get("fused_lm_head")  # whose loss is global already
    if is_generating or has_trls_head or not router_loss.is_wanted(model, kwargs):
        return output
    if not isinstance(output, ModelOutput):
        raise ValueError("With replicas, the routers' loss needs the model's output by name. Leave return_dict out.")
    if not any(name.endswith("aux_loss") and isinstance(value, Tensor) for name, value in output.items()):
        return output
    if not router_loss.has_usual_loss(model):
        raise ValueError(
            f"oslo does not know {type(model).__name__}'s auxiliary loss, so each replica would have its own. Set "
            f"config.{router_loss.SWITCH} = False, or use one replica."
        )

    aux_loss = router_loss.loss_of(model, output["router_logits"], kwargs.get("attention_mask"))
    if output.get("loss") is None:
        return edited(output, aux_loss=aux_loss)
    loss = output["loss"] + router_loss.coefficient_of(model) * (aux_loss - output["aux_loss"])
    return edited(output, loss=loss, aux_loss=aux_loss)
