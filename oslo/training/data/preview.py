"""Shows records as the model sees them, for `oslo train --preview`."""

import itertools
import os
import re
import sys
from typing import Any

from oslo.losses.tasks import IGNORED
from oslo.training.data.vocabulary import origin

OPEN, CLOSE = "⟦", "⟧"
# What a terminal would obey or reorder text by, and the marks themselves.
_UNSHOWN = re.compile(f"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069{OPEN}{CLOSE}]")


def print_preview(dataset: Any, count: int, tokenizer: Any) -> None:
    _show(f"Trained tokens are between {OPEN} and {CLOSE}.")
    for index in range(min(count, len(dataset))):
        item = dataset[index]
        ids = item["input_ids"].tolist()
        labels = item["labels"]
        is_trained = [False] * len(ids)
        if labels.ndim:
            is_trained[1:] = (labels[1:] != IGNORED).tolist()  # nothing predicts the first
        label = "" if labels.ndim else f", with the label {int(labels)}"
        _show(f"\n{_as_text(origin(dataset, index))}: {len(ids):,} tokens, {sum(is_trained):,} trained{label}")
        _show(_marked(ids, is_trained, tokenizer))


def _marked(ids: list[int], is_trained: list[bool], tokenizer: Any) -> str:
    """Each run is decoded after those before it, on which its spaces and its split characters depend."""
    whole = _decoded(ids, tokenizer)
    pieces = []
    end = 0
    shown = 0
    for trained, run in itertools.groupby(is_trained):
        end += len(list(run))
        reached = max(shown, len(os.path.commonprefix([_decoded(ids[:end], tokenizer), whole])))  # noqa: RUF071
        piece = _as_text(whole[shown:reached])
        pieces.append(f"{OPEN}{piece}{CLOSE}" if trained else piece)
        shown = reached
    return "".join(pieces)


def _decoded(ids: list[int], tokenizer: Any) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids))
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _as_text(text: str) -> str:
    return _UNSHOWN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
