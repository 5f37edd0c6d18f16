"""The sampling kernel and its reference, against transformers' processors and `torch.multinomial`."""

import math
from array import array
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from oslo.distributed.layout import Layout
from oslo.distributed.vocabulary import VocabularySplit
from oslo.kernels import native, sampling
from oslo.kernels.sampling import sample
from oslo.kernels.sampling_reference import sample_reference
from oslo.kernels.sampling_row import NONE_LEFT, NOT_FINITE, SamplingRow, Warping
from tests.support.kernels import DEVICE, Recorder

SIZE = 2309  # several spans, and a part of a vector
WHOLE = VocabularySplit.whole(SIZE)
HISTORY = array("q", [7, 2300, 7, 1500, 3, 3, 3, 2308, 0])
PENALTIES = {"repetition_penalty": 1.7, "presence_penalty": -2.0, "frequency_penalty": -1.5, "answer_start": 3}
ROWS = [
    SamplingRow(Warping()),
    SamplingRow(Warping(0.0, top_k=2, top_p=0.5)),
    SamplingRow(Warping(0.7, top_p=0.9)),
    SamplingRow(Warping(top_p=0.05)),
    SamplingRow(Warping(top_p=0.0)),
    SamplingRow(Warping(1.3, top_k=1)),
    SamplingRow(Warping(1.3, top_k=50)),
    SamplingRow(Warping(2.0, top_k=2000, top_p=0.999)),
    SamplingRow(Warping(top_k=10**9, min_p=0.3)),
    SamplingRow(Warping(min_p=1.0)),
    SamplingRow(Warping(0.8, top_k=20, top_p=0.8, min_p=0.05)),
    SamplingRow(Warping(1e-3, top_p=0.9)),
    SamplingRow(Warping(1e4, top_p=0.3)),
    SamplingRow(Warping(top_p=0.7), {7: 9.0, 2300: 8.0, 5: -math.inf}, tokens=HISTORY, **PENALTIES),
    SamplingRow(Warping(0.0), {1500: 3.0}, tokens=HISTORY, **PENALTIES),
    SamplingRow(Warping(top_k=9, top_p=0.9), allowed=bytearray(token % 400 == 3 for token in range(SIZE + 5))),
]
SPREADS = (0.0, 0.05, 1.0, 6.0)  # from all equal, through a random model's, to a trained one's


def logits_for(rows, spread, dtype, seed=0):
    wider = torch.randn(rows, SIZE + 3, generator=torch.Generator().manual_seed(seed)) * spread + 2
    return wider.to(dtype)[:, 1:-2]


def scores_of(logits, row):
    """By transformers' processors. logits: (vocabulary)."""
    scores = logits.float().clone()
    for token, bias in row.logit_bias.items():
        scores[token] += bias
    tokens = torch.tensor([list(row.tokens)], dtype=torch.long)
    scores = transformers.RepetitionPenaltyLogitsProcessor(row.repetition_penalty)(tokens, scores[None])
    counts = tokens[0, row.answer_start :].bincount(minlength=len(logits))
    scores = scores - (row.presence_penalty * (counts > 0) + row.frequency_penalty * counts)
    if row.allowed is not None:
        scores[0, torch.tensor(row.allowed[: len(logits)]) == 0] = -math.inf
    for warper in row.warping.warpers(scores.device) if row.warping.temperature else ():
        scores = warper(None, scores)
    return scores[0]


def by_multinomial(logits, rows):
    draws = []
    for own, row in zip(logits, rows, strict=True):
        scores = scores_of(own, row)
        is_greedy = not row.warping.temperature
        token = scores.argmax() if is_greedy else torch.multinomial(scores.softmax(-1), 1, generator=row.generator)
        draws.append((int(token), float(scores.log_softmax(-1)[token])))
    return draws


def seeded(rows, seed=0):
    """Half of the rows share a generator, which is at an odd word."""
    shared = torch.Generator().manual_seed(seed)
    torch.rand(1, generator=shared)
    generators = [shared if index % 2 else torch.Generator().manual_seed(seed + index) for index in range(len(rows))]
    return [replace(row, generator=one, wants_logprob=True) for row, one in zip(rows, generators, strict=True)]


def tokens_of(draws):
    return [token for token, _ in draws]


def assert_same_draws(found, expected):
    assert tokens_of(found) == tokens_of(expected)
    assert [logprob for _, logprob in found] == pytest.approx([logprob for _, logprob in expected], abs=2e-3)


@contextmanager
def without_kernels():
    with mock.patch.object(native, "supports", return_value=False):
        yield


@contextmanager
def with_stable_sort():
    """Which is what transformers has on a GPU."""
    sort = torch.sort
    with mock.patch.object(torch, "sort", lambda x, descending: sort(x, descending=descending, stable=True)):
        yield


def check_seeded(dtype, rows):
    for seed, spread in enumerate(SPREADS):
        logits = logits_for(len(rows), spread, dtype, seed)
        ours, theirs = seeded(rows, seed), seeded(rows, seed)
        before = logits.clone()
        for _ in range(2):
            assert_same_draws(sample(logits, ours, WHOLE), by_multinomial(logits, theirs))
        assert all(
            torch.equal(a.generator.get_state(), b.generator.get_state()) for a, b in zip(ours, theirs, strict=True)
        )
        assert torch.equal(logits, before)


def test_a_generator_gives_the_tokens_of_multinomial_and_ends_in_its_state(cpu_launches, dtype):
    check_seeded(dtype, ROWS * 2)
    assert cpu_launches["sample"] and cpu_launches["reserve_noise"]


def without_logprobs(rows):
    return [replace(row, wants_logprob=False) for row in rows]


def test_so_it_does_for_rows_that_want_no_logprob(cpu_launches, dtype):
    rows = ROWS + [SamplingRow(Warping(0.9, top_p=top_p)) for top_p in (0.5, 0.9, 0.9999999)] * 15
    for seed, spread in enumerate(SPREADS):
        logits = logits_for(len(rows), spread, dtype, seed)
        found = sample(logits, without_logprobs(seeded(rows, seed)), WHOLE)
        assert tokens_of(found) == tokens_of(by_multinomial(logits, seeded(rows, seed)))


def test_so_it_does_without_kernels_and_with_rarer_warpers():
    rare = [SamplingRow(Warping(0.9, typical_p=0.5)), SamplingRow(Warping(top_k=40, top_h=0.4, eta_cutoff=0.1))]
    check_seeded(torch.bfloat16, ROWS + rare)
    with without_kernels():
        check_seeded(torch.bfloat16, ROWS)
        check_seeded(torch.float32, [row for row in ROWS if row.warping.top_p == 1])


def test_the_reference_gives_those_tokens_where_the_sort_is_stable():
    for spread in SPREADS:
        logits = logits_for(len(ROWS), spread, torch.bfloat16)
        with with_stable_sort():
            expected = by_multinomial(logits, seeded(ROWS))
        assert_same_draws(sample_reference(logits, seeded(ROWS), WHOLE), expected)


def test_on_the_device_under_test_a_seed_gives_the_tokens_of_multinomial():
    def rows():
        generators = [torch.Generator(DEVICE).manual_seed(seed) for seed in range(len(ROWS))]
        return [replace(row, generator=one, wants_logprob=True) for row, one in zip(ROWS, generators, strict=True)]

    logits = logits_for(len(ROWS), 1.0, torch.bfloat16).to(DEVICE)
    found = sample(logits, rows(), WHOLE)
    with torch.device(DEVICE):
        assert_same_draws(found, by_multinomial(logits, rows()))


def test_a_boundary_that_rounding_decides_goes_as_in_transformers(cpu_launches):
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05], [0.25] * 4]).log().repeat(60, 1)
    rows = [SamplingRow(Warping(top_p=top_p)) for top_p in (0.5, 0.8, 0.95, 0.75, 0.25)] * 24
    found, expected = sample(logits, seeded(rows), VocabularySplit.whole(4)), by_multinomial(logits, seeded(rows))
    assert tokens_of(found) == tokens_of(expected)


def check_uniform_draws(draw, dtype, count):
    """Each uniform number falls into its token's share of transformers' cumulative distribution."""
    uniforms = torch.rand(count, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    uniforms[:2] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    for spread in SPREADS:
        for logits, row in zip(logits_for(len(ROWS), spread, dtype), ROWS, strict=True):
            if not row.warping.temperature:
                continue
            with with_stable_sort():
                expected = scores_of(logits, row).double().softmax(-1)
            rows = [replace(row, uniform=uniform, wants_logprob=True) for uniform in uniforms.tolist()]
            tokens, logprobs = map(torch.tensor, zip(*draw(logits.expand(count, -1), rows, WHOLE), strict=True))
            through = expected.cumsum(0)[tokens]
            assert ((through - expected[tokens] - 1e-4 < uniforms) & (uniforms < through + 1e-4)).all(), (spread, row)
            assert torch.allclose(logprobs.double(), expected[tokens].log(), atol=2e-3), (spread, row)


def test_without_a_generator_the_distribution_is_that_of_transformers(cpu_launches, dtype):
    check_uniform_draws(sample, dtype, 100)
    assert cpu_launches["sample"] and not cpu_launches["reserve_noise"]


def test_so_is_that_of_the_reference():
    check_uniform_draws(sample_reference, torch.bfloat16, 20)


@pytest.mark.parametrize("draw", [sample, sample_reference])
def test_a_row_without_a_distribution_fails_alone(draw):
    logits = logits_for(4, 1.0, torch.float32)
    logits[0, 2308], logits[1, 600], logits[2] = math.nan, math.inf, -math.inf
    for row in ROWS[:3] + seeded(ROWS[:1]):
        *failed, (last, _) = draw(logits, [row] * 4, WHOLE)
        assert tokens_of(failed) == [NOT_FINITE, NOT_FINITE, NONE_LEFT] and last >= 0


@pytest.mark.parametrize("draw", [sample, sample_reference])
def test_extreme_scores_and_temperatures(draw):
    logits = torch.tensor([[3e38, -3e38, 2e38, -math.inf], [1e-44, 0.0, -0.0, -1e-44], [-1e9, -1e9, 5.0, -1e9]])
    for temperature in (1e-300, 1e-30):
        rows = [SamplingRow(Warping(temperature, top_k=1, top_p=0.5), uniform=0.9)] * 3
        assert tokens_of(draw(logits, rows, VocabularySplit.whole(4))) == [0, 0, 2]
    rows = [SamplingRow(Warping(1e300, top_p=0.99), uniform=0.9)] * 2
    assert tokens_of(draw(logits[1:], rows, VocabularySplit.whole(4))) == [3, 3]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*args, **kwargs or {})


def operations_of(draw, rows):
    logits = logits_for(len(rows), 1.0, torch.float32)
    with Operations() as operations:
        draw(logits, rows, WHOLE)
    return operations.names


def test_the_reference_sorts_nothing_waits_for_nothing_and_has_no_launches_for_each_row():
    few, many = (operations_of(sample_reference, ROWS * times) for times in (2, 4))
    assert few == many and not {"sort", "_local_scalar_dense", "nonzero"} & set(few)


def test_the_kernel_leaves_nothing_to_torch(cpu_launches):
    sample(logits_for(1, 1.0, torch.float32), seeded(ROWS[:1]), WHOLE)  # which checks the noise
    assert not operations_of(sample, ROWS)
    assert not {"sort", "exponential_"} & set(operations_of(sample, seeded([ROWS[2]] * 8)))


@pytest.mark.parametrize("knows_order", [True, False])
def test_ties_at_the_boundary_of_top_p_go_as_in_transformers(cpu_launches, knows_order):
    logits = logits_for(60, 0.4, torch.float32).mul(2).round()
    rows = [SamplingRow(Warping(0.7 * step, top_k=top_k, top_p=0.61)) for step in range(1, 21) for top_k in (0, 3, 900)]
    with with_stable_sort():
        assert not sampling._knows_tie_order.__wrapped__()
    knows_order &= sampling._knows_tie_order()  # which depends on the build of torch
    with mock.patch.object(sampling, "_knows_tie_order", return_value=knows_order), Operations() as operations:
        found = sample(logits, seeded(rows), WHOLE)
    assert_same_draws(found, by_multinomial(logits, seeded(rows)))
    assert ("sort" in operations.names) != knows_order


def test_a_torch_with_other_noise_is_noticed(cpu_launches):
    def other_multinomial(probabilities, count, generator):
        return torch.rand(probabilities.shape, generator=generator).argmax(-1, keepdim=True)

    with mock.patch.object(torch, "multinomial", other_multinomial):
        assert not sampling._knows_noise.__wrapped__()
    with mock.patch.object(sampling, "_knows_noise", return_value=False), pytest.warns(match="another way"):
        check_seeded(torch.float32, ROWS[:3])


def test_bad_arguments_never_reach_memory(cpu_launches):
    logits = logits_for(1, 1.0, torch.float32)
    for row in (replace(ROWS[0], allowed=bytearray(5)), replace(ROWS[-2], tokens=array("i", [1, 2]))):
        with pytest.raises(ValueError, match="Sampling needs"):
            sample(logits, [row], WHOLE)
    with pytest.raises(ValueError, match="do not go with"):
        sample(logits, ROWS[:2], WHOLE)


def on_parts():
    axis = Layout(tensor_parallel_size=2).mesh().tensor
    split = VocabularySplit([range(1400), range(1400, SIZE)], axis)
    own = slice(split.own.start, split.own.stop)
    rows = [replace(row, uniform=(index + 1) * 2**0.5 % 1, wants_logprob=True) for index, row in enumerate(ROWS * 3)]
    with Recorder(native.library("cpu")) as kernels:
        for spread in SPREADS:
            logits = logits_for(len(rows), spread, torch.bfloat16)
            assert_same_draws(sample(logits[:, own], seeded(rows), split), by_multinomial(logits, seeded(rows)))
            found = sample(logits[:, own], without_logprobs(seeded(rows)), split)
            assert tokens_of(found) == tokens_of(sample(logits, seeded(rows), WHOLE))
            expected = sample(logits, rows, WHOLE)
            with mock.patch.object(VocabularySplit, "join", side_effect=AssertionError):
                assert_same_draws(sample(logits[:, own], rows, split), expected)
                assert_same_draws(sample_reference(logits[:, own], rows, split), expected)

        logits = logits_for(len(rows), 1.0, torch.float32)
        logits[3, -1] = math.nan
        with mock.patch.object(VocabularySplit, "join", side_effect=AssertionError):
            found = [draw(logits[:, own], seeded(rows), split) for draw in (sample, sample_reference)]
    assert found[0].pop(3)[0] == found[1].pop(3)[0] == NOT_FINITE
    assert_same_draws(*found)
    return kernels.counts["sample"]


def test_tensor_ranks_come_to_the_same_tokens_without_joining_their_logits(ranks):
    assert all(ranks.run(2, on_parts))
