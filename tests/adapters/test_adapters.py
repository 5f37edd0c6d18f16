"""Adapters on a sharded model against stock peft on plain transformers."""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import oslo
from oslo.planning.ledger import Ledger
from tests.support import models
from tests.support.compare import assert_same, error_from
from tests.support.kernels import ARE_BUILT, Recorder
from tests.support.models import Layout

GPT2, LLAMA = "GPT2LMHeadModel", "LlamaForCausalLM"


def lora(**options):
    """`B` does not start at zero, so that `A` has a gradient from the first step."""
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", **defaults, **options})


P_TUNING = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=7)
PROMPT = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, prompt_tuning_init="SAMPLE_VOCAB")


def build(source, layout):
    """`source` is a class's name with overrides, or a config."""
    if isinstance(source, tuple):
        model = models.plain(source[0], **source[1])
    else:
        model = models.randomized(transformers.AutoModelForCausalLM.from_config(copy.deepcopy(source)))
    return model if layout is None else oslo.parallelize(model, micro_batch_size=3, seed=1, **layout.arguments)


def train(model, name, is_oslo):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, figures = torch.optim.SGD(trained, lr=0.3), []
    for step in range(2):
        batch = models.labelled(name, seed=step, side="right")
        if is_oslo:
            figures += [oslo.forward_backward(model.train(), **batch), model.clip_grad_norm_(0.2)]
        else:
            (loss := model.train()(**batch).loss).backward()
            figures += [loss.detach(), torch.nn.utils.clip_grad_norm_(trained, 0.2)]
        optimizer.step()
        optimizer.zero_grad()
    return figures


@torch.no_grad()
def answers(model):
    batch = models.tokens(3, 6, side="left")
    logits = model.eval()(**models.tokens(3, 6, side="right")).logits
    return [logits, model.generate(**batch, max_new_tokens=4) if model.can_generate() else None]


def on_ranks(source, config, layout, fused, folder):
    model = build(source, layout)
    model = oslo.get_peft_model(model.fuse() if fused else model, config)
    start = model.gather_adapter()
    with Recorder() as recorder:
        figures = train(model, source[0] if isinstance(source, tuple) else LLAMA, True)
    assert bool(recorder.counts) == (fused and ARE_BUILT)
    model.save_pretrained(folder)
    return start, [figures, answers(model)]


def check(ranks, folder, source, config, layout, fused=False):
    starts, results = zip(*ranks.run(layout.size, on_ranks, source, config, layout, fused, folder), strict=True)
    reference = peft.get_peft_model(build(source, None), copy.deepcopy(config))
    assert starts[0].keys() == {name for name, value in reference.named_parameters() if value.requires_grad}
    reference.load_state_dict(starts[0], strict=False)
    expected = [train(reference, source[0] if isinstance(source, tuple) else LLAMA, False), answers(reference)]
    assert_same(results, expected)
    assert_same([answers(peft.PeftModel.from_pretrained(build(source, None), folder))], expected[1])


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("name", "layout", "fused"),
    [
        (GPT2, Layout(1, 1), True),
        (GPT2, Layout(2, 1), False),
        (GPT2, Layout(1, 2), False),
        pytest.param(GPT2, Layout(2, 2), True, marks=pytest.mark.slow),
        (LLAMA, Layout(2, 2, schedule="zero_bubble", sequence=True), True),
        (LLAMA, Layout(4, 1), False),  # ranks share a KV head
        ("GPTJForCausalLM", Layout(2, 1, sequence=True), False),
    ],
    ids=str,
)
def test_lora_trains_as_in_stock_peft_which_then_loads_every_layer(ranks, tmp_path, name, layout, fused):
    check(ranks, tmp_path, (name, {}), lora(), layout, fused)


_SMALL = {"vocab_size": 101, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
_DERIVED = {
    "packed keys that ranks share": transformers.FalconConfig(**_SMALL, multi_query=True),
    "an MLP among the block's layers": transformers.OPTConfig(
        **_SMALL, ffn_dim=37, word_embed_proj_dim=32, dropout=0.0
    ),
    "packed gate and up": transformers.Phi3Config(**_SMALL, intermediate_size=37, eos_token_id=2),
    "layers that are split one by one": transformers.DeepseekV3Config(
        **_SMALL,
        num_key_value_heads=4,
        intermediate_size=37,
        kv_lora_rank=8,
        q_lora_rank=12,
        qk_rope_head_dim=4,
        qk_nope_head_dim=4,
        v_head_dim=8,
    ),
}


@pytest.mark.parametrize("kind", _DERIVED)
def test_lora_follows_every_way_of_splitting_a_layer(ranks, tmp_path, kind):
    targets = ["q_a_proj", "kv_b_proj", "o_proj"] if "one by one" in kind else "all-linear"
    check(ranks, tmp_path, _DERIVED[kind], lora(target_modules=targets), Layout(2, 1), fused=True)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        (LLAMA, lora(target_modules=["q_proj", "lm_head"], rank_pattern={"lm_head": 2}, use_rslora=True)),
        (GPT2, lora(target_modules=["c_attn"], layers_to_transform=[0], bias="lora_only")),  # nothing on stage 1
        (GPT2, lora(target_modules=["c_fc"], modules_to_save=["wte", "lm_head"])),
        ("LlamaForSequenceClassification", lora(task_type="SEQ_CLS", target_modules=["v_proj"])),
    ],
    ids=["head", "one block", "copies of tied ends", "classifier"],
)
def test_lora_options_hold_at_two_by_two(ranks, tmp_path, name, config):
    check(ranks, tmp_path, (name, {}), config, Layout(2, 2), fused=True)


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        (P_TUNING, Layout(2, 1)),
        pytest.param(P_TUNING, Layout(2, 2), marks=pytest.mark.slow),
        (P_TUNING, Layout(1, 2, schedule="interleaved")),
        (PROMPT, Layout(1, 1)),
        (PROMPT, Layout(2, 2)),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else value.peft_type.value,
)
def test_virtual_tokens_train_as_in_stock_peft(ranks, tmp_path, config, layout):
    check(ranks, tmp_path, (GPT2, {}), config, layout, fused=True)


def start_of(config, layout):
    return oslo.get_peft_model(build((LLAMA, {}), layout), config).gather_adapter()


@pytest.mark.parametrize("config", [lora(init_lora_weights=True), P_TUNING, PROMPT], ids=["LoRA", "P", "prompt"])
def test_one_seed_gives_one_adapter_at_every_layout(ranks, config):
    assert_same(ranks.run(4, start_of, config, Layout(2, 2))[:1], ranks.run(1, start_of, config, Layout(1, 1))[0], 0)


def load_and_merge(name, layout, folder):
    model = oslo.load_peft_model(build((name, {}), layout), folder).fuse()
    adapted = answers(model)
    if not model.peft_config["default"].is_prompt_learning:
        with model.disable_adapter():
            assert_same([answers(model)], answers(models.plain(name)))
        model.merge_and_unload().save_pretrained(folder / "merged")
    return adapted


@pytest.mark.parametrize(
    ("name", "config"),
    [(GPT2, lora()), (LLAMA, lora(target_modules=["o_proj", "lm_head"], modules_to_save=["norm"])), (GPT2, P_TUNING)],
    ids=["LoRA", "with the head and a norm", "P-tuning"],
)
def test_a_stock_adapter_loads_and_merges(ranks, tmp_path, name, config):
    stock = peft.get_peft_model(models.plain(name), copy.deepcopy(config))
    train(stock, name, False)
    stock.save_pretrained(tmp_path)
    assert_same(ranks.run(4, load_and_merge, name, Layout(2, 2), tmp_path), answers(stock))
    if not config.is_prompt_learning:
        merged, report = getattr(transformers, name).from_pretrained(tmp_path / "merged", output_loading_info=True)
        assert not any(report.values())
        assert_same([answers(merged)], answers(stock))


def copies_after_dropout():
    model = oslo.get_peft_model(build((GPT2, {"resid_pdrop": 0.2}), Layout(2, 1)), lora(lora_dropout=0.3))
    model.activation_checkpointing_enable()
    train(model, GPT2, True)
    return [value.detach() for value, shard in model.by_whole_name().values() if shard.tensor.ranges is None]


def test_with_dropout_the_whole_halves_stay_equal_on_all_ranks(ranks):
    first, second = ranks.run(2, copies_after_dropout)
    assert_same([second], first, 0)


def kept_after_backward():
    model, batch = oslo.get_peft_model(build((LLAMA, {}), Layout(2, 1)).fuse(), lora()), models.labelled(LLAMA)
    model.activation_checkpointing_enable({"use_reentrant": False})
    with Ledger() as ledger:
        oslo.forward_backward(model.train(), **batch)
        model.zero_grad()
    return ledger.level, ledger.peak


def test_with_checkpointing_no_activation_outlives_the_backward_pass(ranks):
    assert all(kept < peak / 10 for kept, peak in ranks.run(2, kept_after_backward))


def refusal(config, attach=None):
    return error_from(attach or oslo.get_peft_model, build((GPT2, {}), Layout(2, 1)), config)


@pytest.mark.parametrize(
    ("config", "attach", "words"),
    [
        (lora(), peft.get_peft_model, "Use oslo.get_peft_model"),
        (P_TUNING, peft.get_peft_model, "Use oslo.get_peft_model"),
        (lora(use_dora=True), None, "cannot take DoRA"),
        (lora(init_lora_weights="pissa"), None, "init_lora_weights='pissa'"),
        (lora(target_modules=["wte"]), None, "not a linear layer"),
        (lora(target_modules=["nothing"]), None, "not found in the base model"),
        (peft.IA3Config(), None, "cannot take IA3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_differ_is_refused_on_every_rank(ranks, config, attach, words):
    assert all(words in error for error in ranks.run(2, refusal, config, attach))


def test_an_adapter_that_lacks_a_layer_is_refused(ranks, tmp_path):
    peft.get_peft_model(models.plain(GPT2), lora()).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "adapter_model.safetensors")
    save_file(dict(list(weights.items())[1:]), tmp_path / "adapter_model.safetensors")
    assert all("has no value" in error for error in ranks.run(2, refusal, tmp_path, oslo.load_peft_model))


@pytest.mark.parametrize("config", [lora(use_dora=True), peft.IA3Config(task_type="CAUSAL_LM")], ids=["DoRA", "IA3"])
def test_replicas_alone_take_other_adapters_too(ranks, tmp_path, config):
    check(ranks, tmp_path, (LLAMA, {}), config, Layout(1, 1), fused=True)
