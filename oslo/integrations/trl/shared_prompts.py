"""Rearranges a batch of TRL's so that the model computes each prompt once, and no padding.

TRL shuffles its rows, so a prompt is known by its tokens: all that come before the first position that has a target.
That position stays with the completion, since each has another target there.
"""

import heapq
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oslo import call_context
from oslo.call_context import Batch
from oslo.compat.fields import overriding
from oslo.compat.transformers_private import attention_implementation
from oslo.families.answer import Answer, ask
from oslo.inference.local import length_obstacle
from oslo.integrations.trl.shared_prompts_probe import prepare_for_shared_prompts
from oslo.mixers.shared_prompts import SEGMENTS, Segment
from oslo.runtime.losses.tasks import IGNORED, CausalLm
from oslo.runtime.state import ParallelModel
from oslo.transfer import upload

_REARRANGED = ("input_ids", "attention_mask", "labels")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # a processor gives zeros for text

Score = Callable[[dict[str, Any]], dict[str, Tensor]]  # gives the fields of TRL's output for a batch


class _Run(NamedTuple):
    """Tokens of the flattened batch that form a segment, and how many rows have them."""

    kind: Segment
    tokens: range
    copies: int = 1


class PromptSharing:
    """Stands before one model's scoring head."""

    def __init__(self, model: ParallelModel) -> None:
        self._model = model
        self._verdicts: dict[Hashable, Answer[None]] = {}

    def score(self, score: Score, batch: dict[str, Any]) -> dict[str, Tensor]:
        """What `score(batch)` gives. Every rank of a replica decides alike."""
        packing = self._packing(batch)
        if packing is None:
            return score(batch)
        placement = self._model._placement
        with nullcontext() if placement is None else overriding(placement, micro_batch_size=1):
            fields = score(packing.batch)
        return {name: packing.unpacked(values) if values.ndim == 2 else values for name, values in fields.items()}

    def _packing(self, batch: Batch) -> "Packing | None":
        if obstacle := self._obstacle_in_call(batch) or self._obstacle_in_model():
            warnings.warn(f"Each completion's prompt and padding are computed anew, since {obstacle}.", stacklevel=1)
            return None
        stages, micro_batches = 1, 1
        if (placement := self._model._placement) is not None and placement.stage is not None:
            stages = placement.mesh.pipeline.size
            micro_batches = math.ceil(len(batch["input_ids"]) / placement.micro_batch_size)
        packing = Packing(batch, stages, micro_batches)
        return packing if 0 < packing.batch["input_ids"].numel() < batch["input_ids"].numel() else None

    def _obstacle_in_call(self, batch: Batch) -> str | None:
        model = self._model
        if torch.compiler.is_compiling():
            return "the model is compiled"
        if model.mpu is not None and model.mpu.context.size > 1:
            return "context ranks divide the rows"
        if call_context.current.embed is not None:
            return "the adapter has virtual tokens"
        if getattr(model.get_input_embeddings(), "neftune_noise_alpha", None) is not None:
            return "NEFTune's noise goes by a row's length"
        if any(getattr(one, "alora_invocation_tokens", None) for one in getattr(model, "peft_config", {}).values()):
            return "the adapter reads the prompt"
        for name, value in batch.items():
            if isinstance(value, Tensor) and name not in _REARRANGED and (name not in _TOKEN_TYPES or value.any()):
                return f"the batch has {name}"
        if not all(isinstance(batch.get(name), Tensor) for name in _REARRANGED):
            return "the batch has no plain tokens, mask and labels"
        return length_obstacle(model, batch["input_ids"].shape[1])

    def _obstacle_in_model(self) -> str | None:
        model = self._model
        state = model._replaced_classes, attention_implementation(model.config.get_text_config())
        if state not in self._verdicts:
            self._verdicts = {state: ask(prepare_for_shared_prompts, model)}
        verdict = self._verdicts[state]
        return None if verdict else f"{type(model).__name__} cannot share them: {verdict.reason}"


class Packing:
    """
    Attributes:
        batch: the model's arguments, with a row for each micro-batch. Its `attention_mask` has the number of rows that
            each token stands for, by which the routers count it. It has no tokens if the given rows have gaps.
    """

    def __init__(self, batch: Batch, stages: int = 1, most_rows: int = 1) -> None:
        on_host = {name: batch[name].cpu() for name in _REARRANGED}
        input_ids, targets = on_host["input_ids"], CausalLm().targets(on_host)
        groups = _groups(input_ids.numpy(), on_host["attention_mask"].numpy() != 0, targets.numpy() != IGNORED)
        candidates = [_dealt(groups, count) for count in range(1, max(min(len(groups), most_rows), 1) + 1)]
        rows = min(candidates, key=lambda rows: (len(rows) + stages - 1) * max(map(_size, rows)))

        sources, copies, starts = map(torch.from_numpy, _laid_out(rows))
        own_targets = targets.flatten()[sources].where(copies > 0, IGNORED)
        device = batch["input_ids"].device
        self.batch = {name: value for name, value in batch.items() if not isinstance(value, Tensor)} | {
            "input_ids": upload(input_ids.flatten()[sources], device),
            "position_ids": upload(sources % input_ids.shape[1], device),  # TRL's count the padding on the left
            "attention_mask": copies,
            "shift_labels": own_targets,
            SEGMENTS: starts,
        }
        is_scored = own_targets.flatten() != IGNORED
        places = torch.full((input_ids.numel(),), sources.numel(), device="cpu")
        places[sources.flatten()[is_scored]] = is_scored.nonzero()[:, 0]
        self._places = places.view_as(input_ids)[:, :-1]

    def unpacked(self, values: Tensor) -> Tensor:
        """A value for each of this batch's tokens -> (the given rows, their length - 1), and 0 without a target."""
        return F.pad(values.flatten(), (0, 1))[upload(self._places, values.device)]


def _groups(input_ids: np.ndarray, is_token: np.ndarray, has_target: np.ndarray) -> list[list[_Run]]:
    """Each is a prompt with its completions, or a sequence alone. There are none if a mask or a target is unusual."""
    length = input_ids.shape[1]
    starts = is_token.argmax(1)
    stops = starts + is_token.sum(1)
    columns = np.arange(length)
    is_one_run = (columns >= starts[:, None]) & (columns < stops[:, None])
    if (is_token != is_one_run).any() or (has_target & ~is_token).any():
        return []
    splits = np.where(has_target.any(1), has_target.argmax(1), stops - 1)

    rows_by_prompt: dict[Hashable, list[int]] = defaultdict(list)
    for row in np.flatnonzero(stops > starts).tolist():
        rows_by_prompt[starts[row], input_ids[row, starts[row] : splits[row]].tobytes()].append(row)

    def tokens(row: int, first: np.ndarray, last: np.ndarray) -> range:
        return range(row * length + first[row], row * length + last[row])

    groups = []
    for rows in rows_by_prompt.values():
        prompt = _Run(Segment.PROMPT, tokens(rows[0], starts, splits), len(rows))
        if prompt.tokens and prompt.copies > 1:
            groups.append([prompt, *(_Run(Segment.COMPLETION, tokens(row, splits, stops)) for row in rows)])
        else:
            groups += [[_Run(Segment.ALONE, tokens(row, starts, stops))] for row in rows]
    return groups


def _size(runs: list[_Run]) -> int:
    return sum(len(run.tokens) for run in runs)


def _dealt(groups: list[list[_Run]], count: int) -> list[list[_Run]]:
    """So many rows of about one length."""
    rows: list[list[_Run]] = [[] for _ in range(count)]
    shortest_first = [(0, row) for row in range(count)]
    for group in sorted(groups, key=_size, reverse=True):
        size, row = shortest_first[0]
        rows[row] += group
        heapq.heapreplace(shortest_first, (size + _size(group), row))
    return rows


def _laid_out(rows: list[list[_Run]]) -> np.ndarray:
    """(3, rows, length): each token's place in the flattened batch, its copies, and the segments' starts."""
    sources, copies, starts = arrays = np.zeros((3, len(rows), max(map(_size, rows))), dtype=np.int64)
    for row, runs in enumerate(rows):
        first = 0
        for run in runs:
            own = row, slice(first, first + len(run.tokens))
            sources[own], copies[own], starts[row, first] = run.tokens, run.copies, run.kind
            first += len(run.tokens)
        starts[row, first : first + 1] = Segment.PADDING
    return arrays
