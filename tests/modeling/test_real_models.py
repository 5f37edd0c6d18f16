"""Published checkpoints, downloaded on first use."""

import textwrap
from pathlib import Path

import pytest
import torch
import transformers

import oslo
from tests.support.compare import assert_same, backward, gradients
from tests.support.kernels import DEVICE
from tests.support.models import Layout

pytestmark = pytest.mark.slow

TEXTS = [
    "The river rose all night, and by morning the lower fields were under water.",
    "Two plus two is four.",
    "She packed a map, a compass and a little bread before leaving.",
]
PROSE = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())


def score(source, texts, layout):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.pad_token = tokenizer.eos_token
    batch = dict(tokenizer(texts, padding=True, padding_side="right", return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    if layout:
        load = oslo.AutoModelForCausalLM.from_pretrained_with_parallel
        model = load(source, dtype=torch.float32, micro_batch_size=len(texts) // 2 + 1, **layout.arguments)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0

    losses = [backward(model, batch), backward(model.fuse() if layout else model, batch)]
    prompt = tokenizer("The capital of France", return_tensors="pt")
    return losses, model.eval().generate(**prompt, max_new_tokens=5, do_sample=False)


CAUSAL_MODELS = {
    "openai-community/gpt2": TEXTS,
    "EleutherAI/gpt-neo-125m": TEXTS,
    "HuggingFaceTB/SmolLM2-135M-Instruct": TEXTS,
    # Its logits are near 1,000, where fp32 values are 1e-4 apart. Over a few dozen tokens the reference's own rounding
    # is as large as the tolerance; over 2,000 it averages out.
    "EleutherAI/pythia-70m": TEXTS + textwrap.wrap(PROSE, 80),
}


@pytest.mark.parametrize("source", CAUSAL_MODELS)
def test_the_loss_unfused_and_fused_and_the_greedy_tokens_match_at_2x2(ranks, source):
    texts = CAUSAL_MODELS[source]
    assert_same(ranks.run(4, score, source, texts, Layout(2, 2)), score(source, texts, None))


@torch.no_grad()
def token_losses(source, dtype, layout):
    rows = torch.tensor(transformers.AutoTokenizer.from_pretrained(source)(PROSE).input_ids[:256]).view(16, 16)

    def losses(model):
        logits = model(input_ids=rows).logits[:, :-1].flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits.double(), rows[:, 1:].flatten(), reduction="none")

    if layout is None:
        return losses(transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype))
    model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(source, dtype=dtype, **layout.arguments)
    return losses(model), losses(model.fuse())


def test_token_by_token_pythia_is_about_as_near_to_fp64_as_in_plain_transformers(ranks):
    """A mean over many tokens would hide small errors of either sign, such as those of an approximate GELU."""
    source = "EleutherAI/pythia-70m"
    exact = token_losses(source, torch.float64, None)
    rounding = torch.dist(token_losses(source, torch.float32, None), exact)
    for unfused, fused in ranks.run(4, token_losses, source, torch.float32, Layout(2, 2)):
        assert torch.dist(unfused, exact) < 2 * rounding
        assert torch.dist(fused, exact) < 2 * rounding


def score_encoder(source, head, layout):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    if layout:
        model = getattr(oslo, head).from_pretrained_with_parallel(source, micro_batch_size=2, **layout.arguments)
    else:
        model = getattr(transformers, head).from_pretrained(source)
    losses = [backward(model, batch | {"labels": labels})]
    # Summed in fp64, as torch's fp32 norm of BERT's embedding is itself off by 2e-4.
    counted = (grad for shard, grad in gradients(model).values.values() if shard is None or shard.is_primary)
    squares = sum(grad.double().square().sum() for grad in counted)
    if layout:
        torch.distributed.all_reduce(squares)
    norm = squares.sqrt()
    losses.append(backward(model.fuse() if layout else model, batch | {"labels": labels}))
    if model.can_generate():
        prompts = tokenizer(
            [f"translate English to German: {text}" for text in TEXTS], padding=True, return_tensors="pt"
        )
        return losses, norm, model.generate(**prompts, max_new_tokens=8)
    with torch.no_grad():
        return losses, norm, model(**tokenizer("Paris is the [MASK] of France.", return_tensors="pt")).logits.argmax(-1)


@pytest.mark.parametrize(
    ("source", "head", "layout"),
    [
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM", Layout(2, 2)),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", Layout(2, 1)),
    ],
    ids=str,
)
def test_an_encoders_loss_gradient_norm_and_tokens_match(ranks, source, head, layout):
    assert_same(ranks.run(layout.size, score_encoder, source, head, layout), score_encoder(source, head, None))


def loss_curve(library, steps=50):
    source, no_dropout = "openai-community/gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = library.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **no_dropout).to(DEVICE).train()
    if library is oslo:
        model.fuse()
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(source)(PROSE).input_ids)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True), []
    for batch in tokens[: steps * 32].view(steps, 1, 32).to(DEVICE):
        losses.append(backward(model, {"input_ids": batch, "labels": batch}))
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses)


def test_fifty_steps_of_gpt2_give_the_same_losses_fused_and_not(launches):
    torch.testing.assert_close(loss_curve(oslo), loss_curve(transformers), rtol=0, atol=1e-3)
    assert launches["cross_entropy_gradient"] == 50
