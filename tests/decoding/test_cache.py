"""A cache that the native step has written to takes the memory of its tokens, and works wherever transformers' does."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch

from tests.decoding.support import fused, native_calls, plain, prompts
from tests.support.compare import assert_same


def by_generate(model, new_tokens=4, **options):
    return model.generate(**prompts() | options, max_new_tokens=new_tokens, return_dict_in_generate=True).cache


@torch.no_grad()
def by_own_loop(model, new_tokens=4):
    ids = prompts(1)["input_ids"].repeat(3, 1)
    cache = model(ids).cache
    for _ in range(new_tokens - 1):
        model(ids[:, :1], cache=cache)
    return cache


WAYS = {
    "generate": by_generate,
    "transformers' loop": lambda model: by_generate(model, output_scores=True),
    "block by block": lambda model: by_generate(model, output_hidden_states=True),
    "own loop": by_own_loop,
}


def tensors_of(cache):
    layers = enumerate(cache.layers)
    return {f"{index}.{name}": getattr(layer, name) for index, layer in layers for name in ("keys", "values")}


def saved(cache):
    file = io.BytesIO()
    torch.save(cache, file)
    return file.getvalue()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_a_returned_cache_is_saved_with_safetensors(model_type, way):
    with native_calls() as calls:
        found = safetensors.torch.load(safetensors.torch.save(tensors_of(WAYS[way](fused(model_type)))))
    assert_same([found], tensors_of(WAYS[way](plain(model_type))))
    assert calls


@pytest.mark.parametrize("way", WAYS)
def test_a_saved_cache_is_transformers_own_and_no_larger(way):
    ours, theirs = (saved(WAYS[way](make("llama"))) for make in (fused, plain))
    assert b"oslo" not in ours and len(ours) <= 1.01 * len(theirs)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_of_a_layer_has_all_that_transformers_layer_has(duplicate):
    ours, theirs = (list(map(duplicate, by_own_loop(make("gemma3_text")).layers)) for make in (fused, plain))
    assert list(map(type, ours)) == list(map(type, theirs))
    assert_same([list(map(vars, ours))], list(map(vars, theirs)))


def test_the_cache_takes_memory_for_the_tokens_that_it_holds():
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128, "num_hidden_layers": 8}
    ids = torch.arange(3, 11).repeat(32, 1)
    options = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    with native_calls() as calls:
        cache = by_generate(fused("qwen3", **sizes), **options)
    held = sum(tensor.untyped_storage().nbytes() for tensor in tensors_of(cache).values())
    assert held == 2 * 8 * (32 * 8 * 11 * 128) * 4 and calls == ["tokens"] * 3


@pytest.mark.parametrize("output_hidden_states", [False, True])
@torch.no_grad()
def test_room_grows_with_the_tokens_and_is_seldom_made(output_hidden_states):
    model, ids = fused("llama", num_hidden_layers=1), prompts(1)["input_ids"]
    cache, capacities = model(ids).cache, set()
    for _ in range(100):
        model(ids[:, :1], cache=cache, output_hidden_states=output_hidden_states)
        capacity, held = cache.layers[0].buffers.keys.shape[2], cache.get_seq_length()
        assert capacity <= max(held + 16, 1.25 * held)
        capacities.add(capacity)
    assert len(capacities) < 9


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_model_goes_on_from_the_cache():
    def next_logits(model, call):
        return call(prompts()["input_ids"][:, -2:], cache=by_own_loop(model)).logits

    ours, theirs = (make("mistral", num_hidden_layers=1) for make in (fused, plain))
    assert_same([next_logits(ours, torch.compile(ours, backend="eager"))], next_logits(theirs, theirs))
