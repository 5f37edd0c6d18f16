"""Rollouts through the engine. With `top_k=1` they are those of stock TRL, so whole runs can be compared."""

import os
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch

from oslo.inference import local
from oslo.inference.flat_runner import FlatRunner
from oslo.parallel.data.fsdp_units import _AllGather
from tests.decoding.support import native_calls
from tests.integrations.trl import runs
from tests.integrations.trl.runs import Script
from tests.support.models import Layout
from tests.support.training import slow

# Equal answers have no advantage. Without the entropy bonus, the gradient would be rounding errors alone.
GREEDY = Script("GRPO").with_options(max_steps=2, top_k=1, num_generations=2, entropy_coef=0.1)
TOOL_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} "
    "{% for call in message.tool_calls or [] %}{{ call.function.name }} {{ call.function.arguments }} {% endfor %}"
    "</s> {% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)


def counting(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def trained(script, layout, source, folder, loading=(), **arguments):
    """The logs, the completions that this rank has rewarded, what oslo has said, and the engine's passes."""
    seen = []

    def reward(completion_ids, **_):
        seen.extend(completion_ids)
        return runs.mean_id(completion_ids)

    arguments = {"rollout_func": None, "reward_funcs": reward, **arguments}
    trainer = runs.trainer_for(script, layout, source, folder, loading, **arguments)
    with warnings.catch_warnings(record=True) as said, counting(FlatRunner, "run") as passes:
        warnings.simplefilter("default")
        trainer.train()
    notices = [str(one.message) for one in said if str(one.message).startswith("Rollouts")]
    return trainer.state.log_history[:-1], seen, notices, passes.call_count


def without_times(logs):
    return [{key: value for key, value in logged.items() if not key.endswith(runs.TIMINGS)} for logged in logs]


_SETTINGS = {
    "penalty": GREEDY.with_options(repetition_penalty=1.5, generation_kwargs={"no_repeat_ngram_size": 1}),
    "other end tokens": GREEDY.with_options(generation_kwargs={"eos_token_id": list(range(5, 40))}),
    "adapter": Script("GRPO", "loaded", GREEDY.options),
    # Adam's first step would magnify the recurrence's rounding.
    "hybrid with a tower": Script("GRPO", None, GREEDY.with_options(optim="sgd").options, runs.WITH_TOWER),
}


@pytest.mark.parametrize("name", ["penalty", *map(slow, list(_SETTINGS)[1:])])
def test_the_engine_follows_trls_settings_and_the_step_is_timed(tmp_path, name):
    logs, completions, notices, passes = trained(_SETTINGS[name], "whole", runs.sources(), tmp_path)
    expected = trained(_SETTINGS[name], None, runs.sources(), tmp_path)
    assert completions == expected[1] and passes and not notices
    runs.assert_close(without_times(logs), without_times(expected[0]))
    for logged in logs:
        assert 0 < logged["rollout_time"] < logged["rollout_time"] + logged["scoring_time"] < logged["step_time"]
        assert logged["update_time"] > 0


@pytest.mark.slow
def test_a_groups_prompt_is_read_once(tmp_path):
    data = runs.datasets.Dataset.from_list([{"prompt": " ".join(runs.WORDS[5:42])}] * 2)
    script = Script("GRPO").with_options(max_steps=1)
    trainer = runs.trainer_for(script, "whole", runs.sources(), tmp_path, rollout_func=None, train_dataset=data)
    local.why_not_batched(trainer.model)
    with counting(FlatRunner, "run") as passes:
        trainer.train()
    assert 37 <= sum(len(chunk.tokens) for call in passes.call_args_list for chunk in call.args[1]) <= 37 + 4 * 5


@pytest.mark.slow
def test_what_the_engine_cannot_do_goes_on_as_in_trl_and_is_said_once(tmp_path):
    beams = GREEDY.with_options(generation_kwargs={"num_beams": 2, "do_sample": False})
    _, completions, (notice,), _ = trained(beams, "whole", runs.sources(), tmp_path)
    assert "num_beams=2" in notice and completions == trained(beams, None, runs.sources(), tmp_path)[1]
    *_, (notice,), passes = trained(GREEDY, "whole", runs.sources(), tmp_path, rollout_func=runs.scripted_completions)
    assert "rollout_func is set" in notice and not passes
    with mock.patch.dict(os.environ, OSLO_ROLLOUTS="vllm"), pytest.raises(ValueError, match="OSLO_ROLLOUTS must be"):
        trained(GREEDY, "whole", runs.sources(), tmp_path)


@pytest.mark.slow
def test_trl_corrects_for_a_sampler_that_reads_int8_weights(tmp_path):
    script = Script("GRPO").with_options(max_steps=2)
    assert not any(key.startswith("sampling/") for key in trained(script, "whole", runs.sources(), tmp_path)[0][0])
    model = runs.load(runs.sources() / "llama", "whole").fuse(weights="int8")
    with mock.patch.object(runs, "load", return_value=model):
        logs, *_ = trained(script, "whole", runs.sources(), tmp_path)
    for logged in logs:
        assert 1e-5 < logged["sampling/sampling_logp_difference/mean"] < 0.1


def native_steps(adapter, layout, source, folder, loading=()):
    script = Script("GRPO", adapter).with_options(max_steps=1, bf16=True, use_cpu=True)
    trainer = runs.trainer_for(script, layout, source, folder, loading, rollout_func=None)
    trainer.train()
    with native_calls() as calls, counting(FlatRunner, "run") as passes:
        trainer._generate(["w5 w6", "w7"] * 2)
    return calls, passes.call_count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("adapter", "layout", "fsdp"), [("config", Layout(2, 1), False), (None, Layout(1, 1, 2), True)], ids=str
)
def test_with_trls_defaults_each_token_takes_the_native_step_of_the_whole_model(ranks, tmp_path, adapter, layout, fsdp):
    for calls, passes in ranks.run(2, native_steps, adapter, layout, runs.sources(), tmp_path, {"fsdp": fsdp}):
        assert passes >= 5 and calls == ["logits"] * passes


def gathers_of_a_rollout(source, folder):
    counts = []
    for length in (2, 2, 6):  # the first also runs the probes
        script = GREEDY.with_options(max_completion_length=length, generation_kwargs={"min_new_tokens": length})
        if not counts:
            trainer = runs.trainer_for(script, Layout(1, 1, 2), source, folder, {"fsdp": True}, rollout_func=None)
        trainer.generation_config.update(max_new_tokens=length, min_new_tokens=length)
        with counting(_AllGather, "__call__") as gathers:
            trainer._generate(["w5 w6", "w7"])
        counts.append(gathers.call_count)
    return counts[1:]


@pytest.mark.slow
def test_fsdp_gathers_each_weight_once_for_a_rollout(ranks, tmp_path):
    assert ranks.run(2, gathers_of_a_rollout, runs.sources(), tmp_path) == [[3, 3]] * 2  # two blocks, and the rest


def with_environments(layout, source, folder, loading=(), fits=True, rollouts="engine"):
    """The logs, and how often this rank has used an environment. Answers ask for a tool by their first token."""
    uses = Counter()

    class Game:
        def reset(self, prompt, **_):
            uses["reset"] += 1
            self.score = 0
            return f" w{5 + len(prompt[0]['content'])}"

        def play(self, move: int) -> str:
            """Makes a move.

            Args:
                move: Any number.
            """
            uses["play"] += 1
            self.score += move
            return f"w{5 + self.score % 7}"

        def get_reward(self):
            return self.score / 10

    def parse_response(ids, **_):
        call = {"type": "function", "function": {"name": "play", "arguments": {"move": ids[0]}}}
        return {"role": "assistant", "content": "w5", **({"tool_calls": [call]} if ids[0] % 2 else {})}

    def reward(environments, log_metric, **_):
        log_metric("moves", sum(one.score for one in environments) / len(environments))
        return [one.score % 3 for one in environments]

    tokenizer = runs.tokenizer()
    vars(tokenizer).update(chat_template=TOOL_TEMPLATE, response_template={}, parse_response=parse_response)
    script = GREEDY.with_options(max_steps=3, max_completion_length=20, generation_kwargs={"max_new_tokens": 2})
    with (
        mock.patch.object(runs, "tokenizer", return_value=tokenizer),
        mock.patch.object(local, "_WEIGHTS_SHARE", local._WEIGHTS_SHARE * fits),
        mock.patch.dict(os.environ, OSLO_ROLLOUTS=rollouts),
    ):
        logs, *_ = trained(script, layout, source, folder, loading, environment_factory=Game, reward_funcs=reward)
    return without_times(logs), uses


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (Layout(2, 1), ()),
        slow(Layout(1, 2, 2), ({"fsdp": True},)),
        (Layout(1, 1, 2), ({"fsdp": True}, False)),
        slow(Layout(1, 1, 2), ({"fsdp": True}, True, "generate")),
    ],
    ids=["tensor ranks", "stages under FSDP2", "weights that do not fit", "generate under FSDP2"],
)
def test_a_replica_uses_its_environments_once_and_its_ranks_log_what_trl_does(ranks, tmp_path, layout, options):
    logs, uses = with_environments(None, runs.sources(), tmp_path)
    assert len({logged["tools/call_frequency"] for logged in logs}) > 1
    results = ranks.run(layout.size, with_environments, layout, runs.sources(), tmp_path, *options)
    runs.assert_close([own_logs for own_logs, _ in results], [logs] * layout.size)
    assert sum((own_uses for _, own_uses in results), Counter()) == uses


def test_the_same_step_draws_the_same_rollouts_whatever_the_generators_hold(tmp_path):
    def rollouts(step, seed):
        trainer = runs.trainer_for(Script("GRPO"), "whole", runs.sources(), tmp_path, rollout_func=None)
        trainer.state.global_step = step
        torch.manual_seed(seed)
        return trainer._generate(["w5 w6"] * 4)[1]

    first = rollouts(step=3, seed=0)
    assert len(set(map(tuple, first))) > 1 and first == rollouts(step=3, seed=1) != rollouts(step=4, seed=0)
