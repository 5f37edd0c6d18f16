"""The calls into flash-linear-attention, with its real kernels in Triton's interpreter, or on the GPU if there is one.

test_flash_linear.py runs this file in a process of its own, since Triton reads TRITON_INTERPRET when it is imported.
"""

from functools import partial
from unittest import mock

import pytest
import torch
import triton.language as tl
from fla.ops.utils import index
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

from oslo.compat.triton_private import without_tuning
from oslo.kernels import selfcheck
from oslo.kernels.recurrent import backends, flash_linear, flash_linear_cases  # noqa: F401  # declares the cases
from oslo.kernels.recurrent.gated_norm import gated_norm, gated_norm_reference
from tests.kernels.harness import draw, results
from tests.kernels.recurrent import cases
from tests.kernels.recurrent.cases import starts_of, without_state
from tests.support.kernels import DEVICE, forget_kernels

delta, kda, scan = (partial(make, heads=(1, 2), dims=(32, 16)) for make in (cases.delta, cases.kda, cases.scan))
every_operation = pytest.mark.parametrize("make", [delta, kda, scan], ids=["delta", "kda", "scan"])
pytestmark = pytest.mark.filterwarnings("error:Fused modules")
HALF = torch.float16 if DEVICE == "cpu" else torch.bfloat16  # the interpreter has no bf16


class LoopIndex(int):
    """A compiled kernel's is a tensor, which it may cast. The interpreter's is a plain int."""

    def to(self, dtype):
        return tl.full((), int(self), dtype)


def splat(builder, block_type, scalar, original=interpreter.InterpreterBuilder.create_splat):
    """The interpreter gives a comparison of scalars the type of its operands, and then refuses it as a mask."""
    if scalar.data.dtype == bool:
        scalar = interpreter.TensorHandle(scalar.data, tl.int1)
    return original(builder, block_type, scalar)


def mend_interpreter(monkeypatch):
    # A kernel sees the interpreter's globals.
    monkeypatch.setattr(interpreter, "range", lambda *bounds: list(map(LoopIndex, range(*bounds))), raising=False)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_splat", splat)
    monkeypatch.setattr(Autotuner, "_bench", lambda *arguments, **keywords: [0.0])  # there is nothing to time


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    forget_kernels()
    backends._why_not_fla.cache_clear()
    if DEVICE == "cpu":
        monkeypatch.setattr(backends, "_is_on_gpu", lambda x: True)
        mend_interpreter(monkeypatch)
    with torch.device(DEVICE), without_tuning():
        yield


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(selfcheck, "find_fault", lambda *arguments: None)


def assert_close(ours, truth, tolerance):
    for number, (result, expected) in enumerate(zip(ours, truth, strict=True)):
        assert (result - expected).abs().max() <= tolerance * expected.abs().max(), f"result {number}"


@pytest.mark.parametrize("operation", ["delta_rule", "kda", "selective_scan", "gated_norm"])
def test_the_self_check_passes(operation):
    assert selfcheck.check_once(operation, torch.empty(0).device, HALF, torch.float32, (9,)) is None


@every_operation
@pytest.mark.parametrize(("length", "is_packed"), [(6, True), (67, False)])
def test_outputs_states_and_gradients(unchecked, make, length, is_packed):
    case = make(length, batch=2 if is_packed else 1)
    starts, inputs = starts_of(length) if is_packed else None, [*case.arguments, case.state]
    ours = results(case.with_state(case.operation, starts=starts), inputs)
    assert_close(ours, results(case.with_state(case.reference, starts=starts), inputs, torch.float64), 1e-5)


@pytest.mark.parametrize(("make", "refused"), [(delta, "chunk_gated_delta_rule"), (scan, "chunk_simple_gla")])
def test_gradients_where_triton_miscompiles_the_usual_kernel(unchecked, monkeypatch, make, refused):
    monkeypatch.setattr(flash_linear, "LACKS_GRADIENT_OF_HEADS_DECAY", True)
    monkeypatch.setattr(flash_linear, refused, None)
    case = make(6, batch=2)
    starts, inputs = starts_of(6), [*case.arguments, case.state]
    ours = results(case.with_state(case.operation, starts=starts), inputs)
    assert_close(ours, results(case.with_state(case.reference, starts=starts), inputs, torch.float64), 1e-5)


def test_fp32_is_not_rounded_to_tf32(monkeypatch):
    monkeypatch.delenv("TRITON_F32_DEFAULT")
    monkeypatch.setattr(flash_linear, "chunk_gated_delta_rule", None)
    case = delta(5)
    with pytest.warns(UserWarning, match="multiplies fp32 in TF32"):
        ours, _ = case.operation(*case.arguments)
    torch.testing.assert_close(ours, case.reference(*case.arguments)[0])


@every_operation
def test_decoding(unchecked, make):
    case = make(1)
    given = case.state.clone()
    with torch.no_grad():
        ours = case.operation(*case.arguments, state=case.state)
    assert_close(ours, case.reference(*case.arguments, state=given), 1e-5)
    assert torch.equal(case.state, given)


def test_one_token_keeps_its_gradient(unchecked):
    case = kda(1, batch=1)
    ours, truth = (results(case.with_state(f), [*case.arguments, case.state]) for f in (case.operation, case.reference))
    assert_close(ours, truth, 1e-5)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_layers_of_a_call_find_its_documents_once(unchecked, mode):
    layers = [delta(3), scan(3), delta(3), scan(3)]
    with (
        mode(),
        mock.patch.object(flash_linear, "FlatDocuments", wraps=flash_linear.FlatDocuments) as ours,
        mock.patch.object(index, "_segmented_arange", wraps=index._segmented_arange) as theirs,
    ):
        starts = torch.tensor([[False, True, False], [False, False, False]])
        for case in layers:
            run = without_state(case.operation, starts=starts)
            results(run, case.arguments) if torch.is_grad_enabled() else run(*case.arguments)
    assert ours.call_count == 1
    assert theirs.call_count == 2  # its table of chunks, which it caches apart for the delta rule and the scan


def test_the_gated_norm_and_the_form_that_the_package_lacks(unchecked):
    inputs = draw(2, 3, 24), cases.projected(2, 3, 24, dtype=torch.float32, seed=1), draw(8, seed=2)
    settings = {"eps": 1e-5, "group_size": 8, "gates_first": True}
    ours, truth = (
        results(partial(f, **settings, activation="silu"), inputs) for f in (gated_norm, gated_norm_reference)
    )
    assert_close(ours, truth, 1e-5)
    with pytest.warns(UserWarning, match="has a sigmoid gate only after"):
        gated_norm(*inputs, **settings, activation="sigmoid")


def off_by_one(q, k, v, g, beta, initial_state, **keywords):
    return v + 1 + 0 * sum(x.sum() for x in (q, k, g, beta)), initial_state


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (off_by_one, "in flash-linear-attention, the delta_rule kernel"),
        (lambda **keywords: {}["no such tile"], "cannot run delta_rule.*no such tile"),
    ],
)
def test_a_faulty_kernel_steps_aside_with_a_warning(monkeypatch, fault, message):
    monkeypatch.setattr(flash_linear, "chunk_gated_delta_rule", fault)
    monkeypatch.setattr(flash_linear, "LACKS_GRADIENT_OF_HEADS_DECAY", False)
    selfcheck.check_once.cache_clear()
    case = delta(5)
    with pytest.warns(UserWarning, match=message):
        ours, _ = case.operation(*case.arguments)
    torch.testing.assert_close(ours, case.reference(*case.arguments)[0])
