"""Bad input gets an error that names the cause and the way out, on every rank."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import oslo
from oslo.families import verified
from tests.support import models
from tests.support.compare import error_from
from tests.support.models import Layout

NAME = "GPT2LMHeadModel"


def build(**layout):
    return oslo.GPT2LMHeadModel.from_config_with_parallel(models.config_for(NAME), **layout)


def test_too_few_processes():
    with pytest.raises(ValueError, match=r"multiple of 4 processes, but 1 is running.*torchrun --nproc-per-node 4"):
        build(tensor_parallel_size=2, pipeline_parallel_size=2)
    assert not dist.is_initialized()


def test_a_process_count_that_does_not_divide(ranks):
    errors = ranks.run(3, error_from, build, tensor_parallel_size=2)
    assert all("multiple of 2 processes, but 3 are running" in error for error in errors), errors


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"pipeline_parallel_size": 5}, "more than the model's 4 blocks.*Use at most 4"),
        ({"tensor_parallel_size": 4}, "more than the model's 3 attention heads.*Use at most 3"),
        ({"pipeline_parallel_size": 2, "pipeline_split": [1, 2]}, "add up to the model's 4"),
        ({"pipeline_parallel_size": 2, "pipeline_split": [0, 4]}, "at least one block"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be a whole number"),
        ({"micro_batch_size": "2"}, "micro_batch_size must be a whole number"),
        ({"timeout": -1}, "timeout must be a positive number"),
    ],
    ids=str,
)
def test_a_layout_that_does_not_fit(layout, message):
    with pytest.raises(ValueError, match=message):
        build(**layout)


def test_a_config_that_cannot_be_sharded_is_refused_however_it_is_loaded(tmp_path):
    config = transformers.MambaConfig(vocab_size=11, hidden_size=32, num_hidden_layers=2)  # the sweep's switches
    config.save_pretrained(tmp_path)
    attempts = [
        lambda: oslo.AutoModelForCausalLM.from_pretrained_with_parallel(tmp_path, tensor_parallel_size=2),
        lambda: oslo.AutoModelForCausalLM.from_config_with_parallel(config, tensor_parallel_size=2),
        lambda: oslo.parallelize(transformers.MambaModel(config), tensor_parallel_size=2),
    ]
    failed = verified.results()["mamba"] | {"refused": {"tensor": "its loss would differ"}}
    for attempt in attempts:
        with (
            mock.patch.dict(verified.results(), mamba=failed),
            pytest.raises(ValueError, match="type mamba cannot be split over tensor ranks: its loss would differ"),
        ):
            attempt()


def test_a_class_of_another_family():
    with pytest.raises(ValueError, match="LlamaModel cannot load a model of type 'gpt2'"):
        oslo.LlamaModel.from_config_with_parallel(models.config_for(NAME))


def changed(**changes):
    return {**models.labelled(NAME), **changes}


CALLS = {
    "given different batches": lambda model: model(**models.labelled(NAME, seed=dist.get_rank())),
    "input_ids contains 101": lambda model: model(**changed(input_ids=torch.full((7, 9), 101))),
    "labels contains 200": lambda model: model(**changed(labels=torch.full((7, 9), 200))),
    "the batch has 7 rows": lambda model: model(**changed(labels=torch.zeros(6, 9, dtype=torch.long))),
    "The batch is empty": lambda model: model(torch.zeros(0, 9, dtype=torch.long)),
    "output_attentions is not available": lambda model: model(**changed(output_attentions=True)),
    "output_hidden_states is not available": lambda model: model(**changed(output_hidden_states=True)),
    "index out of range": lambda model: model(torch.ones(1, 33, dtype=torch.long)),
    "pass resize_token_embeddings=N": lambda model: model.resize_token_embeddings(200),
    "parallel already": oslo.parallelize,
    "returned no loss": lambda model: oslo.forward_backward(model, **models.tokens()),
}


def bad_call(message):
    model = models.sharded(NAME, Layout(2, 2)).train()
    error = error_from(CALLS[message], model)
    return error, oslo.forward_backward(model, **models.labelled(NAME))


@pytest.mark.parametrize("message", CALLS)
def test_a_bad_call_fails_on_every_rank_and_leaves_the_model_usable(ranks, message):
    expected = models.plain(NAME)(**models.labelled(NAME)).loss.detach()
    for error, loss in ranks.run(4, bad_call, message):
        assert message in error
        torch.testing.assert_close(loss, expected)
