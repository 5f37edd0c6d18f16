"""Muon on slices, against torch.optim.Muon and AdamW on plain transformers."""

import statistics

import pytest
import torch

import oslo
from oslo.distributed.shard import local_shards
from oslo.optim import muon
from oslo.parallel.data.choice import engine_of, replicate
from oslo.training import Muon, TrainConfig
from tests.integrations import runs
from tests.support import models
from tests.support.compare import assert_same, error_from, weights
from tests.support.models import Layout
from tests.support.training import StopAfter, slow, trainer_for, zero

LLAMA, GPT2 = "LlamaForCausalLM", "GPT2LMHeadModel"
RATE, DECAY = 0.01, 0.1


def torchs_optimizers(model, rule="match_rms_adamw"):
    named = dict(model.named_parameters())
    hidden = [value for name, value in named.items() if value.ndim == 2 and any(map(str.isdecimal, name.split(".")))]
    others = [value for value in named.values() if value not in {*hidden}]
    groups = [
        {"params": [value for value in others if value.ndim > 1], "weight_decay": DECAY},
        {"params": [value for value in others if value.ndim < 2], "weight_decay": 0},
    ]
    return [torch.optim.Muon(hidden, RATE, DECAY, adjust_lr_fn=rule), torch.optim.AdamW(groups, RATE)]


def given_gradient(name, shape, step):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(name.encode()) + 1000 * step))


def after_given_gradients(name, layout, fsdp, rule):
    """Also returns how many matrices this rank orthogonalised in a step."""
    model = models.sharded(name, layout, fsdp=fsdp)
    optimizer, calls = Muon(model, RATE, DECAY, adjust_lr_fn=rule), []
    with pytest.MonkeyPatch.context() as patch:
        original = muon.orthogonalize
        patch.setattr(muon, "orthogonalize", lambda whole, steps: calls.append(1) or original(whole, steps))
        for step in range(3):
            for parameter, shard in local_shards(model).items():
                parameter.grad = torch.zeros_like(parameter)
                own = engine_of(model).stored_value(parameter.grad)
                shard.take(given_gradient(shard.name, shard.shape, step), own)
            optimizer.step()
    return weights(model), len(calls) // 3


@pytest.mark.parametrize(
    ("name", "layout", "fsdp", "rule"),
    [
        (GPT2, Layout(2, 2), {}, "original"),
        (LLAMA, Layout(2, 1, 2), {"fsdp": True}, "match_rms_adamw"),
        (LLAMA, Layout(4, 1), {}, "original"),  # ranks share a KV head
        slow(LLAMA, Layout(2, 1, context=2), {"fsdp": True}, "original"),
        slow(GPT2, Layout(1, 2, 2), {}, "match_rms_adamw"),
        slow(LLAMA, Layout(1, 1, 4), {"fsdp": True, "fsdp_shard_size": 2}, "original"),
    ],
    ids=str,
)
def test_the_update_is_torchs_and_each_matrix_is_computed_on_one_rank(ranks, name, layout, fsdp, rule):
    model = models.plain(name)
    optimizers = torchs_optimizers(model, rule)
    for step in range(3):
        for key, parameter in model.named_parameters():
            parameter.grad = given_gradient(key, parameter.shape, step)
        for optimizer in optimizers:
            optimizer.step()
    results, counts = zip(*ranks.run(layout.size, after_given_gradients, name, layout, fsdp, rule), strict=True)
    assert_same(results, weights(model), 1e-6)
    assert sum(counts) == len(optimizers[0].param_groups[0]["params"])
    assert max(counts) <= 2 * sum(counts) / layout.size


def trained(layout, seed, order=slice(None)):
    model = models.sharded(LLAMA, layout).train()
    optimizers = torchs_optimizers(model) if layout is None else [Muon(model, RATE, DECAY)]
    for step in range(10):
        batch = models.rows_of(models.labelled(LLAMA, seed=100 * seed + step), order)
        if layout is None:
            model(**batch).loss.backward()
        else:
            oslo.forward_backward(replicate(model).module, **batch)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return weights(model).values


def distance(results, expected):
    """The norm of the difference between two whole models."""
    total = 0
    for name, (shard, value) in (item for result in results for item in result.items()):
        if shard is None or shard.is_primary:
            whole = expected[name][1]
            total += (value - (whole if shard is None else shard.take(whole, torch.empty_like(value)))).square().sum()
    return float(total.sqrt())


@pytest.mark.slow
def test_two_by_two_is_no_further_from_one_process_than_twice_a_reordering_of_its_rows(ranks):
    """Now and then a batch magnifies rounding tenfold, in either run. So the median of three sets of data decides."""
    ratios = []
    for seed in range(3):
        expected = trained(None, seed)
        reordered = distance([trained(None, seed, [6, 5, 4, 3, 2, 1, 0])], expected)
        ratios.append(distance(ranks.run(4, trained, Layout(2, 2), seed), expected) / reordered)
    print("At 2x2, over the effect of reordering:", ratios)
    assert statistics.median(ratios) <= 2


def run_of_trainer(layout, folder, stop=None, resume=None):
    values = {"optimizer": "muon", "fsdp": True, "max_steps": 4, "save_per_n_steps": 2, "weight_decay": DECAY}
    arguments = {"callbacks": [StopAfter(stop)]}
    trainer = trainer_for(layout, folder, LLAMA, arguments=arguments, learning_rate=RATE, **values)
    trainer.train(resume)
    assert isinstance(trainer.optimizer, Muon)
    return {name: value for name, (_, value) in weights(trainer.model).values.items()}


@pytest.mark.slow
def test_the_trainer_resumes_it_exactly(ranks, tmp_path):
    layout = Layout(2, 1, 2)
    whole = ranks.run(4, run_of_trainer, layout, tmp_path / "whole")
    ranks.run(4, run_of_trainer, layout, tmp_path / "parts", stop=2)
    torch.testing.assert_close(
        ranks.run(4, run_of_trainer, layout, tmp_path / "parts", resume=True), whole, rtol=0, atol=0
    )


def losses_of_drop_in(layout, folder):
    script = runs.Script(lora=True).with_arguments(max_steps=3, save_strategy="steps", save_steps=2)
    trainer = runs.trainer_for(script, layout, folder)
    trainer.optimizer = Muon(trainer.model, RATE)
    trainer.train()
    return torch.tensor([logged["loss"] for logged in trainer.state.log_history[:3]])


@pytest.mark.slow
def test_the_drop_in_trainer_takes_it_for_an_adapter(ranks, tmp_path):
    (expected,) = ranks.run(1, losses_of_drop_in, Layout(1, 1), tmp_path / "alone")
    assert_same(ranks.run(4, losses_of_drop_in, Layout(2, 1, 2), tmp_path / "sharded"), expected, 1e-3)


def test_mistakes_are_refused():
    model = models.plain(LLAMA)
    assert "not its parameters" in error_from(Muon, model.parameters())
    assert "momentum and betas" in error_from(Muon, model, momentum=1)
    assert "DeepSpeed flattens" in error_from(TrainConfig, optimizer="muon", ds_config=zero(1))
