"""On a sharded model, each field of `GenerationConfig` gives what it gives in one process, or is refused."""

import pytest
import torch
import transformers

from oslo.runtime.refusals import HONOURED
from tests.integrations.trl.runs import tokenizer
from tests.support import models
from tests.support.compare import check, error_from
from tests.support.models import Layout

NAME = "LlamaForCausalLM"
SAMPLED = {"do_sample": True}
# Calls that between them set every field that is honoured. `assisted` ones get an assistant, and one row.
CALLS = [
    {"max_new_tokens": None, "max_length": 11, "min_length": 9, "max_time": 1e3, "use_cache": False},
    {"min_new_tokens": 3, "bos_token_id": 1, "eos_token_id": [2, 40, 41], "pad_token_id": 4},
    {"stop_strings": ["w1", "w2"], "decoder_start_token_id": 1},
    {"num_beams": 2, "length_penalty": 2.0, "early_stopping": True, "num_return_sequences": 2},
    {"cache_implementation": "static", "max_cache_len": 20, "disable_compile": True, "cache_config": {}},
    {"cache_implementation": "dynamic", "prefill_chunk_size": 4, "compile_config": transformers.CompileConfig()},
    {**SAMPLED, "temperature": 0.7, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "top_h": 0.9, "typical_p": 0.95},
    {**SAMPLED, "epsilon_cutoff": 0.01, "eta_cutoff": 0.01, "renormalize_logits": True, "remove_invalid_values": True},
    {"repetition_penalty": 1.5, "encoder_repetition_penalty": 2.0, "exponential_decay_length_penalty": (2, 1.5)},
    {"no_repeat_ngram_size": 1, "encoder_no_repeat_ngram_size": 1, "bad_words_ids": [[9]]},
    {"sequence_bias": [[[99], 1.0]], "suppress_tokens": [5, 60], "begin_suppress_tokens": [99]},
    {"forced_bos_token_id": 7, "forced_eos_token_id": 8, "watermarking_config": transformers.WatermarkingConfig()},
    {"guidance_scale": 2.0},
    {"token_healing": True, "rows": 1, "attention_mask": None},
    {"output_scores": True, "output_logits": True, "return_dict_in_generate": True},
    {"prompt_lookup_num_tokens": 2, "max_matching_ngram_size": 1, "rows": 1},
    {"assistant_early_exit": 3, "rows": 1},
    {"assisted": True, "num_assistant_tokens": 2, "num_assistant_tokens_schedule": "heuristic"},
    {"assisted": True, "assistant_confidence_threshold": 0.0, "assistant_lookbehind": 2, "target_lookbehind": 2},
    {"assisted": True, **SAMPLED, "assistant_ensemble_weight": 0.5},
]
# `is_assistant` is transformers' own to set. test_generate.py has the other two, which some layouts refuse.
ELSEWHERE = {"transformers_version", "is_assistant", "output_attentions", "output_hidden_states"}
REFUSED = {
    "use_mtp": True,
    "speculation_type": "dflash",
    "continuous_batching_config": {"block_size": 4},
    "low_memory": True,
    "penalty_alpha": 0.5,
    "dola_layers": "high",
    "diversity_penalty": 0.5,
    "num_beam_groups": 2,
    "constraints": [object()],
    "force_words_ids": [[5]],
}


def test_every_field_of_this_transformers_is_honoured_or_refused():
    fields = {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}
    assert fields == {*HONOURED, *REFUSED}
    assert {name for call in CALLS for name in call} | ELSEWHERE >= {*HONOURED}


def generated(model, rows=2, assisted=False, **fields):
    torch.manual_seed(0)
    prompts = models.tokens(1 if assisted else rows, length=6, side="left")
    if assisted:
        fields["assistant_model"] = models.plain(NAME, num_hidden_layers=1).eval()
    words = tokenizer()
    words.add_tokens(["abcdef"])  # with which `stop_strings` finds out how a token is spelled
    output = model.generate(**{**prompts, "max_new_tokens": 5, "tokenizer": words, **fields})
    return output if isinstance(output, torch.Tensor) else [output.sequences, output.scores, output.logits]


def with_each_field(name, layout):
    model = models.sharded(name, layout).eval()
    return [generated(model, **call) for call in CALLS]


@pytest.mark.parametrize(
    "layout",
    [Layout(1, 2), *(pytest.param(one, marks=pytest.mark.slow) for one in (Layout(2, 1), Layout(1, 1, context=2)))],
    ids=str,
)
def test_an_honoured_field_gives_the_same_tokens(ranks, layout):
    check(ranks, layout, with_each_field, NAME)


class LaterConfig(transformers.GenerationConfig):
    def __init__(self, **fields):
        self.new_field = fields.pop("new_field", None)
        super().__init__(**fields)


def errors():
    model = models.sharded(NAME, Layout(2, 1)).eval()
    ids = torch.tensor([[5, 6, 7]])
    found = {name: error_from(model.generate, ids, **{name: value}) for name, value in REFUSED.items()}
    found["new_field"] = error_from(model.generate, ids, LaterConfig(new_field=0, max_new_tokens=1))
    for cache in ("paged", "quantized"):
        found[cache] = error_from(model.generate, ids, cache_implementation=cache)
    found["prefill_chunk_size"] = error_from(model.generate, ids, cache_implementation="static", prefill_chunk_size=2)

    model.generation_config = LaterConfig(num_beam_groups=1, use_mtp=True, chat_format="its own", max_new_tokens=1)
    found["use_mtp=None"] = error_from(model.generate, ids)
    return found, error_from(model.generate, ids, use_mtp=None)


def test_any_other_is_refused_by_name_once_it_is_set(ranks):
    for found, when_unset in ranks.run(2, errors):
        assert not {name: error for name, error in found.items() if name not in error or "ValueError" not in error}
        assert when_unset == "no error"


def errors_under_fsdp():
    model = models.sharded(NAME, Layout(1, 1, 2), fsdp={"fsdp": True}).eval()
    ids = torch.arange(5, 8 + 4 * model.mpu.data.rank)[None]
    return [error_from(model.generate, ids, **fields) for fields in ({"prefill_chunk_size": 2}, {"guidance_scale": 2})]


def test_replicas_that_share_their_weights_refuse_what_would_part_them(ranks):
    assert all("unequally often" in error for found in ranks.run(2, errors_under_fsdp) for error in found)
