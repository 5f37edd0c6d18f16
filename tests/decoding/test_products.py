"""The step's products, for any number of rows."""

import copy

import pytest
import torch

from tests.decoding.support import fused, native_calls, plain, relative_error
from tests.support import models
from tests.support.kernels import CPU_BUILDS, Recorder, library_of

pytestmark = pytest.mark.filterwarnings("ignore:Fused modules are using PyTorch")

# Long lines, outputs that do not divide, and as many threads for one row as for several.
WIDE = {"hidden_size": 204, "intermediate_size": 300, "n_inner": 300, "num_hidden_layers": 1}
ROWS = (1, 2, 4, 5, 6, 7, 13, 16, 64, 65, 131)


@torch.no_grad()
def logits_by_rows(model):
    """Of one token, for the first so many rows of one batch, whose prompts are read once."""
    ids = models.tokens(max(ROWS), 3)["input_ids"]
    whole = model(ids[:, :-1]).cache
    found = {}
    for rows in ROWS:
        cache = copy.deepcopy(whole)
        cache.reorder_cache(torch.arange(rows))
        found[rows] = model(ids[:rows, -1:], cache=cache).logits
    return found


@pytest.mark.parametrize("form", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("build", CPU_BUILDS)
def test_a_row_is_right_and_has_the_same_bits_beside_any_others(build, model_type, form):
    dtype = torch.bfloat16 if form == "bf16" else torch.float32
    with Recorder(library_of(build)), native_calls() as calls:
        found = logits_by_rows(fused(model_type, weights="int8" if form == "int8" else None, **WIDE).to(dtype))
    assert calls == ["logits"] * len(ROWS)

    with torch.no_grad():
        truth = plain(model_type, **WIDE).to(dtype).float()(models.tokens(max(ROWS), 3)["input_ids"]).logits[:, -1:]
    is_by_columns = model_type == "gpt2" and form != "int8"  # such weights are transposed for more than 64 rows
    for rows, logits in found.items():
        assert relative_error(logits.float(), truth[:rows]) < (1e-5 if form == "fp32" else 3e-2)
        assert torch.equal(logits, found[64 if is_by_columns and rows <= 64 else max(ROWS)][:rows])
