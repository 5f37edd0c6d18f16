"""Weights that are loaded after `deepspeed.initialize` outlast the next step."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import oslo
from oslo.parallel.data import deepspeed_setup
from oslo.training import TrainConfig, Trainer
from tests.support import models
from tests.support.compare import assert_same, weights
from tests.support.engines import ACCUMULATED, Recipe, deepspeed_engine
from tests.support.models import Layout
from tests.support.training import TINY, records, train_command, zero


def started(recipe, layout):
    model = models.sharded(recipe.name, layout, **TINY).train()
    return model, deepspeed_engine(model, recipe)


def step_at_rate_zero(engine, recipe):
    for group in engine.optimizer.param_groups:
        group["lr"] = 0.0
    for part in range(ACCUMULATED):
        oslo.forward_backward(engine, **recipe.batch(0, part, 0))
        engine.step()
    assert engine.was_step_applied()


def loaded_and_stepped(recipe, layout):
    model, engine = started(recipe, layout)
    loaded = {name: value / 2 for name, value in model.state_dict().items()}
    model.load_state_dict(loaded)
    step_at_rate_zero(engine, recipe)
    return model.state_dict(), loaded


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [
        (Recipe("zero0", dtype=torch.bfloat16), Layout(1, 1)),
        (Recipe("zero2", dtype=torch.bfloat16), Layout(1, 1, 2)),
        (Recipe("zero1"), Layout(2, 1)),
    ],
    ids=str,
)
def test_a_step_keeps_what_load_state_dict_loaded(ranks, recipe, layout):
    for after, loaded in ranks.run(layout.size, loaded_and_stepped, recipe, layout):
        assert_same([after], loaded, 0)


def loaded_under_zero_3(folder, loading_ranks):
    """Returns the loaded weights and those after a step, twice. The second step follows a checkpoint."""
    import deepspeed

    recipe = Recipe("zero3", dtype=torch.bfloat16)
    model, engine = started(recipe, Layout(1, 1, 2))

    def halve():
        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
            loaded = {name: value.detach() / 2 for name, value in model.named_parameters()}
            if dist.get_rank() in loading_ranks:
                model.load_state_dict(loaded, strict=False)
        return loaded

    def stepped():
        step_at_rate_zero(engine, recipe)
        return {name: value for name, (_, value) in weights(model).values.items()}

    pairs = [(halve(), stepped())]
    loaded = halve()
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    return [*pairs, (loaded, stepped())]


@pytest.mark.parametrize("loading_ranks", [(0, 1), (0,)], ids=["on every rank", "on the modifier"])
def test_so_does_one_under_zero_3(ranks, tmp_path, loading_ranks):
    for pairs in ranks.run(2, loaded_under_zero_3, tmp_path, loading_ranks):
        for loaded, after in pairs:
            assert_same([after], loaded, 0)


def changed_in_place(recipe):
    model, engine = started(recipe, Layout(1, 1, 2))
    with torch.no_grad():
        model.transformer.wpe.weight.fill_(0.25)
    step_at_rate_zero(engine, recipe)
    return model.transformer.wpe.weight.unique().tolist()


def test_a_step_keeps_a_change_in_place_too(ranks):
    assert ranks.run(2, changed_in_place, Recipe("zero2", dtype=torch.bfloat16)) == [[0.25]] * 2


def trained_under_zero_3(folder, out, model_args):
    config = TrainConfig.from_file(folder / "run.yaml")
    config.model_args = model_args
    config.ds_config = zero(3)
    config.output_dir = str(folder / out)
    with mock.patch.object(deepspeed_setup, "_partition", wraps=deepspeed_setup._partition) as partition:
        trainer = Trainer(config.build_model(), config, records())
    trainer.train()
    trainer.save_model()
    return partition.call_count


def test_zero_3_partitions_weights_that_were_loaded_to_the_host_before_the_engine_moves_them(ranks, tmp_path):
    train_command(tmp_path)
    assert ranks.run(2, trained_under_zero_3, tmp_path, "device", {}) == [0, 0]
    assert ranks.run(2, trained_under_zero_3, tmp_path, "host", {"device_map": "cpu"}) == [1, 1]
    assert_same([load_file(tmp_path / "host/model.safetensors")], load_file(tmp_path / "device/model.safetensors"), 0)
