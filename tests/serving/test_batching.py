"""Each answer in a batch is the one that plain transformers gives alone."""

import copy
import warnings

import pytest
import torch
import transformers

import oslo
from oslo.serving import batching
from oslo.serving.batching import Batcher
from oslo.serving.sampling import Order
from tests.support import models
from tests.support.compare import error_from
from tests.support.models import Layout

_SMALL = {"vocab_size": 101, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
_LONG = {"max_position_embeddings": 128}
CONFIGS = {
    "gpt2": models.config_for("GPT2LMHeadModel", n_positions=128),
    "local windows": models.config_for("GPTNeoForCausalLM", **_LONG),
    "llama": models.config_for("LlamaForCausalLM", **_LONG),
    "sliding window": transformers.MistralConfig(
        **_SMALL, intermediate_size=37, num_key_value_heads=2, sliding_window=5
    ),
    "window without a mask": transformers.MoshiConfig(**_SMALL, ffn_dim=36, sliding_window=20),
    "experts": transformers.MixtralConfig(
        **_SMALL, intermediate_size=36, num_key_value_heads=2, num_local_experts=4, output_router_logits=True
    ),
    "alibi": transformers.BloomConfig(**_SMALL),
    "state space": transformers.MambaConfig(**_SMALL, state_size=4),
    "t5": transformers.T5Config(**_SMALL, num_layers=2, d_kv=8, d_ff=37, decoder_start_token_id=0),
}
# The step at which each is ordered. The second outgrows its buffer, and the third is read in several steps.
ORDERS = [
    (0, Order(0, [5, 6, 7], 6)),
    (2, Order(1, [9], 70, temperature=0.9, top_k=20, top_p=0.9, seed=7)),
    (2, Order(2, list(range(10, 40)), 5, repetition_penalty=1.5)),
    (3, Order(3, [8, 4], 40)),  # which is cancelled
    (4, Order(4, [50, 51, 52, 53], 9, logit_bias={17: 0.7}, temperature=1.5, seed=7)),
]


def plain(config):
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return models.randomized(auto.from_config(copy.deepcopy(config))).eval()


def alone(model, order):
    options = {"repetition_penalty": order.repetition_penalty, "do_sample": bool(order.temperature)}
    if order.temperature:
        options |= {"temperature": order.temperature, "top_k": order.top_k, "top_p": order.top_p}
    if order.logit_bias:
        options["sequence_bias"] = [[[token], bias] for token, bias in order.logit_bias.items()]
    torch.manual_seed(order.seed)
    ids = torch.tensor([order.prompt])
    made = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=order.max_tokens, eos_token_id=None, **options
    )
    return made[0, -order.max_tokens :].tolist()


def batched(config, layout):
    model = oslo.parallelize(plain(config), **layout.arguments).fuse()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as warned:
        patch.setattr(batching, "PROMPT_TOKENS", 8)
        warnings.simplefilter("always")
        batcher, answers, ends = Batcher(model), {}, {}
        for step in range(90):
            for key, token, reason in batcher.step([order for at, order in ORDERS if at == step], [3] * (step == 7)):
                answers.setdefault(key, []).append(token)
                ends |= {key: step} if reason else {}
    assert batcher.can_share != any("take turns" in str(one.message) for one in warned)
    return answers, ends, batcher.can_share


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *((kind, Layout(1, 1)) for kind in CONFIGS),
        ("llama", Layout(2, 2)),
        ("sliding window", Layout(1, 2)),
        ("window without a mask", Layout(2, 1)),
        ("experts", Layout(2, 2)),
        ("alibi", Layout(2, 1)),
        ("state space", Layout(1, 2)),
    ],
    ids=str,
)
def test_answers_join_and_leave_with_their_own_settings(ranks, kind, layout):
    model = plain(CONFIGS[kind])
    expected = {order.id: alone(model, order) for _, order in ORDERS}
    for answers, ends, is_shared in ranks.run(layout.size, batched, CONFIGS[kind], layout):
        assert 0 < len(answers[3]) <= 4 and 3 not in ends
        assert answers == expected | {3: expected[3][: len(answers[3])]}
        assert ends[1] == 71 and ends[4] <= 13  # neither waited for the other
        assert is_shared == (kind not in ("state space", "t5", "window without a mask"))


def refusal():
    config = transformers.XLNetConfig(vocab_size=101, d_model=8, n_layer=1, n_head=2, d_inner=8)
    return error_from(Batcher, oslo.parallelize(plain(config)))


def test_a_model_that_prepares_its_steps_otherwise_is_refused(ranks):
    assert "generates in a way of its own" in ranks.run(1, refusal)[0]


def with_a_broken_row():
    model = oslo.parallelize(plain(CONFIGS["llama"]))
    batcher = Batcher(model)
    model.get_input_embeddings().weight.data[99] = torch.nan
    return batcher.step([Order(0, [99], 3, temperature=1.0), Order(1, [5], 1)], [])


def test_a_row_that_is_not_finite_fails_alone(ranks):
    assert [reason for _, _, reason in ranks.run(1, with_a_broken_row)[0]] == ["error", "length"]


def test_frequency_and_presence_count_the_answer_alone():
    sampler = batching.Sampler(Order(0, [2], 9, presence_penalty=0.5, frequency_penalty=1.0), torch.device("cpu"))
    assert sampler.choose(torch.tensor([3.0, 2.1, 0.55]), [2, 0, 0, 1], [0, 0, 1]) == 1
    assert sampler.choose(torch.tensor([3.0, 2.0, 0.55]), [2, 0, 0, 1], [0, 0, 1]) == 2
