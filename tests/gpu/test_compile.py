"""Fused models under torch.compile, on one rank and on tensor ranks. On a GPU, decoding replays CUDA graphs."""

import pytest
import torch
import transformers

from tests.gpu.support import LLAMA, MARKS, TOLERANCE, run
from tests.support import models
from tests.support.compare import assert_same, backward, gradients
from tests.support.kernels import DEVICE
from tests.support.models import Layout

pytestmark = MARKS
layouts = pytest.mark.parametrize("layout", [Layout(1, 1), Layout(2, 1)], ids=str)
BACKEND, MODE = ("inductor", "reduce-overhead") if DEVICE == "cuda" else ("aot_eager", None)


def one_block(layout):
    torch.compiler.reset()
    return models.sharded(LLAMA, layout, layout is not None, num_hidden_layers=1)


def trained(layout):
    model = one_block(layout).train()
    call = model if layout is None else torch.compile(model, backend=BACKEND)
    return backward(call, models.labelled(LLAMA) | {"use_cache": False}), gradients(model)


@layouts
def test_a_compiled_step_gives_the_reference_gradients(ranks, layout):
    assert_same(run(ranks, layout, trained, layout), trained(None), TOLERANCE)


def decoded(layout):
    """Two batches, so that the second runs on the graph of the first."""
    model, options = one_block(layout).eval(), {"max_new_tokens": 8, "eos_token_id": None}
    if layout is not None:
        compiling = transformers.CompileConfig(backend=BACKEND, mode=MODE)
        compiling._compile_all_devices = True
        options |= {"cache_implementation": "static", "compile_config": compiling}
    return [model.generate(**models.tokens(3, 6, seed, side="left"), **options) for seed in (0, 1)]


@layouts
def test_compiled_decoding_gives_the_reference_tokens(ranks, layout):
    assert_same(run(ranks, layout, decoded, layout), decoded(None))
