"""The recurrent operations in PyTorch, against their token-by-token references and transformers' own functions."""

from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from oslo.kernels.recurrent.gated_norm import gated_norm
from tests.kernels.harness import assert_matches, draw, results
from tests.kernels.recurrent.cases import conv, delta, kda, scan, starts_of, theirs, without_state

every_operation = pytest.mark.parametrize("make", [delta, kda, scan, conv])
pytestmark = pytest.mark.filterwarnings("error:Fused modules")


@every_operation
@pytest.mark.parametrize("length", [1, 3, 70])
@pytest.mark.parametrize("is_packed", [False, True])
def test_chunks_equal_the_recurrence_with_every_gradient(make, length, is_packed):
    case, starts = make(length), starts_of(length) if is_packed else None
    inputs = [*case.arguments, case.state]
    ours = results(case.with_state(case.operation, starts=starts, is_native=False), inputs, torch.float64)
    torch.testing.assert_close(ours, results(case.with_state(case.reference, starts=starts), inputs, torch.float64))


@pytest.mark.parametrize("make", [delta, kda, scan])
@pytest.mark.parametrize("strength", [0.0, 100.0])
def test_no_decay_and_strong_decay_are_exact_in_fp32(make, strength):
    case = make(70, strength=strength)
    assert_matches(without_state(case.operation, is_native=False), without_state(case.reference), *case.arguments)


@every_operation
def test_a_packed_row_equals_its_documents_alone(make):
    case, starts = make(70, batch=1), starts_of(70)[:1]
    packed = case.operation(*case.arguments, starts=starts, state=case.state, is_native=False)
    edges = [*starts[0].nonzero()[:, 0].tolist(), 70]
    alone = [case.reference(*case.tokens(slice(*span)).arguments, returns_state=True) for span in pairwise(edges)]
    torch.testing.assert_close(packed, (torch.cat([y for y, _ in alone], 1), alone[-1][1]), atol=1e-4, rtol=1e-5)


@every_operation
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_changes_nothing(make, dtype):
    case = make(20, dtype)
    run = partial(case.operation, *case.arguments, state=case.state, is_native=False)
    with torch.autocast("cpu"):
        cast = run()
    assert cast[0].dtype == dtype
    torch.testing.assert_close(cast, run(), atol=0, rtol=0)


@every_operation
def test_no_value_is_read_on_the_host(make):
    case = make(70)
    arguments = [x.to("meta") if torch.is_tensor(x) else x for x in case.arguments]
    _, state = case.operation(*arguments, starts=starts_of(70).to("meta"), returns_state=True, is_native=False)
    assert state.shape == case.state.shape


@pytest.mark.parametrize(
    ("make", "model", "name"),
    [
        *((delta, model, "torch_chunk_gated_delta_rule") for model in ("qwen3_5", "qwen3_next", "olmo_hybrid")),
        (partial(kda, heads=(2, 2)), "kimi_linear", "chunk_kimi_delta_attention"),
    ],
)
def test_the_delta_rule_is_transformers(make, model, name):
    case = make(70)
    settings = {"initial_state": case.state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    ours = case.operation(*case.arguments, state=case.state, is_native=False)
    torch.testing.assert_close(ours, theirs(model, name)(*case.arguments, **settings))


@pytest.mark.parametrize("model", ["nemotron_h", "granitemoehybrid", "bamba", "falcon_h1"])
def test_the_scan_is_transformers(model):
    case = scan(70)
    settings = {"D": case.arguments[5], "initial_states": case.state, "return_final_states": True}
    expected = theirs(model, "mamba2_chunk_scan")(*case.arguments[:5], 16, **settings)
    ours = case.operation(*case.arguments, state=case.state, is_native=False)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("model", "activation"), [("qwen3_5", "silu"), ("nemotron_h", "silu"), ("lfm2", None)])
@pytest.mark.parametrize("length", [1, 9])
def test_the_convolution_and_its_state_are_transformers(model, activation, length):
    case = conv(length, activation=activation)
    x, *parameters = case.arguments
    fresh, _ = case.operation(*case.arguments, is_native=False)
    torch.testing.assert_close(fresh, theirs(model, "causal_conv1d_fn")(x.mT, *parameters).mT)
    ours = case.operation(*case.arguments, state=case.state, is_native=False)
    expected = theirs(model, "causal_conv1d_update")(x.mT, case.state, *parameters).mT
    torch.testing.assert_close(ours, (expected, case.state))


@pytest.mark.parametrize(
    ("model", "name", "arguments", "gates_first", "activation"),
    [
        ("qwen3_5", "Qwen3_5RMSNormGated", (8,), False, "silu"),
        ("kimi_linear", "KimiLinearRMSNormGated", (8,), False, "sigmoid"),
        ("nemotron_h", "NemotronHRMSNormGated", (24, 8), True, "silu"),
        ("falcon_h1", "FalconH1RMSNormGated", (24, 1e-6, 3, True), False, "silu"),
        ("falcon_h1", "FalconH1RMSNormGated", (24, 1e-6, 3, False), True, "silu"),
    ],
)
def test_the_gated_norm_is_transformers(model, name, arguments, gates_first, activation):
    module, x, gate = theirs(model, name)(*arguments), draw(2, 5, 24), draw(2, 5, 24, seed=1)
    module.weight.data = draw(arguments[0], seed=2)
    settings = {"group_size": 8, "gates_first": gates_first, "activation": activation, "is_native": False}
    expected = module(x.view(2, -1, arguments[0]), gate.view(2, -1, arguments[0])).view_as(x)
    torch.testing.assert_close(gated_norm(x, gate, module.weight, 1e-6, **settings), expected)


@every_operation
def test_wrong_shapes_are_refused_by_name(make):
    case = make(5)
    with pytest.raises(ValueError, match="starts must have the shape"):
        case.operation(*case.arguments, starts=starts_of(6))
    with pytest.raises(ValueError, match=r"starts must be torch\.bool"):
        case.operation(*case.arguments, starts=starts_of(5).long())
    with pytest.raises(ValueError, match="state must have the shape"):
        case.operation(*case.arguments, state=F.pad(case.state, (0, 1)))
    with pytest.raises(ValueError, match="only the batch may be empty"):
        case.operation(*case.tokens(slice(0)).arguments)
