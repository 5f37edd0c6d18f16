"""Joins the replicas' batches into the one that a single process would have been given."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects

# The entries of TRL's batches that are (rows,) or (rows, length).
_PADDED_ON_THE_LEFT = ("prompt_ids", "prompt_mask")
_BY_ROW = (
    *_PADDED_ON_THE_LEFT,
    *("input_ids", "attention_mask", "completion_ids", "completion_mask", "tool_mask"),
    *("ref_chosen_logps", "ref_rejected_logps"),
    *("advantages", "old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
    *("label", "KL_input_ids", "KL_attention_mask", "KL_completion_mask", "ref_logps", "ref_KL_logps"),
)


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
