"""The native kernels of the recurrent operations, on each build that this CPU runs."""

from functools import partial

import pytest
import torch

from oslo.kernels import native
from oslo.kernels.recurrent.gated_norm import gated_norm, gated_norm_reference
from tests.kernels.harness import assert_matches, draw, results, strided
from tests.kernels.recurrent.cases import conv, delta, kda, projected, scan, starts_of, theirs, without_state
from tests.support.kernels import forget_kernels

recurrences = pytest.mark.parametrize("make", [delta, kda, scan])
every_operation = pytest.mark.parametrize("make", [delta, kda, scan, conv])
pytestmark = pytest.mark.filterwarnings("error:Fused modules")

IN_TRANSFORMERS = {
    delta: lambda *x: theirs("qwen3_5", "torch_chunk_gated_delta_rule")(*x, use_qk_l2norm_in_kernel=True)[0],
    kda: lambda *x: theirs("kimi_linear", "chunk_kimi_delta_attention")(*x, use_qk_l2norm_in_kernel=True)[0],
    scan: lambda *x: theirs("nemotron_h", "mamba2_chunk_scan")(*x[:5], 128, D=x[5]),
}


def assert_recurrence_matches(function, reference, *inputs):
    """The reference multiplies bf16 inputs in fp32, and the kernels in bf16, which may cost them a few roundings."""
    if inputs[0].dtype == torch.float32:
        return assert_matches(function, reference, *inputs)
    pairs = zip(results(function, inputs), results(reference, inputs, torch.float64), strict=True)
    for index, (ours, truth) in enumerate(pairs):
        assert (ours - truth).norm() <= torch.finfo(torch.bfloat16).eps * truth.norm(), f"result {index}"


def ran_both_ways(launches, name):
    return launches == {f"{name}_forward": 1, f"{name}_backward": 1}


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@recurrences
@pytest.mark.parametrize(("length", "is_packed"), [(1, False), (1, True), (70, False), (70, True)])
def test_recurrences_and_the_gradients_of_their_states(cpu_launches, dtype, make, length, is_packed):
    case, starts = make(length, dtype), strided(starts_of(length)) if is_packed else None
    functions = (case.with_state(function, starts=starts) for function in (case.operation, case.reference))
    assert_recurrence_matches(*functions, *case.arguments, case.state)
    assert ran_both_ways(cpu_launches, case.name)


@recurrences
@pytest.mark.parametrize(("heads", "dims"), [((1, 1), (128, 64)), ((1, 11), (3, 1)), ((3, 3), (16, 72))], ids=str)
def test_a_batch_of_one_is_shared_among_threads(cpu_launches, dtype, three_threads, make, heads, dims):
    case = make(45, dtype, batch=1, heads=heads, dims=dims)
    assert_recurrence_matches(without_state(case.operation), without_state(case.reference), *case.arguments)
    assert ran_both_ways(cpu_launches, case.name)


@recurrences
@pytest.mark.parametrize("strength", [0.0, 100.0])
def test_no_decay_and_strong_decay(cpu_launches, make, strength):
    case = make(70, strength=strength, batch=1)
    assert_matches(without_state(case.operation), without_state(case.reference), *case.arguments)
    assert ran_both_ways(cpu_launches, case.name)
    assert torch.tensor(1e-38) / 10 > 0, "the kernel left subnormal numbers switched off"


@every_operation
def test_documents_do_not_change_each_other_by_a_bit(cpu_launches, dtype, make):
    case, starts = make(70, dtype), torch.zeros(2, 70, dtype=torch.bool)
    starts[:, [37, 38, 50]] = True
    run = without_state(case.operation, starts=starts)
    by_token = [x for x in case.arguments if getattr(x, "ndim", 0) >= 3]
    before = results(run, case.arguments)
    for x in by_token:
        x[:, :38] *= 0.5
        x[:, 50:] *= 0.5
    for old, new in zip(before, results(run, case.arguments), strict=True):
        assert old.ndim < 3 or (torch.equal(old[:, 38:50], new[:, 38:50]) and not torch.equal(old, new))
    assert cpu_launches[f"{case.name}_backward"] == 2


@every_operation
def test_a_prompt_and_then_single_tokens_equal_the_whole_row(cpu_launches, make):
    case, state, outputs = make(40), None, []
    with torch.no_grad():
        for where in (slice(1), slice(1, 38), slice(38, 39), slice(39, 40)):
            output, state = case.operation(*case.tokens(where).arguments, state=state, returns_state=True)
            outputs.append(output)
    expected = case.reference(*case.arguments, returns_state=True)
    torch.testing.assert_close((torch.cat(outputs, 1), state), expected, atol=1e-4, rtol=1e-5)
    assert cpu_launches == {f"{case.name}_forward": 4}


@every_operation
def test_views_are_kept_for_backward_and_nothing_larger(cpu_launches, make):
    case, saved = make(70, torch.bfloat16), []
    views = [x.requires_grad_() for x in case.arguments if getattr(x, "ndim", 0) >= 3 and not x.is_contiguous()]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        case.operation(*case.arguments)
    given = {x.data_ptr() for x in case.arguments if torch.is_tensor(x)}
    assert {x.data_ptr() for x in views} <= {x.data_ptr() for x in saved}
    tokens_times_heads = 2 * 70 * 6
    assert sum(x.numel() for x in saved if x.data_ptr() not in given) < 2 * tokens_times_heads


def test_the_scan_needs_no_skip_and_takes_mixed_dtypes(cpu_launches):
    case = scan(40)
    x, dt, A, B, C, _ = case.arguments
    assert_matches(without_state(case.operation), without_state(case.reference), x.bfloat16(), dt, A, B, C, None)
    assert ran_both_ways(cpu_launches, case.name)


@pytest.mark.parametrize(
    ("length", "settings"),
    [
        (2, {}),
        (9, {"taps": 1, "channels": 1}),
        (70, {"taps": 3, "has_bias": False, "activation": None}),
        (70, {"taps": 8}),
        (260, {"channels": 531}),
    ],
    ids=str,
)
@pytest.mark.parametrize("has_state", [False, True])
def test_the_convolution(launches, backend, dtype, three_threads, length, settings, has_state):
    if "cuda" in backend and settings.get("taps") == 8:  # the most that each takes
        settings = {"taps": 4}
    case, starts = conv(length, dtype, **settings), starts_of(length)
    starts[1, 257:258] = True  # among the tokens that two blocks read
    keywords = {"starts": starts, "state": case.state} if has_state else {}
    in_torch = without_state(case.operation, is_native=False, **keywords)
    assert_matches(without_state(case.operation, **keywords), in_torch, *case.arguments)
    assert ran_both_ways(launches, case.name)


def test_what_the_convolutions_kernel_cannot_do_falls_back_with_a_warning(cpu_launches):
    case = conv(5)
    with pytest.warns(UserWarning, match="no gradient for its state"):
        assert_matches(case.with_state(case.operation), case.with_state(case.reference), *case.arguments, case.state)
    case = conv(12, taps=9)
    with pytest.warns(UserWarning, match="at most 8 taps"):
        assert_matches(without_state(case.operation), without_state(case.reference), *case.arguments)
    assert not cpu_launches


@pytest.mark.parametrize(("gates_first", "activation"), [(True, "silu"), (False, "silu"), (False, "sigmoid")])
@pytest.mark.parametrize(
    ("shape", "group_size", "weights"),
    [((2, 3, 5), 5, 5), ((2, 150, 3, 67), 67, 67), ((2, 7, 111), 37, 111), ((2, 2, 2, 3, 64), 32, 32)],
    ids=str,
)
def test_the_gated_norm(cpu_launches, dtype, three_threads, gates_first, activation, shape, group_size, weights):
    settings = {"eps": 1e-5, "group_size": group_size, "gates_first": gates_first, "activation": activation}
    x, gate = draw(*shape, dtype=dtype), projected(*shape, dtype=dtype, seed=1)
    functions = (partial(function, **settings) for function in (gated_norm, gated_norm_reference))
    assert_matches(*functions, x, gate, draw(weights, seed=2))
    assert ran_both_ways(cpu_launches, "gated_norm")


@every_operation
def test_other_dtypes_fall_back_with_a_warning(make):
    case = make(5, torch.float16)
    forget_kernels()
    with pytest.warns(UserWarning, match="Fused modules are using PyTorch operations"):
        output, _ = case.operation(*case.arguments)
    torch.testing.assert_close(output, case.reference(*case.arguments)[0])


@every_operation
def test_an_empty_batch(make):
    case = make(5, batch=0)
    output, state = case.operation(*case.arguments, returns_state=True)
    assert (output.shape[:2], state.shape) == ((0, 5), case.state.shape)


@every_operation
def test_a_simulated_gpu_keeps_no_more_than_the_kernels_do(make):
    case, saved = make(70), []
    arguments = [x.to("meta").requires_grad_() if torch.is_tensor(x) else x for x in case.arguments]
    with native.simulating(), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        case.operation(*arguments)[0].sum().backward()
    assert sum(x.numel() for x in saved) <= 1.5 * sum(x.numel() for x in arguments if torch.is_tensor(x))


@pytest.mark.slow
@every_operation
def test_torch_compile_takes_them_in_one_graph(make):
    case = make(40)
    run = without_state(case.operation, starts=starts_of(40))
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(compiled, case.arguments), results(run, case.arguments), atol=0, rtol=0)


@pytest.mark.slow
@recurrences
@pytest.mark.parametrize("strength", [1e-4, 0.2, 16.0])
def test_a_long_row_in_fp32_is_as_close_to_fp64_as_transformers_is(make, strength):
    case = make(1024, batch=1, heads=(2, 2), dims=(128, 64), strength=strength)
    truth = results(without_state(case.operation, is_native=False), case.arguments, torch.float64)
    ours, plain = (results(f, case.arguments) for f in (without_state(case.operation), IN_TRANSFORMERS[make]))
    for index, exact in enumerate(truth):
        assert (ours[index] - exact).norm() <= 2 * (plain[index] - exact).norm() + 2e-7 * exact.norm(), (
            f"result {index}"
        )
