"""Each answer in a batch is the one that plain transformers gives alone."""

import copy
import warnings
from collections import defaultdict
from dataclasses import replace

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import oslo
from oslo.inference import scheduler
from oslo.inference.cache_size import CacheSize
from oslo.inference.engine import InferenceEngine, gives_results
from oslo.inference.lora import Adapters
from oslo.inference.request import Request
from oslo.kernels.paged_attention import PAGE_TOKENS
from tests.decoding.support import native_calls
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
LLAMA_4 = transformers.Llama4TextConfig(
    **_SMALL,
    head_dim=8,
    num_key_value_heads=2,
    intermediate_size=36,
    intermediate_size_mlp=36,
    num_local_experts=2,
    no_rope_layers=[1, 0],
    attention_chunk_size=64,
    floor_scale=32,
    attn_scale=1.0,
)
LENGTHS = list(enumerate([225, 9, 5]))  # of prompts
PAGES = 7  # too few for them all
# The step at which each arrives. The third is read in several steps, and the last two start with its prompt.
ARRIVALS = [
    (0, Request(0, [5, 6, 7], 6, group=0)),
    (2, Request(1, [9], 50, group=1, temperature=0.9, top_k=20, top_p=0.9, seed=7)),
    (2, Request(2, list(range(10, 40)), 5, group=2, repetition_penalty=1.5)),
    (3, Request(3, [8, 4], 40, group=3)),  # which is cancelled
    (4, Request(4, [50, 51, 52, 53], 9, group=4, logit_bias={17: 0.7}, temperature=1.5, seed=7)),
    (9, Request(5, list(range(10, 30)), 36, group=5, temperature=1.0, min_p=0.2, seed=1)),
    (9, Request(6, list(range(10, 27)), 36, group=6, temperature=1.0, seed=2)),
]


def plain(config):
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return models.randomized(auto.from_config(copy.deepcopy(config))).eval()


def alone(model, request):
    options = {"repetition_penalty": request.repetition_penalty, "do_sample": bool(request.temperature)}
    if request.temperature:
        options |= {name: getattr(request, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    if request.logit_bias:
        options["sequence_bias"] = [[[token], bias] for token, bias in request.logit_bias.items()]
    torch.manual_seed(request.seed or 0)
    ids = torch.tensor([request.prompt])
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": request.max_tokens, "eos_token_id": None}
    return model.generate(input_ids=ids, **options)[0, -request.max_tokens :].tolist()


def engine_for(config, layout, folders=None):
    model = oslo.parallelize(plain(config), **layout.arguments)
    adapters = Adapters(model, folders or {})
    return InferenceEngine(model.fuse(), adapters)


def serve(engine, arrivals, pages=PAGES, cancelled=None, slots=None):
    """Schedules on each rank. Returns each request's outputs, and the scheduler."""
    planner = scheduler.Scheduler(engine.allocate(CacheSize(pages, 128, 8, slots, prefill_tokens=8)), 8)
    outputs = defaultdict(list)
    for step in range(500):
        for request in (request for at, request in arrivals if at == step):
            planner.add(request)
        if not planner.has_work and step > arrivals[-1][0]:
            return outputs, planner
        of_ranks, own = [None] * dist.get_world_size(), engine.step(planner.schedule())
        dist.all_gather_object(of_ranks, own if gives_results(engine.runner.model) else [])
        for output in (output for one in of_ranks for output in one):
            if output.request_id == cancelled and len(outputs[cancelled]) == 2:
                planner.remove(cancelled)
                continue
            outputs[output.request_id].append(output)
            if output.finish_reason or output.error:
                planner.remove(output.request_id, has_failed=bool(output.error))
            else:
                planner.update(output)
    raise AssertionError("The requests did not end.")


def tokens_of(outputs):
    return {key: [output.token for output in own] for key, own in outputs.items()}


def batched(config, layout):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        engine = engine_for(config, layout)
    runner = type(engine.runner).__name__
    told = " ".join(str(one.message) for one in warned)
    assert ("take turns" in told, "copies its cache" in told) == (runner == "TurnRunner", runner == "PaddedRunner")
    outputs, planner = serve(engine, ARRIVALS, cancelled=3)
    assert planner.preemptions and planner.free_tokens == PAGES * PAGE_TOKENS
    assert bool(planner.reused_tokens) == (runner != "TurnRunner")
    if runner != "TurnRunner":
        assert len(engine.runner.storage.all_pages()) == config.num_hidden_layers // layout.pipeline
    return tokens_of(outputs), runner


RUNNERS = dict.fromkeys(("state space", "t5", "window without a mask"), "TurnRunner") | {"alibi": "PaddedRunner"}


@pytest.mark.sampled(every=3)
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
    expected = {request.id: alone(model, request) for _, request in ARRIVALS}
    for answers, runner in ranks.run(layout.size, batched, CONFIGS[kind], layout):
        assert answers == expected | {3: expected[3][:2]}
        assert runner == RUNNERS.get(kind, "FlatRunner")


def logprobs_beside_a_long_prompt(config):
    engine = engine_for(config, Layout(1, 1))
    requests = [
        Request(key, [3 + at % 90 for at in range(size)], 4, group=key, top_logprobs=0) for key, size in LENGTHS
    ]
    # The short ones arrive when the long one has been read.
    outputs, _ = serve(engine, [(29 if request.id else 0, request) for request in requests], pages=64)
    return {key: [output.logprob for output in own] for key, own in outputs.items()}


def test_a_model_that_scales_by_the_caches_length_answers_as_it_does_alone(ranks):
    found = ranks.run(1, logprobs_beside_a_long_prompt, LLAMA_4)[0]
    for key, size in LENGTHS:
        tokens = [3 + at % 90 for at in range(size)] + [logprob.token for logprob in found[key]]
        logprobs = plain(LLAMA_4)(torch.tensor([tokens])).logits[0, size - 1 : -1].log_softmax(-1)
        torch.testing.assert_close(torch.tensor([logprob.value for logprob in found[key]]), logprobs.amax(-1))


def padding_limit(config, layout):
    model = oslo.parallelize(plain(config).bfloat16(), **layout.arguments)
    return InferenceEngine(model, Adapters(model, {})).runner.pads_within


@pytest.mark.parametrize("layout", [Layout(1, 1), pytest.param(Layout(1, 2), marks=pytest.mark.slow)], ids=str)
def test_rows_share_a_call_up_to_the_length_at_which_padding_matters_even_in_16_bits(ranks, layout):
    assert set(ranks.run(layout.size, padding_limit, LLAMA_4, layout)) == {31}
    assert set(ranks.run(layout.size, padding_limit, CONFIGS["alibi"], layout)) == {float("inf")}


def with_calls_noted(layout, arrivals):
    """Also returns the tokens of each call of the model, and the number of native calls."""
    engine, sizes = engine_for(CONFIGS["llama"], layout), []
    forward = engine.runner.forward

    def noting(input_ids, **rest):
        sizes.append(input_ids.numel())
        return forward(input_ids=input_ids, **rest)

    engine.runner.forward = noting
    with native_calls() as calls:
        outputs, _ = serve(engine, arrivals, pages=16)
    return tokens_of(outputs), sizes, len(calls)


def test_a_step_is_one_native_call_with_prompts_and_answers_together(ranks):
    arrivals = [(0, Request(0, [5, 6, 7], 4)), (2, Request(1, list(range(10, 20)), 2, group=1))]
    answers, sizes, fused = ranks.run(1, with_calls_noted, Layout(1, 1), arrivals)[0]
    assert answers == {request.id: alone(plain(CONFIGS["llama"]), request) for _, request in arrivals}
    assert sizes == [3, 1, 1 + 8, 1 + 2, 1] and fused == len(sizes)


def test_two_stages_each_decode_half_of_the_answers_at_every_step(ranks):
    arrivals = [(0, Request(key, [5 + key, 6], 11, group=key)) for key in range(4)]
    for _, sizes, fused in ranks.run(2, with_calls_noted, Layout(1, 2), arrivals):
        assert sizes == [8] + [2] * 20 and fused == len(sizes)


def cost_of_a_step(fuses, lengths):
    """The bytes of a decoding step's largest tensor and of the tokens in one layer, and the rows of each call."""
    config = models.config_for("LlamaForCausalLM", max_position_embeddings=4096, head_dim=128)
    model = oslo.parallelize(plain(config))
    adapters = Adapters(model, {})
    engine = InferenceEngine(model.fuse() if fuses else model, adapters)
    planner = scheduler.Scheduler(engine.allocate(CacheSize(256, 4096, len(lengths))), len(lengths))
    for key, length in enumerate(lengths):
        planner.add(Request(key, [3 + key] * length, 50, group=key))
    while not all(planner.sequence(key).has_answer for key in range(len(lengths))):
        for output in engine.step(planner.schedule()):
            planner.update(output)
    step = planner.schedule()
    with torch.profiler.profile(profile_memory=True) as profile:
        engine.step(step)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    held = sum(chunk.stop for chunk in step.chunks) * engine.needs.bytes_per_place[0] // PAGE_TOKENS
    return largest, held // config.num_hidden_layers, [len(call) for call in engine.runner.plan(step)]


@pytest.mark.parametrize("fuses", [True, False], ids=["fused", "unfused"])
def test_a_long_prompt_beside_31_short_ones_costs_only_the_tokens_held(ranks, fuses):
    largest, one_layer, calls = ranks.run(1, cost_of_a_step, fuses, [3000, *[4] * 31])[0]
    assert calls == [32]
    assert 0 < largest <= one_layer / 10  # with padding, it would be 27 times a layer


def with_adapters(config, layout, folders, arrivals):
    engine = engine_for(config, layout, folders)
    assert engine.runner.mixes_adapters
    with native_calls() as calls:
        outputs, _ = serve(engine, arrivals, pages=16)
    assert calls and (set(calls) == {"logits"} or layout.pipeline > 1)
    return tokens_of(outputs)


@pytest.mark.parametrize(
    ("kind", "layout"), [("llama", Layout(1, 1)), ("llama", Layout(2, 2)), ("gpt2", Layout(2, 1))], ids=str
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_adapters_share_a_batch_and_no_cached_prefix(ranks, tmp_path, kind, layout):
    request = Request(0, list(range(10, 30)), 8, temperature=0.7, seed=0)
    settings = {"all": {"target_modules": "all-linear", "r": 4}, "some": {"r": 2, "use_rslora": True}}
    expected = [alone(plain(CONFIGS[kind]), request)]
    for name, values in settings.items():
        lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=32, **values)
        adapted = peft.get_peft_model(plain(CONFIGS[kind]), lora).eval()
        adapted.save_pretrained(tmp_path / name)
        expected.append(alone(adapted, request))
    assert len(set(map(tuple, expected))) == 3
    names, folders = [None, *settings], {name: str(tmp_path / name) for name in settings}
    arrivals = [(key, replace(request, id=key, group=key, adapter=names[key % 3])) for key in range(6)]
    for answers in ranks.run(layout.size, with_adapters, CONFIGS[kind], layout, folders, arrivals):
        assert answers == dict(enumerate(expected * 2))


def refusal():
    config = transformers.XLNetConfig(vocab_size=101, d_model=8, n_layer=1, n_head=2, d_inner=8)
    model = oslo.parallelize(plain(config))
    return error_from(InferenceEngine, model, Adapters(model, {}))


def test_a_model_that_prepares_its_steps_otherwise_is_refused(ranks):
    assert "generates in a way of its own" in ranks.run(1, refusal)[0]


def with_a_broken_row():
    engine = engine_for(CONFIGS["llama"], Layout(1, 1))
    engine.runner.model.get_input_embeddings().weight.data[99] = torch.nan
    arrivals = [(0, Request(0, [7] * 17 + [99], 3, temperature=1.0)), (0, Request(1, [5], 4, group=1))]
    outputs, _ = serve(engine, [*arrivals, (9, Request(2, [7] * 17, 4, group=2))])
    return [outputs[key][-1].error or outputs[key][-1].finish_reason for key in range(3)]


def test_a_row_that_is_not_finite_fails_alone(ranks):
    assert ranks.run(1, with_a_broken_row)[0] == ["Its logits are not finite.", "length", "length"]
