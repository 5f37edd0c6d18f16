"""GRPO with completions that the sharded model samples."""

import copy
import os
import pickle
import pickletools
from pathlib import Path
from unittest import mock

import pytest
import torch
import trl

import oslo.trl
from tests.integrations.trl import runs
from tests.integrations.trl.runs import Script
from tests.support.models import Layout


def sampled(layout, source, folder, **loading):
    """This rank's replica, the completions that it rewarded, and the number that TRL logged for the last step."""
    seen = []

    def noisy_reward(completion_ids, **_):
        seen.append(completion_ids)
        torch.rand(torch.distributed.get_rank() + 1)  # which must not part the ranks' shuffles
        return [float(torch.rand(())) for _ in completion_ids]

    script = Script("GRPO", "config").with_options(max_steps=2, gradient_accumulation_steps=2)
    arguments = {"reward_funcs": noisy_reward, "rollout_func": None, "peft_config": runs.lora(lora_dropout=0.3)}
    trainer = runs.trainer_for(script, layout, source, folder, loading, **arguments)
    trainer.train()
    rewards = [logged["reward"] for logged in trainer.state.log_history[:2]]
    return trainer.model.mpu.data.rank, seen, rewards, len(trainer._logs["completion"])


@pytest.mark.parametrize(
    ("layout", "fsdp"),
    [(Layout(1, 2, 2), False), pytest.param(Layout(2, 1, 2), True, marks=pytest.mark.slow)],
    ids=str,
)
def test_the_ranks_of_a_replica_sample_alike_and_the_replicas_differently(ranks, tmp_path, layout, fsdp):
    results = ranks.run(layout.size, sampled, layout, runs.sources(), tmp_path, fsdp=fsdp)
    first, second = ([seen for replica, seen, _, _ in results if replica == index] for index in (0, 1))
    assert first[0] == first[1] != second[0] == second[1]
    assert [len(batch) for batch in first[0]] == [4, 4]
    assert [result[2:] for result in results] == [(results[0][2], 8)] * 4


def trained_on_own_samples(layout, source, folder):
    script = Script("GRPO").with_options(max_steps=3, per_device_train_batch_size=8)
    with mock.patch.dict(os.environ, OSLO_ROLLOUTS="generate"):
        trainer = runs.trainer_for(script, layout, source, folder, rollout_func=None)
    return runs.finish(trainer, folder)


@pytest.mark.slow
def test_with_generate_one_replica_samples_what_one_process_does(ranks, tmp_path):
    expected = trained_on_own_samples(None, runs.sources(), tmp_path / "stock")
    assert expected[0]["reward_std"] > 0
    runs.assert_close(ranks.run(4, trained_on_own_samples, Layout(2, 2), runs.sources(), tmp_path), [expected] * 4)


def config_among_four_processes(folder, **options):
    with mock.patch("oslo.distributed.startup.world_size", lambda: 4):
        return oslo.trl.GRPOConfig(str(folder), bf16=False, per_device_train_batch_size=2, **options)


def test_the_batch_sizes_follow_the_replicas(tmp_path):
    config = config_among_four_processes(tmp_path, generation_batch_size=4, num_generations=4)
    for replicas, steps in [(1, 2), (2, 1)]:
        config.divide_among(replicas)
        assert (config.generation_batch_size, config.steps_per_generation) == (4, steps)
    with pytest.raises(ValueError, match=r"divisible by the global batch size \(8\)"):
        copy.copy(config).divide_among(4)
    assert config.world_size == 1
    assert pickle.loads(pickle.dumps(config)).steps_per_generation == 1


def test_sizes_that_suit_no_layout_are_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="divisible by num_generations"):
        config_among_four_processes(tmp_path, num_generations=3)


def test_in_one_process_the_config_is_trls(tmp_path):
    options = {"bf16": False, "gradient_accumulation_steps": 3, "loss_type": "cispo", "scale_rewards": False}
    ours, stock = (library.GRPOConfig(str(tmp_path), **options) for library in (oslo.trl, trl))
    assert ours.to_dict() == stock.to_dict()


def test_the_arguments_in_an_older_checkpoint_open_and_are_saved_under_the_public_path():
    sample = Path(__file__).parents[1] / "samples" / "grpo-arguments-v1" / "training_args.bin"
    assert b"oslo.trainers.trl.grpo_config" in sample.read_bytes()
    config = torch.load(sample, weights_only=False)
    assert type(config) is oslo.trl.GRPOConfig
    assert (config.output_dir, config.beta, config.num_generations, config.generation_batch_size) == (
        "grpo",
        0.04,
        2,
        4,
    )
    config.divide_among(2)
    assert config.generation_batch_size == 8
    names = {value for code, value, _ in pickletools.genops(pickle.dumps(config, 2)) if code.name == "GLOBAL"}
    assert {name for name in names if name.startswith("oslo")} == {"oslo.trl GRPOConfig"}
