"""One rank's `state_dict()` is never saved as the model. It still loads, and the engines still save it."""

import copy
import pickle

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import oslo
from tests.support import models
from tests.support.compare import assert_same, error_from, weights
from tests.support.engines import Recipe, deepspeed_engine
from tests.support.models import Layout

NAME = "Qwen3MoeForCausalLM"
FSDP = {"fsdp": True}
SPLITS = {
    "tensor ranks": (Layout(2, 1), None),
    "stages": (Layout(1, 2), None),
    "expert ranks": (Layout(1, 1, 2, expert=2), None),
    "fsdp": (Layout(1, 1, 2), FSDP),
    "fsdp and stages": (Layout(1, 2), FSDP),
}


def failed_saves(state, path):
    return [
        error_from(torch.save, state, path),
        error_from(torch.save, {"model": {name: value.detach().cpu().half() for name, value in state.items()}}, path),
        error_from(torch.save, copy.deepcopy(state), path),
        error_from(pickle.dumps, state),
        error_from(save_file, {name: value.contiguous() for name, value in state.items()}, path),
    ]


def saved_and_reloaded(split, folder):
    layout, fsdp = SPLITS[split]
    model = models.sharded(NAME, layout, fsdp=fsdp)
    path = folder / str(dist.get_rank())
    errors = failed_saves(model.state_dict(), path) + failed_saves(model.model.state_dict(), path)

    classes = list(map(type, model.parameters()))
    kept = copy.deepcopy(model.state_dict())
    model.load_state_dict({name: 2 * value for name, value in kept.items()})
    model.load_state_dict(kept)
    model.load_state_dict(model.state_dict(), assign=True)
    assert list(map(type, model.parameters())) == classes
    reloaded = weights(model)

    adapted = oslo.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    errors += failed_saves(adapted.state_dict(), path)
    if model._is_sharded:  # peft joins FSDP2's rows
        errors += failed_saves(peft.get_peft_model_state_dict(adapted), path)
    return errors, reloaded


@pytest.mark.parametrize("split", SPLITS)
def test_saving_a_part_of_the_model_names_save_pretrained(ranks, tmp_path, split):
    errors, reloaded = zip(*ranks.run(2, saved_and_reloaded, split, tmp_path), strict=True)
    assert not [error for of_rank in errors for error in of_rank if "save_pretrained" not in error]
    assert_same(reloaded, weights(models.plain(NAME)), 0)


def saved_whole(folder):
    path = folder / str(dist.get_rank())
    options = StateDictOptions(full_state_dict=True)
    gathered = get_model_state_dict(models.sharded(NAME, Layout(1, 1, 2), fsdp=FSDP), options=options)
    loaded = []
    for state in (models.sharded(NAME, Layout(1, 1, context=2)).state_dict(), gathered):
        torch.save(state, path)
        loaded.append(torch.load(path))
    return loaded


def test_a_rank_that_has_the_whole_model_may_save_it(ranks, tmp_path):
    assert_same(ranks.run(2, saved_whole, tmp_path), [models.plain(NAME).state_dict()] * 2, 0)


def zero_out(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()


def through_torchs_checkpoint(split, folder):
    layout, fsdp = SPLITS[split]
    model = models.sharded(NAME, layout, fsdp=fsdp)
    try:
        dcp.save(model.state_dict(), checkpoint_id=folder)
    except dcp.CheckpointException as error:
        return str(error)
    zero_out(model)
    state = model.state_dict()
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state)
    return weights(model)


def test_torchs_distributed_checkpoint_works_wherever_it_keeps_every_weight(ranks, tmp_path):
    results = {split: ranks.run(2, through_torchs_checkpoint, split, tmp_path / split) for split in SPLITS}
    for split in ("stages", "fsdp", "fsdp and stages"):
        assert_same(results[split], weights(models.plain(NAME)), 0)
    assert all("save_pretrained" in error for error in results["tensor ranks"] + results["expert ranks"])


def through_deepspeeds_checkpoint(recipe, layout, folder):
    model = models.sharded(recipe.name, layout)
    engine = deepspeed_engine(model, recipe)
    error = error_from(torch.save, engine.state_dict(), folder / str(dist.get_rank()))
    engine.save_checkpoint(folder)
    zero_out(model)
    engine.load_checkpoint(folder)
    return error, weights(model)


@pytest.mark.parametrize(
    ("recipe", "layout"), [(Recipe("zero1"), Layout(2, 1)), (Recipe("zero3"), Layout(1, 1, 2))], ids=str
)
def test_deepspeeds_checkpoint_works(ranks, tmp_path, recipe, layout):
    errors, loaded = zip(*ranks.run(2, through_deepspeeds_checkpoint, recipe, layout, tmp_path), strict=True)
    assert all("save_pretrained" in error for error in errors), errors
    assert_same(loaded, weights(models.plain(recipe.name)), 0)
