import pytest
import torch
from transformers.models.gptj import modeling_gptj
from transformers.models.llama import modeling_llama

from oslo.kernels.rotary import apply_rope, apply_rope_reference
from tests.kernels.harness import assert_matches, draw, strided

styles = pytest.mark.parametrize("is_interleaved", [False, True], ids=["half", "interleaved"])


@styles
@pytest.mark.parametrize(("width", "pairs"), [(2, 1), (64, 32), (80, 16), (67, 27), (256, 128)])
@pytest.mark.parametrize(("rows", "tables"), [(3, 1), (3, 3), (0, 1)])
def test_rotary_matches_its_reference(launches, rows, tables, width, pairs, is_interleaved, dtype):
    cos, sin = draw(2, tables, 11, 2 * pairs, dtype=dtype, seed=1)[..., :pairs]

    def bound(function):
        return lambda x: function(x, cos.to(x.dtype), sin.to(x.dtype), 3, is_interleaved)

    assert_matches(
        bound(apply_rope), bound(apply_rope_reference), draw(rows, 5, 11, width, dtype=dtype).transpose(1, 2)
    )
    assert launches == {"rotary": 2}


def test_the_two_styles_are_those_of_llama_and_gptj(launches):
    x, (cos, sin) = strided(draw(2, 5, 3, 8)), draw(2, 2, 5, 4, seed=1)
    llama, _ = modeling_llama.apply_rotary_pos_emb(x, x, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2), unsqueeze_dim=2)
    torch.testing.assert_close(apply_rope(x, cos, sin, 3, False), llama)
    torch.testing.assert_close(apply_rope(x, cos, sin, 3, True), modeling_gptj.apply_rotary_pos_emb(x, sin, cos))
    assert launches == {"rotary": 2}


@styles
def test_fp32_angles_turn_16_bit_heads(launches, is_interleaved):
    arguments = draw(2, 5, 3, 40, dtype=torch.bfloat16), *draw(2, 1, 5, 20, seed=1), 2, is_interleaved
    torch.testing.assert_close(apply_rope(*arguments), apply_rope_reference(*arguments))
    assert launches


@pytest.mark.parametrize("shape", [(1, 5, 5), (1, 4, 4), (3, 5, 4), (5, 4)])
def test_angles_that_do_not_fit_never_reach_the_kernel(launches, shape):
    with pytest.raises(ValueError, match="cannot turn"):
        apply_rope(draw(2, 5, 3, 8), draw(*shape), draw(*shape), 3, False)
    assert not launches
