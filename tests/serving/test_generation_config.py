"""Each field of a model's generation config is followed as `generate` follows it, or refused at the start."""

import json
import shutil

import pytest
import torch
import transformers

from oslo.distributed.vocabulary import VocabularySplit
from oslo.inference.generation_settings import HONOURED, REFUSED_UNLESS, WITHOUT_EFFECT
from oslo.inference.sampling import Sampler, next_outputs
from oslo.serving import DeployConfig, inputs, protocol
from oslo.serving.answer import Delta
from oslo.serving.served import Served
from tests.serving import schemas
from tests.serving.test_server import CHAT, Plain
from tests.support.serving import call, running

PROMPT = "Oslo is"
SAMPLED = {"do_sample": True, "temperature": 1.5}


def cases(usual, letter):
    """For each field, settings under which it changes the answer, whose tokens are otherwise the usual."""
    ended = {"eos_token_id": usual[2]}
    return {
        "do_sample": {"do_sample": True},
        "temperature": SAMPLED,
        **{name: SAMPLED | {name: 0.3} for name in ("top_p", "top_h", "typical_p")},
        "top_k": SAMPLED | {"top_k": 0},
        "min_p": SAMPLED | {"min_p": 0.8},
        "epsilon_cutoff": SAMPLED | {"epsilon_cutoff": 0.03},
        "eta_cutoff": SAMPLED | {"top_k": 0, "temperature": 0.5, "eta_cutoff": 0.9},
        "repetition_penalty": {"repetition_penalty": 0.2},
        "encoder_repetition_penalty": {"encoder_repetition_penalty": 5.0},
        "no_repeat_ngram_size": {"sequence_bias": [[[9], 50.0]], "no_repeat_ngram_size": 2},
        "encoder_no_repeat_ngram_size": {"encoder_repetition_penalty": 5.0, "encoder_no_repeat_ngram_size": 1},
        "sequence_bias": {"sequence_bias": [[[usual[0], 9], 50.0]]},
        "bad_words_ids": {"bad_words_ids": [usual[:2]]},
        "suppress_tokens": {"suppress_tokens": usual[1:2]},
        "begin_suppress_tokens": {"begin_suppress_tokens": usual[:1]},
        "eos_token_id": ended,
        "min_length": ended | {"min_length": len(PROMPT) + 5},
        "min_new_tokens": ended | {"min_new_tokens": 5},
        "exponential_decay_length_penalty": {"exponential_decay_length_penalty": (1, 3.0)},
        "forced_eos_token_id": {"forced_eos_token_id": 2},
        "max_new_tokens": {"max_new_tokens": 20},
        "max_length": {"max_new_tokens": None, "max_length": len(PROMPT) + 3},
        "stop_strings": {"sequence_bias": [[[letter], 50.0]], "stop_strings": ["sxx", "never"]},
        "forced_bos_token_id": {"forced_bos_token_id": 9},
    }


@pytest.fixture(scope="module")
def plain(chatty):
    return Plain(chatty)


@pytest.fixture(scope="module")
def served(chatty):
    return Served(DeployConfig(model=chatty))


@torch.no_grad()
def answered(served, plain, settings, **body):
    """The tokens and the answer, by all of the server but its model runner."""
    served.generation_configs[None] = transformers.GenerationConfig(**settings)
    kind, prepare = (protocol.CompletionRequest, inputs.completion)
    if "messages" in body:
        kind, prepare = (protocol.ChatRequest, inputs.chat)
    ((request, answer),) = prepare(served, kind.parse(json.dumps(body).encode())).choices
    constraint = served.constraints.start(request) if request.grammar else None
    sampler, tokens, whole = Sampler(request, request.prompt, torch.device("cpu"), 0, constraint), [], Delta()
    while not whole.finish_reason:
        logits = plain.model(torch.tensor([request.prompt + tokens])).logits[:, -1]
        (output,) = next_outputs([sampler], logits, VocabularySplit.whole(logits.shape[1]))
        tokens.append(output.token)
        whole.extend(answer.add(output))
    return tokens, whole


def generated(plain, settings, prompt=PROMPT):
    torch.manual_seed(1)
    tokens = plain.tokens(prompt)
    made = plain.model.generate(tokens, attention_mask=torch.ones_like(tokens), tokenizer=plain.tokenizer, **settings)
    return made[0, tokens.shape[1] :].tolist()


@pytest.mark.filterwarnings("ignore")
def test_each_field_that_is_honoured_gives_the_tokens_of_generate(served, plain):
    base = {"max_new_tokens": 12, "eos_token_id": 2}
    usual = generated(plain, base)
    every = cases(usual, plain.tokenizer.convert_tokens_to_ids("x"))
    assert every.keys() == HONOURED - {"bos_token_id", "decoder_start_token_id"}  # which start a decoder
    for name, own in every.items():
        prompt = "a" if name == "forced_bos_token_id" else PROMPT
        expected = generated(plain, base | own, prompt)
        assert expected != generated(plain, base | {key: own[key] for key in own.keys() - {name}}, prompt), name
        tokens, whole = answered(served, plain, base | own, prompt=prompt, seed=1)
        assert (tokens, whole.text) == (expected, plain.tokenizer.decode(expected, skip_special_tokens=True)), name


def test_each_field_of_the_class_is_in_one_list():
    fields = [name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")]
    assert sorted(fields) == sorted([*HONOURED, *WITHOUT_EFFECT, *REFUSED_UNLESS])


def with_settings(chatty, folder, **settings):
    shutil.copytree(chatty, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_beams": 4}, "has num_beams=4"),
        ({"cache_implementation": "quantized"}, "has cache_implementation="),
        ({"from_a_later_release": 0.5}, "has from_a_later_release=0.5"),
        ({"bad_words_ids": [[99999]]}, "not valid"),
    ],
    ids=str,
)
def test_any_other_setting_is_refused_unless_it_is_unset(chatty, tmp_path, settings, words):
    with pytest.raises(ValueError, match=words):
        Served(DeployConfig(model=with_settings(chatty, tmp_path, **settings)))
    assert Served(DeployConfig(model=tmp_path, generation_config=dict.fromkeys(settings))).generates


@pytest.mark.parametrize("end", ["x", '"', "}", "7"])
def test_an_end_token_that_is_ordinary_text_leaves_the_json_valid(served, plain, end):
    token = plain.tokenizer.convert_tokens_to_ids(end)
    text = schemas.holding({"type": "string", "maxLength": 4}, "ax") | {"additionalProperties": False}
    for schema, kind in ((text, dict), ({"type": "integer", "minimum": 100, "maximum": 99999}, int)):
        asked = {"messages": CHAT, "logit_bias": {str(token): 100}, **schemas.response_format(schema)}
        _, whole = answered(served, plain, {"eos_token_id": token}, **asked)
        assert whole.finish_reason == "stop" and isinstance(json.loads(whole.text), kind)


def test_a_server_follows_the_models_folder(chatty, plain, tmp_path):
    x, y = plain.tokenizer.convert_tokens_to_ids(["x", "y"])
    settings = {"do_sample": True, "suppress_tokens": list(range(130, 259)), "stop_strings": ["yy"], "num_beams": 2}
    folder = with_settings(chatty, tmp_path, **settings, eos_token_id=x)
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    own = Plain(folder)
    with running(DeployConfig(model=folder, port=0, generation_config={"num_beams": None})) as server:
        for bias in (0.0, 50.0):
            asked = {"prompt": PROMPT, "seed": 1, "logit_bias": {str(y): bias}}
            text = call(server.url, "completions", asked)[1]["choices"][0]["text"]
            assert text == own(PROMPT, 16, 1, num_beams=1, tokenizer=own.tokenizer, sequence_bias=[[[y], bias]])

        asked = {"messages": CHAT, "logit_bias": {str(x): 100}, **schemas.response_format({"enum": ["axb"]})}
        assert call(server.url, "chat/completions", asked)[1]["choices"][0]["message"]["content"] == '"axb"'

        vector = call(server.url, "embeddings", {"input": "Oslo"})[1]["data"][0]["embedding"]
        mean = own.model.model(own.tokens("query: Oslo")).last_hidden_state[0].mean(0)
        torch.testing.assert_close(torch.tensor(vector), mean / mean.norm())
