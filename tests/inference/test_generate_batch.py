"""`generate_batch` at each layout, against plain `generate` and transformers' own method."""

import peft
import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import oslo
from oslo.inference.request import Request
from tests.inference.test_batching import CONFIGS, alone, plain
from tests.mixers import hybrids
from tests.support import models
from tests.support.compare import error_from
from tests.support.models import Layout
from tests.support.training import slow

PROMPTS = [[5, 6, 7], list(range(10, 40)), [9], list(range(10, 30))]
GREEDY = GenerationConfig(max_new_tokens=7, eos_token_id=-1)


def model_of(kind):
    return plain(CONFIGS[kind]) if kind in CONFIGS else hybrids.plain(kind).eval()


def prompts_of(replica):
    """The second replica has fewer, and so ends sooner."""
    return PROMPTS[2:3] if replica else PROMPTS


def answers(kind, layout, options):
    model = oslo.parallelize(model_of(kind), **layout.arguments, **options).fuse().train()
    replica = model.mpu.data.rank
    few = ContinuousBatchingConfig(max_requests_per_batch=2, max_batch_tokens=8)
    results = [model.generate_batch(prompts_of(replica), GREEDY, batching) for batching in (few, None)]
    assert model.training
    oslo.forward_backward(model, **models.labelled("LlamaForCausalLM"))
    return replica, [[result.generated_tokens for result in one.values()] for one in results]


@pytest.mark.parametrize(
    ("kind", "layout", "options"),
    [
        ("llama", Layout(1, 2), {}),
        ("llama", Layout(1, 1, 2), {"fsdp": True}),
        slow("qwen3_5_moe_text", Layout(2, 2), {}),
        slow("qwen3_5_moe_text", Layout(1, 1, 2, expert=2), {}),
        slow("experts", Layout(1, 2, 2, expert=2), {}),
        slow("llama", Layout(1, 2, 2), {"fsdp": True}),
        slow("llama", Layout(1, 1, context=2), {}),
        slow("llama", Layout(2, 1, sequence=True), {}),
        slow("gpt2", Layout(1, 2, schedule="interleaved"), {}),
        slow("state space", Layout(1, 1, 2), {"fsdp": True}),
        slow("alibi", Layout(1, 1, 2), {"fsdp": True}),
        slow("t5", Layout(2, 1), {}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_every_rank_gets_its_replicas_answers_and_can_train_on(ranks, kind, layout, options):
    model = model_of(kind)
    for replica, results in ranks.run(layout.size, answers, kind, layout, options):
        assert results == [[alone(model, Request(0, prompt, 7)) for prompt in prompts_of(replica)]] * 2


@pytest.fixture
def unsharded(tmp_path):
    model_of("llama").save_pretrained(tmp_path)
    return oslo.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_the_results_are_those_of_transformers_method(unsharded):
    end = alone(model_of("llama"), Request(0, PROMPTS[0], 3))[-1]
    config = GenerationConfig(max_new_tokens=7, eos_token_id=end)
    batching = ContinuousBatchingConfig(num_blocks=8, page_size=32, max_batch_tokens=64, return_logprobs=True)
    found = unsharded.generate_batch(PROMPTS, config, batching, record_timestamps=True)
    expected = model_of("llama").generate_batch(PROMPTS, config, batching, record_timestamps=True)
    assert list(found) == list(expected) and len(found["req_0"].generated_tokens) <= 3
    for ours, theirs in zip(found.values(), expected.values(), strict=True):
        for name in ("request_id", "prompt_ids", "generated_tokens", "status", "error"):
            assert getattr(ours, name) == getattr(theirs, name)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
        assert len(ours.timestamps) == len(theirs.timestamps)


def test_the_answers_to_one_prompt_differ_and_a_seed_repeats_them(unsharded):
    config = GenerationConfig(max_new_tokens=9, do_sample=True, temperature=3.0, num_return_sequences=3)

    def sample(seed):
        results = unsharded.generate_batch(PROMPTS[:1], config, ContinuousBatchingConfig(seed=seed))
        assert list(results) == ["req_0__child#0", "req_0__child#1", "req_0"]
        return [tuple(result.generated_tokens) for result in results.values()]

    assert len(set(sample(1))) == 3 and sample(1) == sample(1) != sample(2)


def test_it_follows_an_unmerged_adapter_and_weights_that_have_changed(unsharded):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    adapted, reference = peft.get_peft_model(unsharded.fuse(), lora), peft.get_peft_model(model_of("llama"), lora)
    seen = []
    for _ in range(2):
        reference.load_state_dict(adapted.state_dict())
        seen.append(adapted.generate_batch(PROMPTS[:1], GREEDY)["req_0"].generated_tokens)
        assert seen[-1] == alone(reference.eval(), Request(0, PROMPTS[0], 7))
        with torch.no_grad():
            for name, parameter in adapted.named_parameters():
                parameter.mul_(-3 if "lora_B" in name else 1)
    assert seen[0] != seen[1]


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ([[5], []], {}, "Prompt 1 is empty"),
        ([[5, 10**6]], {}, "outside the model's"),
        ([[5]], {"num_beams": 2}, "num_beams=2"),
        ([[5]], {"stop_strings": ["a"]}, "stop_strings"),
    ],
)
def test_bad_input_is_refused(unsharded, prompts, settings, message):
    with pytest.raises(ValueError, match=message):
        unsharded.generate_batch(prompts, GenerationConfig(max_new_tokens=2, **settings))


def test_a_request_that_would_change_rope_for_the_others_is_refused():
    config = models.config_for("LlamaForCausalLM", rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(ValueError, match="RoPE for all"):
        oslo.AutoModelForCausalLM.from_config(config).generate_batch([[5]], max_new_tokens=10**4)


def with_other_prompts():
    model = oslo.parallelize(model_of("llama"), tensor_parallel_size=2)
    return error_from(model.generate_batch, [[5, 6 + model.mpu.tensor.rank]], GREEDY)


def test_ranks_with_different_prompts_are_refused(ranks):
    assert all("differ" in error for error in ranks.run(2, with_other_prompts))
