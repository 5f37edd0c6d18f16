"""The step takes every kind of body: recurrences, latents, shared keys, and each form of router and gate."""

import functools
import warnings
from unittest import mock

import peft
import pytest
import torch

import oslo
from oslo.decoding import flat
from oslo.decoding.int8_only import keep_only_int8
from oslo.inference.engine import InferenceEngine
from oslo.inference.lora import Adapters
from tests.decoding.support import logits, native_calls, relative_error
from tests.inference.test_batching import serve, tokens_of
from tests.inference.test_states import DEEPSEEK, GEMMA, GPT_OSS, load_and_answers, plain
from tests.mixers import hybrids
from tests.support import models
from tests.support.compare import assert_same
from tests.support.kernels import CPU_BUILDS, Recorder, forget_kernels, library_of
from tests.support.models import Layout
from tests.support.training import slow

QWEN = "Qwen/Qwen3.5-27B"
GEMMA_EXPERTS = "google/gemma-4-26B-A4B"
NEMOTRON_SUPER = "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16"
MAIN = [QWEN, "nemotron_h", "lfm2_moe", "kimi_linear", GEMMA, GEMMA_EXPERTS, GPT_OSS, DEEPSEEK]
OTHERS = [
    *(
        "qwen3_5_moe_text",
        "qwen3_next",
        "olmo_hybrid",
        "granitemoehybrid",
    ),
    *(NEMOTRON_SUPER, "google/gemma-4-31B-it", "moonshotai/Kimi-K2.5", "Qwen/Qwen3-VL-8B-Instruct"),
]
NEW_TOKENS = 22  # which pass the windows


def fused(name, layout=None, **options):
    with mock.patch("oslo.families.verified.should_check", return_value=False):
        return oslo.parallelize(plain(name), **(layout or Layout(1, 1)).arguments).fuse(**options).eval()


def generated(model, rows=3):
    """The tokens, and the states and last keys that the cache shows afterwards."""
    options = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "do_sample": False, "return_dict_in_generate": True}
    output = model.generate(**models.tokens(rows, 5, side="left"), **options)
    kept = []
    for layer in output.cache.layers:
        if getattr(layer, "keys", None) is not None:
            kept += [layer.keys[:, :, -1], layer.values[:, :, -1], torch.tensor(layer.get_seq_length())]
        elif hasattr(layer, "conv_states"):
            kept += [one for one in (layer.conv_states[0], layer.recurrent_states[0]) if one is not None]
            kept.append(layer.get_seq_length())
    return output.sequences, kept


@functools.cache
def expected(name):
    model = plain(name)
    return logits(model, steps=3), *generated(model)


@pytest.mark.parametrize("name", [*MAIN, *map(slow, OTHERS)])
def test_a_token_is_one_native_call_and_leaves_the_cache_of_transformers(ranks, name):
    by_logits, tokens, kept = ranks.run(1, decoded, name, Layout(1, 1))[0]
    assert_same([by_logits], expected(name)[0], 1e-4)
    assert torch.equal(tokens, expected(name)[1])
    assert_same([kept], expected(name)[2], 1e-4)


def decoded(name, layout):
    model = fused(name, layout)
    with native_calls() as calls:
        found = logits(model, steps=3)
        tokens, kept = generated(model)
    if layout == Layout(1, 1):
        assert calls == ["logits"] * 3 + ["tokens"] * (NEW_TOKENS - 1)
    elif layout.pipeline == 1:
        assert calls[1 - NEW_TOKENS :] == ["tokens"] * (NEW_TOKENS - 1)
    else:
        assert len(calls) >= NEW_TOKENS - 1
    return found, tokens, kept


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("granitemoehybrid", Layout(2, 1)),  # whose ranks share a group, and the norm
        *(slow(name, Layout(2, 1)) for name in (*MAIN, "qwen3_next", NEMOTRON_SUPER)),
        *(slow(name, Layout(1, 2)) for name in (QWEN, "nemotron_h", DEEPSEEK)),
    ],
    ids=str,
)
def test_ranks(ranks, name, layout):
    for by_logits, tokens, _ in ranks.run(layout.size, decoded, name, layout):
        assert_same([by_logits], expected(name)[0], 1e-4)
        assert torch.equal(tokens, expected(name)[1])


def by_block(name):
    model = fused(name)
    with native_calls() as calls:
        found = logits(model, steps=3, output_hidden_states=True)
    assert calls == ["hidden"] * 3 * model.config.get_text_config().num_hidden_layers
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MAIN if name not in (GEMMA, GEMMA_EXPERTS)])
def test_a_call_for_each_block(ranks, name):
    assert_same(ranks.run(1, by_block, name), expected(name)[0], 1e-4)


def with_bounded_decay():
    """Its block with attention is not fused whole."""
    with native_calls() as calls:
        found = logits(fused("bailing_hybrid"), steps=3)
    assert calls == ["hidden"] * 3 * 3
    return found


@pytest.mark.slow
def test_a_decay_with_a_lower_bound(ranks):
    assert plain("bailing_hybrid").config.kda_safe_gate
    assert_same(ranks.run(1, with_bounded_decay), expected("bailing_hybrid")[0], 1e-4)


def shared_keys_by_block():
    model = fused(GEMMA)
    forget_kernels()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*decoding runs layer by layer")
        model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2)
    with pytest.warns(UserWarning, match="since blocks share their keys"):
        return logits(model, steps=3, output_hidden_states=True)


@pytest.mark.slow
def test_blocks_that_share_keys_say_so_when_they_are_called_one_by_one(ranks):
    assert_same(ranks.run(1, shared_keys_by_block), expected(GEMMA)[0], 1e-4)


def with_threads_and_in_16_bits(name, build):
    ours, theirs = fused(name), plain(name)
    if name in hybrids.EVERY:
        theirs.set_experts_implementation("eager")  # its grouped product refuses their sizes in 16 bits
    threads = torch.get_num_threads()
    with Recorder(library_of(build)), native_calls() as calls:
        try:
            torch.set_num_threads(3)
            truth = logits(theirs, 64, steps=2)  # enough work for threads, which then divide the rows
            assert relative_error(logits(ours, 64, steps=2), truth) < 1e-4
            with torch.autocast("cpu"):
                mixed = [relative_error(logits(model, 64, steps=2), truth) for model in (ours, theirs)]
            halved = [relative_error(logits(model.bfloat16(), 64, steps=2), truth) for model in (ours, theirs)]
        finally:
            torch.set_num_threads(threads)
    assert mixed[0] < 1.5 * mixed[1] and halved[0] < 1.5 * halved[1] and calls == ["logits"] * 6


@pytest.mark.slow
@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("build", CPU_BUILDS)
def test_each_build_with_many_rows_under_autocast_and_in_16_bits(ranks, build, name):
    ranks.run(1, with_threads_and_in_16_bits, name, build)


def in_int8(name):
    model = fused(name, weights="int8")
    with native_calls() as calls:
        beside_parameters = logits(model, steps=3)
        keep_only_int8(model)
        alone = logits(model, steps=3)
    assert calls == ["logits"] * 6
    return beside_parameters, alone


@pytest.mark.slow
@pytest.mark.parametrize("name", [QWEN, GEMMA, GPT_OSS, DEEPSEEK])
def test_int8_weights(ranks, name):
    for found in ranks.run(1, in_int8, name)[0]:
        assert 1e-4 < relative_error(found, expected(name)[0]) < 0.1


def with_lora(name, size, folder):
    model = oslo.load_peft_model(fused(name, Layout(size, 1)), folder).eval()
    forget_kernels()
    with native_calls() as calls, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*decoding runs layer by layer")
        found = logits(model, steps=3)
    assert calls == (["logits"] if size == 1 else ["hidden"] * model.config.num_hidden_layers) * 3  # padded rows
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("qwen3_5_moe_text", 1), ("kimi_linear", 1), (DEEPSEEK, 1), (DEEPSEEK, 2)])
def test_lora(ranks, tmp_path, name, size):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules=r".*\.(self_attn|linear_attn)\..*proj.*", init_lora_weights=False)
    theirs = peft.get_peft_model(plain(name), config).eval()
    theirs.save_pretrained(tmp_path)
    assert_same(ranks.run(size, with_lora, name, size, str(tmp_path)), logits(theirs, steps=3), 1e-4)


def served(name, arrivals, most_prompt_tokens, is_by_block):
    """The answers' tokens, and how many steps were native."""
    model = fused(name)
    engine = InferenceEngine(model, Adapters(model, {}))
    if is_by_block:
        model.get_input_embeddings().register_forward_hook(lambda *_: None)
    with (
        mock.patch.object(flat, "MOST_PROMPT_TOKENS", most_prompt_tokens),
        mock.patch.object(engine.runner, "run", wraps=engine.runner.run) as run,
        native_calls() as calls,
    ):
        outputs, _ = serve(engine, arrivals, 8, slots=5)
    assert set(calls) == {"hidden" if is_by_block else "logits"}
    blocks = model.config.get_text_config().num_hidden_layers if is_by_block else 1
    return tokens_of(outputs), len(calls) / blocks / run.call_count


@pytest.mark.parametrize(
    ("name", "most_prompt_tokens", "is_by_block"),
    [
        ("nemotron_h", 100, False),
        ("kimi_linear", 0, False),
        *(slow(name, most, False) for name in (QWEN, "lfm2_moe", GEMMA, GEMMA_EXPERTS, GPT_OSS) for most in (0, 100)),
        *(slow(name, 100, True) for name in (QWEN, GPT_OSS, DEEPSEEK)),
    ],
)
def test_flat_batches_may_alternate_with_the_fused_modules(ranks, name, most_prompt_tokens, is_by_block):
    arrivals, answers = load_and_answers(name)
    tokens, native_share = ranks.run(1, served, name, arrivals, most_prompt_tokens, is_by_block)[0]
    assert tokens == {key: answer for key, (answer, _) in enumerate(answers)}
    assert native_share == 1 if most_prompt_tokens else 0.3 < native_share < 1


def around_images():
    ours, theirs = fused(GEMMA), plain(GEMMA)
    prompt, token = torch.tensor([[5, 6, 7]]), torch.tensor([[theirs.config.image_token_id]])
    with torch.no_grad(), native_calls() as calls:
        found, truth = (model(token, cache=model(prompt).cache).logits for model in (ours, theirs))
    assert calls == ["logits"]
    assert_same([found], truth, 1e-4)

    ours, theirs = fused(QWEN), plain(QWEN)
    positions = torch.tensor([3, 9, 2, 14]).view(4, 1, 1)  # as after an image
    with torch.no_grad(), native_calls() as calls:
        found, truth = (one(prompt[:, :1], position_ids=positions, cache=one(prompt).cache) for one in (ours, theirs))
    assert calls == ["logits"]
    assert_same([found.logits], truth.logits, 1e-4)


@pytest.mark.slow
def test_an_images_token_and_positions_after_one(ranks):
    ranks.run(1, around_images)
