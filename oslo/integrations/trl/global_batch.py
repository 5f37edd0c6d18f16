"""Joins the replicas' batches into the one that a single process would have been given, and runs TRL's loss on it.

That is for the terms that are no mean over rows, such as a sort or a mean over tokens. The loss runs twice. On the
replica's own batch it calls the models, whose outputs are kept; its result is dropped. On the global batch, each of
those calls is answered with all the replicas' scores. Every replica then has the same loss, whose gradient reaches its
own rows.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
import trl
from torch import Tensor, nn
from transformers import Trainer

from oslo.compat import trl_private
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects
from oslo.runtime.losses.router_loss import ReplicaShare
from oslo.runtime.losses.tasks import IGNORED

# The entries of TRL's batches that are (rows,) or (rows, length).
_PADDED_ON_THE_LEFT = ("prompt_ids", "prompt_mask")
_BY_ROW = (
    *_PADDED_ON_THE_LEFT,
    *("input_ids", "attention_mask", "completion_ids", "completion_mask", "tool_mask"),
    *("ref_chosen_logps", "ref_rejected_logps"),
    *("advantages", "old_logps", "old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
    *("label", "KL_input_ids", "KL_attention_mask", "KL_completion_mask", "ref_logps", "ref_KL_logps"),
)


class _LossTypes(NamedTuple):
    """The values of one config's `loss_type`."""

    additive: tuple[str, ...]  # the global batch's loss is a weighted mean of the replicas' own
    coupled: tuple[str, ...] = ()  # a row's term depends on the other rows of the batch


LOSS_TYPES = {
    trl.SFTConfig: _LossTypes(("nll", "dft")),
    trl.DPOConfig: _LossTypes(
        (
            *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
            *("apo_zero", "apo_down", "discopop", "udpo"),
        ),
        ("sft", "aot", "aot_unpaired"),
    ),
    trl.GRPOConfig: _LossTypes(("grpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"), ("bnpo",)),
    trl.KTOConfig: _LossTypes(("apo_zero_unpaired",), ("kto",)),
}


def _known(config: Any) -> _LossTypes | None:
    return next((types for cls, types in LOSS_TYPES.items() if isinstance(config, cls)), None)


def _chosen(config: Any) -> list[str]:
    return [config.loss_type] if isinstance(config.loss_type, str) else config.loss_type


def check_types(config: Any, trainer_class: type) -> None:
    """A subclass with a loss of its own may have types of its own too."""
    known = _known(config)
    if known is None or not trl_private.has_trls_loss(trainer_class):
        return
    names = (*known.additive, *known.coupled)
    for name in _chosen(config):
        if name not in names:
            raise ValueError(
                f"oslo does not know loss_type={name!r}, and so cannot tell how it adds up over the ranks. "
                f"Use one of {', '.join(names)}."
            )


def needs_global_batch(trainer: Trainer) -> bool:
    known = _known(trainer.args)
    if known is None:
        return False
    has_entropy_bonus = getattr(trainer, "entropy_coef", 0) or getattr(trainer, "use_adaptive_entropy", False)
    return bool(has_entropy_bonus) or any(name in known.coupled for name in _chosen(trainer.args))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


def has_only_text(batch: Mapping[str, Any]) -> bool:
    """Whether joining the batch leaves nothing out."""
    return all(name in _BY_ROW or _is_scalar(value) for name, value in batch.items())


class GlobalRows:
    """
    Attributes:
        batch: all the replicas' rows, padded with zeros, and this replica's scalars. Images are left out.
    """

    def __init__(
        self, batch: Mapping[str, Any], replicas: Axis, rows_per_record: int = 1, is_filler: bool = False
    ) -> None:
        """Call it on every replica.

        Args:
            rows_per_record: 2 for DPO, whose batch is all the chosen rows and then all the rejected ones.
            is_filler: this replica's batch is no part of the global one.
        """
        self._replicas = replicas
        self._records = len(batch["completion_mask"]) // rows_per_record
        tensors = {name: batch[name] for name in _BY_ROW if isinstance(batch.get(name), Tensor)}
        lengths = {name: tensor.shape[-1] for name, tensor in tensors.items()}
        everyones = all_gather_objects((0 if is_filler else self._records, lengths), replicas)
        if any(others.keys() != lengths.keys() for _, others in everyones):
            raise ValueError(f"The replicas' batches have different entries: {[list(one) for _, one in everyones]}.")
        counts = [count for count, _ in everyones]
        self._before = sum(counts[: replicas.rank])
        self._counted = counts[replicas.rank]
        self._after = sum(counts[replicas.rank + 1 :])

        self.batch = {name: value for name, value in batch.items() if name in tensors or _is_scalar(value)}
        for name, tensor in tensors.items():
            if tensor.ndim == 2:
                padding = max(others[name] for count, others in everyones if count) - lengths[name]
                tensor = F.pad(tensor, (padding, 0) if name in _PADDED_ON_THE_LEFT else (0, padding))
            self.batch[name] = self.sum(self.placed(tensor))

    def placed(self, own: Tensor) -> Tensor:
        """(this replica's rows, ...) -> (all rows, ...), with zeros for the others'. It keeps the graph."""
        by_record = own.unflatten(0, (-1, self._records))[:, : self._counted]
        return F.pad(by_record, (0, 0) * (own.ndim - 1) + (self._before, self._after)).flatten(0, 1)

    def own(self, whole: Tensor) -> Tensor:
        """(all rows, ...) -> (this replica's rows, ...). A filler's are zeros."""
        by_record = whole.unflatten(0, (-1, self._before + self._counted + self._after))
        part = by_record[:, self._before : self._before + self._counted]
        return F.pad(part, (0, 0) * (whole.ndim - 1) + (0, self._records - self._counted)).flatten(0, 1)

    def sum(self, placed: Tensor) -> Tensor:
        """Fills in the other replicas' rows. The result has no graph."""
        total = placed.detach().to(torch.uint8 if placed.dtype == torch.bool else placed.dtype, copy=True).contiguous()
        dist.all_reduce(total, group=self._replicas.group)
        return total.to(placed.dtype)


def loss_of_global_batch(
    loss: trl_private.Loss, trainer: Any, model: nn.Module, inputs: Any, share: ReplicaShare
) -> Any:
    """Call it on every replica. `model` is the trainer's, or DDP's wrapper around that."""
    rows = GlobalRows(inputs, share.replicas, 2 if isinstance(trainer, trl.DPOTrainer) else 1, share.is_filler)
    models = [one for one in (trainer.model, trainer.ref_model) if one is not None]
    with trainer.accelerator.as_one_process():
        with _recording(models, None if model is trainer.model else model) as calls:
            loss(trl_private.scratch_copy(trainer), model, inputs)

        def answer(**batch: Any) -> Any:
            own_labels, output = calls.pop(0)
            if not batch.get("fused_lm_head"):  # the logits for `compute_metrics`, which stay the replica's
                return output
            return _joined(output, own_labels.shape[1] - 1, batch["labels"][:, 1:] != IGNORED, rows, share)

        with _answering(models, answer):
            return loss(trainer, trainer.model, rows.batch)


def _joined(output: Any, length: int, is_scored: Tensor, rows: GlobalRows, share: ReplicaShare) -> Any:
    """The output for the global batch.

    Args:
        output: the replica's, whose last `length` scores in each row are those of its labels.
        is_scored: (all rows, their length - 1).
    """
    own_mask = output.label_mask[:, -length:]
    own_places = rows.own(is_scored)
    fields = {"label_mask": is_scored, "aux_loss": output.aux_loss}
    for name, scores in output.items():
        if name not in fields and scores.ndim == 2:
            # The same tokens are scored in both batches, and only the padding around them differs.
            values = scores[:, -length:][own_mask]
            placed = rows.placed(scores.new_zeros(own_places.shape).masked_scatter(own_places, values))
            fields[name] = rows.sum(placed)
            if placed.requires_grad:
                fields[name] = fields[name] + (placed - placed.detach()) * share.gradient_scale
    return trl_private.FusedOutput(**fields)


@contextmanager
def _recording(models: list[nn.Module], wrapper: nn.Module | None) -> Iterator[list[tuple[Any, Any]]]:
    """Yields a list, to which the body adds the labels and the output of each call of the models."""
    calls: list[tuple[Any, Any]] = []

    def note(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if module is wrapper:  # whose output replaces the model's, since DDP may have added to its graph
            calls.pop()
        calls.append((kwargs.get("labels"), output))

    with ExitStack() as hooks:
        for module in models if wrapper is None else [*models, wrapper]:
            hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        yield calls


@contextmanager
def _answering(models: list[nn.Module], answer: Callable[..., Any]) -> Iterator[None]:
    """In the body, calling one of the models calls `answer`."""
    before = [vars(model).get("forward") for model in models]
    for model in models:
        model.forward = answer
    try:
        yield
    finally:
        for model, forward in zip(models, before, strict=True):
            del model.forward
            if forward is not None:
                model.forward = forward
