"""A fused Llama whose heads are wide enough for flash attention, on each kind of batch that starts on the host."""

import pytest
import torch

from tests.gpu.support import LLAMA, MARKS, TOLERANCE, run
from tests.support import models
from tests.support.compare import assert_same
from tests.support.kernels import DEVICE
from tests.support.models import Layout

pytestmark = MARKS
ALONE = Layout(1, 1)
LENGTH = 40
SIZES = {
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
}


def wide_llama(layout):
    """With matrices scaled for its width. Otherwise it magnifies fp32's rounding to 1e-5, in plain transformers too."""
    model = models.sharded(LLAMA, layout, layout is not None, **SIZES)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 2:
                parameter.mul_((models.CONFIGS["llama"]["hidden_size"] / SIZES["hidden_size"]) ** 0.5)
    return model


def batch_of(kind):
    if kind in ("left", "right"):
        return models.labelled(LLAMA, 5, LENGTH, side=kind)
    ids = torch.randint(3, models.VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    if kind == "full":
        return {"input_ids": ids, "labels": ids}
    documents = [(17, 1, 22), (31, 9)]
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in documents])
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def gradient(layout, kind, precision):
    """Of all the parameters, as one vector. Without a layout it is plain transformers', on the same device."""
    model = wide_llama(layout).to(DEVICE).train()
    batch = batch_of(kind)
    if layout is None:
        batch = {name: value.to(DEVICE) for name, value in batch.items()}
    if precision == "bf16":
        for parameter in model.parameters():  # the rotary frequencies stay in fp32, as in a loaded model
            parameter.data = parameter.data.bfloat16()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "autocast"):
        loss = model(**batch, use_cache=False).loss
    loss.backward()
    return torch.cat([parameter.grad.flatten().double().cpu() for parameter in model.parameters()])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "autocast"])
@pytest.mark.parametrize("kind", ["full", "right", "left", "packed"])
def test_gradients_are_those_of_plain_transformers(ranks, kind, precision):
    truth = gradient(None, kind, "fp32")
    (ours,) = run(ranks, ALONE, gradient, ALONE, kind, precision)
    if precision == "fp32":
        assert (ours - truth).norm() < TOLERANCE * truth.norm()
    else:
        assert (ours - truth).norm() < 2 * (gradient(None, kind, precision) - truth).norm()


def decoded_logits(layout, dtype, answer=None):
    """The tokens and each step's logits, for prompts padded on the left. Given an answer, it is made to repeat it."""
    model = wide_llama(layout).to(DEVICE, dtype).eval()
    prompts = {name: value.to(DEVICE) for name, value in models.tokens(3, 9, side="left").items()}
    options = {"max_new_tokens": 8, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    if answer is not None:
        options["prefix_allowed_tokens_fn"] = lambda row, ids: [int(answer[row, len(ids)])]
    output = model.generate(**prompts, **options)
    return output.sequences.cpu(), torch.stack(output.logits).cpu()


def test_decoding_gives_the_logits_of_plain_transformers(ranks):
    answer, truth = decoded_logits(None, torch.float32)
    ((tokens, logits),) = run(ranks, ALONE, decoded_logits, ALONE, torch.float32)
    assert_same([tokens], answer)
    assert (logits - truth).norm() < TOLERANCE * truth.norm()
    ((_, ours),) = run(ranks, ALONE, decoded_logits, ALONE, torch.bfloat16, answer)
    assert (ours - truth).norm() < 2 * (decoded_logits(None, torch.bfloat16, answer)[1] - truth).norm()
