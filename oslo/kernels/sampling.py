"""Chooses each row's next token by its own settings, without sorting, from whole logits or a tensor rank's part.

    scores = mask(penalties(logits + bias))
    token ~ softmax(min_p(top_p(top_k(scores / temperature))))

The ranks exchange a few numbers for each row. csrc/cpu/sampling has the kernel, and sampling_reference.py the same in
PyTorch's operations.

Where top-p's boundary runs through tokens with equal scores, which is common in bf16, transformers keeps those that
`torch.sort` puts last. On a CPU that order depends on the whole row. So if a row with a generator draws one of these,
tensor ranks join that row, and the kernel works the order out. If torch sorts in another way, or its rounding decides,
transformers' warpers take that row. Any other row keeps the last ones by number.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from oslo.distributed import shared_memory
from oslo.distributed.vocabulary import VocabularySplit
from oslo.kernels import native
from oslo.kernels.arguments import as_rows
from oslo.kernels.sampling_reference import adjusted, sample_reference
from oslo.kernels.sampling_row import Draw, SamplingRow, Warping

_TOO_CLOSE = -3  # the kernel's answer for a row whose token depends on what the kernel does not know
_generator_lock = threading.Lock()  # two threads that read one generator's state would get the same noise


def sample(logits: Tensor, rows: Sequence[SamplingRow], split: VocabularySplit) -> list[Draw]:
    """Reads from the device once. Tensor ranks call it together, with the same rows, and get the same results.

    Args:
        logits: (rows, this rank's tokens), which stay as they are.
        rows: each one's settings.
        split: which tokens those are.

    Returns:
        Each row's token, or `NOT_FINITE` or `NONE_LEFT`, and its log-probability if it wants that.
    """
    if logits.shape != (len(rows), len(split.own)):
        raise ValueError(f"Logits of {tuple(logits.shape)} do not go with {len(rows)} rows of {len(split.own)} tokens.")
    if logits.is_cpu and logits.dtype != torch.bfloat16:
        logits = logits.float()
    is_native = _has_kernel(logits, rows, split)
    needs_sort = logits.is_cpu and not is_native and any(row.noise_source and row.warping.top_p < 1 for row in rows)
    if needs_sort or any(row.warping.is_rare for row in rows):
        logits, rows = _warped_by_transformers(split.join(logits), rows)
        split = VocabularySplit.whole(split.size)
    if not is_native:
        return sample_reference(logits, rows, split)

    return _sample_natively(logits, rows, _reserve_noise(rows, split.size), split)


def _sample_natively(
    logits: Tensor, rows: Sequence[SamplingRow], noise: Tensor | None, split: VocabularySplit
) -> list[Draw]:
    draws = _run_kernel(logits, rows, noise, split, knows_tie_order=noise is not None and _knows_tie_order())
    close = [index for index, (token, _) in enumerate(draws) if token == _TOO_CLOSE]
    if noise is None or not close:
        return draws
    logits, rows = split.join(logits[close]), [rows[index] for index in close]
    if split.axis is None:
        logits, rows = _warped_by_transformers(logits, rows)
    settled = _sample_natively(logits, rows, noise[close], VocabularySplit.whole(split.size))
    for index, draw in zip(close, settled, strict=True):
        draws[index] = draw
    return draws


def _has_kernel(logits: Tensor, rows: Sequence[SamplingRow], split: VocabularySplit) -> bool:
    if not native.supports("sampling", logits):
        return False
    if split.axis is not None and shared_memory.channel_of(split.axis) is None:
        native.warn_of_fallback(f"the sampling kernel needs tensor ranks that share memory in {shared_memory.FOLDER}")
        return False
    if any(row.noise_source for row in rows) and not _knows_noise():
        native.warn_of_fallback("this build of torch draws its noise in another way than the sampling kernel")
        return False
    return True


def _run_kernel(
    logits: Tensor, rows: Sequence[SamplingRow], noise: Tensor | None, split: VocabularySplit, knows_tie_order: bool
) -> list[Draw]:
    channel = None if split.axis is None else shared_memory.channel_of(split.axis)
    place = split.own.start, split.size, split.rank, 0 if channel is None else channel.address()
    draws = native.required_library("cpu").sample(as_rows(logits), rows, noise, *place, knows_tie_order)
    native.launched.add("sample")
    return draws


def _reserve_noise(rows: Sequence[SamplingRow], vocabulary: int) -> Tensor | None:
    """Moves the generators past each row's noise. Returns their states at its start, (rows, bytes)."""
    sources = [row.noise_source for row in rows]
    numbers = {generator: number for number, generator in enumerate(filter(None, dict.fromkeys(sources)))}
    if not numbers:
        return None
    owners = [-1 if generator is None else numbers[generator] for generator in sources]
    with _generator_lock:
        states = [generator.get_state() for generator in numbers]
        starts = states[0].new_empty(len(rows), len(states[0]))
        native.required_library("cpu").reserve_noise(states, owners, starts, vocabulary)
        for generator, state in zip(numbers, states, strict=True):
            generator.set_state(state)
    return starts


@functools.cache
def _knows_noise() -> bool:
    return _agrees_with_transformers(Warping())


@functools.cache
def _knows_tie_order() -> bool:
    return _agrees_with_transformers(Warping(top_p=0.3))


def _agrees_with_transformers(warping: Warping) -> bool:
    """Whether the kernel by itself gives the same tokens, and leaves a generator in the same state."""
    ours, theirs = (torch.Generator("cpu").manual_seed(1) for _ in range(2))
    logits = (torch.arange(16 * 701, device="cpu") ** 2 % 7).float().view(16, -1) / 64  # with many ties
    rows, split = [SamplingRow(warping, generator=ours)] * len(logits), VocabularySplit.whole(logits.shape[1])
    scores, _ = _warped_by_transformers(logits, rows)
    expected = torch.multinomial(scores.softmax(-1), 1, generator=theirs)[:, 0].tolist()
    try:
        draws = _run_kernel(logits, rows, _reserve_noise(rows, split.size), split, knows_tie_order=True)
    except (ValueError, RuntimeError):  # a state of another form
        return False
    return [token for token, _ in draws] == expected and torch.equal(ours.get_state(), theirs.get_state())


def _warped_by_transformers(logits: Tensor, rows: Sequence[SamplingRow]) -> tuple[Tensor, list[SamplingRow]]:
    """logits: (rows, all tokens) -> the final scores, and rows that only draw from them."""
    scores = adjusted(logits, rows, range(logits.shape[1]))
    alike: dict[Warping, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        if row.warping.temperature:
            alike[row.warping].append(index)
    for warping, indices in alike.items():
        part = scores[indices]
        for warper in warping.warpers(scores.device):
            part = warper(None, part)
        scores[indices] = part
    return scores, [_only_drawing(row) for row in rows]


def _only_drawing(row: SamplingRow) -> SamplingRow:
    warping = Warping(temperature=1.0 if row.warping.temperature else 0.0)
    return SamplingRow(warping, generator=row.generator, uniform=row.uniform, wants_logprob=row.wants_logprob)
