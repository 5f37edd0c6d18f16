"""`generate` gives what plain transformers gives, with each of its features, over a cache that is not copied."""

import copy

import pytest
import torch
import transformers

from tests.decoding.support import BLOCKS, SWITCHES, fused, native_calls, plain, prompts
from tests.support.compare import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Fused modules are using PyTorch")


def generated(model, **options):
    torch.manual_seed(0)
    output = model.generate(**prompts() | {"max_new_tokens": 9} | options, return_dict_in_generate=True)
    layers = [(layer.keys[-1], layer.values[-1], layer.get_seq_length()) for layer in output.cache.layers]
    return output.sequences, layers[0][2], layers[-1][1][:, -1]


@pytest.mark.parametrize("model_type", SWITCHES)
def test_greedy_decoding_builds_no_logits(model_type):
    with native_calls() as calls:
        assert_same([generated(fused(model_type))], generated(plain(model_type)))
    assert calls == ["tokens"] * 8


def end_tokens():
    """Of which the three rows meet one each, at different times."""
    sequences, *_ = generated(plain("llama"))
    return [int(sequences[row, 8 + 2 * row]) for row in range(3)]


class EndsRowsInTurn(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return torch.arange(len(input_ids)) + 10 == input_ids.shape[1]


OPTIONS = {
    "end tokens": (lambda: {"eos_token_id": end_tokens()}, "tokens"),
    "no mask": (lambda: {"input_ids": prompts(1)["input_ids"], "attention_mask": None}, "tokens"),
    "positions": (lambda: {"position_ids": 3 * torch.arange(7).expand(3, 7)}, "tokens"),
    "embeddings": (lambda: {"input_ids": None, "inputs_embeds": torch.randn(3, 7, 72)}, "tokens"),
    "chunked prompt": (lambda: {"prefill_chunk_size": 4}, "tokens"),
    "sampling": (lambda: {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2}, "logits"),
    "penalty": (lambda: {"repetition_penalty": 1.5}, "logits"),
    "minimum": (lambda: {"eos_token_id": end_tokens(), "min_new_tokens": 3}, "logits"),
    "criterion": (lambda: {"stopping_criteria": [EndsRowsInTurn()]}, "logits"),
    "beams": (lambda: {"num_beams": 3}, "logits"),
    "scores": (lambda: {"output_scores": True}, "logits"),
    "hidden states": (lambda: {"output_hidden_states": True}, "hidden"),
    "lookup": (lambda: prompts(1) | {"prompt_lookup_num_tokens": 2, "max_new_tokens": 30}, "logits"),
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_each_feature(model_type, option):
    make, output = OPTIONS[option]
    options = make()
    with native_calls() as calls:
        assert_same([generated(fused(model_type), **options)], generated(plain(model_type), **options))
    assert set(calls) == {output}


def test_attention_weights_and_a_static_cache_take_the_python_path():
    ours, theirs = fused("llama"), plain("llama")
    options = prompts() | {"max_new_tokens": 3, "return_dict_in_generate": True}
    with native_calls() as calls:
        static = ours.generate(**options, cache_implementation="static").sequences
        for model in (ours, theirs):
            model.set_attn_implementation("eager")
        found, expected = (model.generate(**options, output_attentions=True) for model in (ours, theirs))
    assert_same([(static, found.attentions[1:])], (expected.sequences, expected.attentions[1:]))
    assert not calls
    with native_calls() as calls:  # the hooks that recorded them are still there
        assert torch.equal(ours.generate(**options).sequences, static)
    assert calls == ["tokens"] * 2


class Collector(transformers.generation.BaseStreamer):
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value)

    def end(self):
        self.seen.append("end")


def test_a_streamer_gets_each_token():
    ours, theirs = Collector(), Collector()
    generated(fused("llama"), streamer=ours, eos_token_id=end_tokens())
    generated(plain("llama"), streamer=theirs, eos_token_id=end_tokens())
    assert_same([ours.seen], theirs.seen)


def test_a_processor_may_change_the_model():
    def changing(model):
        def processor(input_ids, scores):
            model.model.layers[0].self_attn.scaling = input_ids.shape[1] - 7.0
            return scores

        return generated(model, logits_processor=[processor])

    assert_same([changing(fused("llama"))], changing(plain("llama")))


def test_a_hook_on_the_model_sees_each_token():
    model, seen = fused("llama"), []
    model.register_forward_hook(lambda *_: seen.append(1))
    generated(model)
    assert len(seen) == 9


LONG_ROPE = {"short_factor": [1.0] * 6, "long_factor": [3.0] * 6, "original_max_position_embeddings": 12}
LENGTH_DEPENDENT = {
    "dynamic": ("llama", {"max_position_embeddings": 12, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    "longrope": (
        "phi3",
        {"original_max_position_embeddings": 12, "rope_parameters": {"rope_type": "longrope", **LONG_ROPE}},
    ),
    "table": ("gpt2", {"max_position_embeddings": 18}),
}


@pytest.mark.parametrize("kind", LENGTH_DEPENDENT)
def test_positions_whose_treatment_changes_with_the_length(kind):
    model_type, switches = LENGTH_DEPENDENT[kind]
    ours, theirs = (make(model_type, **copy.deepcopy(switches)) for make in (fused, plain))
    with native_calls() as calls:
        assert_same([generated(ours, max_new_tokens=12)], generated(theirs, max_new_tokens=12))
    assert calls.count("tokens") >= 10


def test_a_long_answer_outgrows_its_buffers():
    options = {"max_new_tokens": 530, "input_ids": prompts(1)["input_ids"], "attention_mask": None}
    ours, theirs = fused("gemma2", num_attention_heads=3), plain("gemma2", num_attention_heads=3)
    output = ours.generate(**options, return_dict_in_generate=True)
    with torch.no_grad():
        expected = theirs(output.sequences[:, :-1])
    assert torch.equal(expected.logits[:, 6:].argmax(-1), output.sequences[:, 7:])
    assert_same([[layer.keys for layer in output.cache.layers]], [layer.keys for layer in expected.cache.layers], 1e-4)


@torch.no_grad()
def test_copies_of_a_cache_go_their_own_ways():
    def branches(model):
        """Goes on from one cache in ways that would overwrite each other's tokens if they shared a buffer."""
        ids = prompts(2)["input_ids"]
        cache = model(ids).cache
        model(ids[:, :1], cache=cache)
        earlier = cache.layers[0].keys
        kept = earlier.clone()
        shallow = copy.copy(cache)
        shallow.layers = list(map(copy.copy, cache.layers))
        caches = [cache, shallow, copy.deepcopy(cache)]
        for index, one in enumerate(caches):
            model(ids[:, index + 1, None], cache=one)
        caches[2].reorder_cache(torch.tensor([1, 0]))
        cache.crop(-2)
        found = [model(ids[:, -1:], cache=one).logits for one in caches]
        assert torch.equal(earlier, kept)
        return found

    with native_calls() as calls:
        found = branches(fused("llama"))
    assert_same([found], branches(plain("llama")))
    assert calls == ["logits"] * 7


def test_a_second_turn_goes_on_from_the_cache():
    def turns(model):
        first = model.generate(prompts(1)["input_ids"], max_new_tokens=5, return_dict_in_generate=True)
        ids = torch.cat([first.sequences, torch.tensor([[5, 6]])], dim=1)
        return model.generate(ids, attention_mask=torch.ones_like(ids), cache=first.cache, max_new_tokens=5)

    with torch.inference_mode(), native_calls() as calls:
        assert torch.equal(turns(fused("gemma3_text")), turns(plain("gemma3_text")))
    assert calls == ["tokens"] * 8


def test_a_model_without_an_outline_decodes_block_by_block():
    with native_calls() as calls:
        assert_same([generated(fused("opt", ffn_dim=44))], generated(plain("opt", ffn_dim=44)))
    assert calls == ["hidden"] * 8 * BLOCKS
