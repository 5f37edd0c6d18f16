"""`model.token_log_probs` against the log-softmax of plain transformers' logits."""

import warnings

import peft
import pytest
import torch
import transformers

import oslo
from tests.support import compare, models
from tests.support.kernels import Recorder, forget_kernels
from tests.support.models import Layout

LLAMA = "LlamaForCausalLM"


def from_logits(model, labels, temperature=1.0, **inputs):
    log_p = (model(**inputs).logits[:, :-1] / temperature).log_softmax(-1)
    targets = labels[:, 1:]
    return log_p.gather(-1, targets.clamp(min=0)[..., None])[..., 0] * (targets != -100)


def scored(model, is_plain, has_graph=True):
    batch = {**models.labelled(LLAMA), "temperature": 0.7}
    log_probs = from_logits(model, **batch) if is_plain else model.token_log_probs(**batch)
    if not has_graph:
        assert is_plain or not log_probs.requires_grad
        return [log_probs.detach()]
    (log_probs * torch.linspace(-1, 2, log_probs.numel()).view_as(log_probs)).mean().backward()
    return [log_probs.detach(), compare.gradients(model)]


def at_layout(name, layout, has_graph, fused=False):
    with Recorder() as kernels:
        result = scored(models.sharded(name, layout, fused), layout is None, has_graph)
    if layout is not None and layout.pipeline == 1:
        assert bool(kernels.counts["cross_entropy_gradient"]) == fused
    return result


@pytest.mark.parametrize("layout", [*models.LAYOUTS, Layout(2, 1, sequence=True)], ids=str)
@pytest.mark.parametrize(("name", "fused"), [(LLAMA, True), ("GPTJForCausalLM", False)])
def test_a_sharded_model_gives_the_same(ranks, layout, name, fused):
    compare.check(ranks, layout, at_layout, name, layout.pipeline == 1, fused=fused)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Gemma2ForCausalLM", {"final_logit_softcapping": 1.5, "head_dim": 6, "attn_logit_softcapping": None}),
        ("GraniteForCausalLM", {"logits_scaling": 3.0}),
        ("PhiForCausalLM", {"partial_rotary_factor": 1.0}),
    ],
    ids=["cap", "scale", "bias"],
)
def test_what_a_model_does_to_its_logits_comes_before_the_temperature(launches, name, settings, fused):
    cls = getattr(transformers, name)
    config = cls.config_class(vocab_size=models.VOCABULARY, pad_token_id=0, **models.CONFIGS["llama"], **settings)
    model = models.randomized(getattr(oslo, name)(config))
    found = scored(model.fuse() if fused else model, is_plain=False)
    compare.assert_same([found], scored(models.randomized(cls(config)), is_plain=True))
    assert bool(launches["cross_entropy_stats"]) == fused


def with_adapter(folder, layout):
    """The scores and gradients, and whether oslo warned that it built the logits."""
    model = oslo.load_peft_model(models.sharded(LLAMA, layout, fused=True), folder, is_trainable=True)
    forget_kernels()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = scored(model, is_plain=False)
    return result, any("builds all the logits" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("target", ["v_proj", "lm_head"])
def test_an_adapter_counts_and_one_on_the_head_is_a_warned_fallback(ranks, tmp_path, target):
    plain = peft.get_peft_model(models.plain(LLAMA), peft.LoraConfig(target_modules=[target], init_lora_weights=False))
    plain.save_pretrained(tmp_path, save_embedding_layers=False)
    results, has_warned = zip(*ranks.run(2, with_adapter, tmp_path, Layout(2, 1)), strict=True)
    compare.assert_same(results, scored(plain, is_plain=True))
    assert has_warned == (target == "lm_head",) * 2


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (LLAMA, {"temperature": 0}, "temperature must be a positive number"),
        (LLAMA, {"labels": None}, "labels must be a tensor of token ids"),
        (LLAMA, {"labels": torch.zeros(7, 8, dtype=torch.long)}, r"labels has the shape \(7, 8\)"),
        (LLAMA, {"labels": torch.full((7, 9), 101)}, "from 0 to 100"),
        (LLAMA, {"logits_to_keep": 1}, "Leave logits_to_keep out"),
        ("LlamaModel", {}, "not a causal language model"),
    ],
    ids=["temperature", "no labels", "shape", "range", "logits_to_keep", "no head"],
)
def test_bad_input_is_refused(name, changes, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        models.drop_in(name).token_log_probs(**models.labelled(LLAMA) | changes)
