"""Shows records as the model sees them, for `oslo train --preview`."""

import itertools
import re
import sys

from transformers import PreTrainedTokenizerBase

from oslo.data.blender import Items
from oslo.runtime.losses.tasks import IGNORED
from oslo.training.data.dataset import DatasetForTraining
from oslo.training.data.vocabulary import origin

OPEN, CLOSE = "⟦", "⟧"
# What a terminal would obey or reorder text by, and the marks themselves.
_UNSHOWN = re.compile(f"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069{OPEN}{CLOSE}]")
_CHARACTER_TOKENS = 4  # at most, as it has at most so many bytes


def print_preview(dataset: Items, count: int, tokenizer: PreTrainedTokenizerBase | None) -> None:
    _show(f"Trained tokens are between {OPEN} and {CLOSE}.")
    for index in range(_items_of_first(dataset, count)):
        item = dataset[index]
        ids = item["input_ids"].tolist()
        labels = item["labels"]
        is_trained = [False] * len(ids)
        if labels.ndim:
            is_trained[1:] = (labels[1:] != IGNORED).tolist()  # nothing predicts the first
        label = "" if labels.ndim else f", with the label {int(labels)}"
        _show(f"\n{_as_text(origin(dataset, index))}: {len(ids):,} tokens, {sum(is_trained):,} trained{label}")
        _show(_marked(ids, is_trained, tokenizer))


def _items_of_first(dataset: Items, count: int) -> int:
    """How many items the first `count` records give."""
    if not isinstance(dataset, DatasetForTraining):
        return min(count, len(dataset))
    records = itertools.groupby(dataset.record_numbers)
    return sum(len(list(items)) for _, items in itertools.islice(records, count))


def _marked(ids: list[int], is_trained: list[bool], tokenizer: PreTrainedTokenizerBase | None) -> str:
    """Each run is decoded after the one before it, on which its first space depends."""
    pieces = []
    context = shown = end = 0  # the tokens from `context` to `shown` are the last that gave any text
    for trained, run in itertools.groupby(is_trained):
        end += len(list(run))
        reached = _whole_characters(ids, context, shown, end, tokenizer)
        before = _decoded(ids[context:shown], tokenizer)
        piece = _as_text(_decoded(ids[context:reached], tokenizer)[len(before) :])
        pieces.append(f"{OPEN}{piece}{CLOSE}" if trained else piece)
        if reached > shown:
            context, shown = shown, reached
    return "".join(pieces)


def _whole_characters(
    ids: list[int], context: int, start: int, end: int, tokenizer: PreTrainedTokenizerBase | None
) -> int:
    """Where to end the run from `start`, so that a character which it shares with the next run goes to that one."""
    candidates = range(end, max(end - _CHARACTER_TOKENS, start - 1), -1) if end < len(ids) else ()
    return next((stop for stop in candidates if not _decoded(ids[context:stop], tokenizer).endswith("\ufffd")), end)


def _decoded(ids: list[int], tokenizer: PreTrainedTokenizerBase | None) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids))
    return str(tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))


def _as_text(text: str) -> str:
    return _UNSHOWN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
