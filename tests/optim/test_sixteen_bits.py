"""16-bit weights get the update that fp32 weights would, in expectation, and their copies stay equal."""

import functools

import peft
import pytest
import torch
import transformers

import oslo
from oslo.distributed.shard import local_shards
from oslo.parallel.data.choice import engine_of
from oslo.training import Lomo, Muon, TrainConfig, Trainer
from oslo.training.data.loader import pad
from tests.support import models
from tests.support.compare import error_from
from tests.support.models import Layout
from tests.support.training import GLOBAL_BATCH, StopAfter, config_for, records, slow, zero

LLAMA = "LlamaForCausalLM"
STEPS = 4


def start(dtype=torch.bfloat16, **sizes):
    return models.plain(LLAMA, tie_word_embeddings=True, **sizes).to(dtype).train()


def flat(model):
    return torch.cat([parameter.detach().float().flatten() for parameter in model.parameters()])


def share_kept(change, expected):
    """How far the weights went in the expected direction, as a share of the way."""
    return float(change.double() @ expected.double() / expected.double().square().sum())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_rounding_is_unbiased_and_picks_a_neighbour(dtype, monkeypatch):
    from oslo.optim import rounding

    monkeypatch.setattr(rounding, "_CHUNK", 30_001)
    gap = torch.finfo(dtype).eps
    weights = torch.tensor([1.5, -1.5, 1.0, 1.5], dtype=dtype).repeat(200_000, 1)
    change = torch.tensor([gap / 50, gap / 4, -gap / 8, 0.0]).expand_as(weights)
    before = weights.double()
    rounding.add_(weights, change, 1.0, seed=0)
    moved = weights.double() - before
    assert moved.mean(0).tolist() == pytest.approx(change[0].tolist(), rel=0.05)
    assert [column.unique().tolist() for column in moved.t()] == [[0, gap], [0, gap], [-gap / 2, 0], [0]]

    not_numbers = torch.tensor([2**31 - 1, -1], dtype=torch.int32).view(torch.float32)
    weights = torch.ones(2, dtype=dtype)
    rounding.add_(weights, not_numbers, 1.0, seed=0)
    assert not weights.isfinite().any()


REFERENCES = {
    "lomo": torch.optim.SGD,
    "sgd": torch.optim.SGD,
    "adamw": functools.partial(torch.optim.AdamW, weight_decay=0.0),
    "adalomo": functools.partial(transformers.Adafactor, relative_step=False),
}
WIDE = {"hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 2}


def change_by_the_trainer(folder, optimizer, rate):
    model = start(**WIDE)
    values = {"optimizer": optimizer, "learning_rate": rate, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    config = config_for(Layout(1, 1), folder, 1, max_steps=STEPS, **values)
    before = flat(model)
    Trainer(model, config, records(GLOBAL_BATCH)).train()
    return flat(model) - before


@pytest.mark.parametrize(
    ("optimizer", "rate"), [("lomo", 2e-5), ("sgd", 2e-5), ("adalomo", 2e-5), ("adamw", 1e-5), ("muon", 2e-5)]
)
def test_small_updates_of_bf16_weights_add_up_to_those_of_fp32(ranks, tmp_path, optimizer, rate):
    model = start(**WIDE).float()
    before = flat(model)
    reference = Muon(model, rate) if optimizer == "muon" else REFERENCES[optimizer](model.parameters(), lr=rate)
    for _ in range(STEPS):
        model(**pad(records(GLOBAL_BATCH))).loss.backward()
        reference.step()
        reference.zero_grad()
    (change,) = ranks.run(1, change_by_the_trainer, tmp_path, optimizer, rate)
    assert share_kept(change, flat(model) - before) == pytest.approx(1, abs=0.15)


def held_after_training(layout, folder, values, stop=None, resume=None):
    """This rank's weights, by their name and the ranges that it holds."""
    model = oslo.parallelize(start(), **layout.arguments, fsdp=values.get("fsdp", False))
    config = config_for(layout, folder, 1, max_steps=STEPS, learning_rate=1e-3, save_per_n_steps=2, **values)
    Trainer(model, config, records(), callbacks=[StopAfter(stop)]).train(resume)
    read = engine_of(model).gathered_value
    return {(shard.name, str(shard.ranges_by_dim())): read(value) for value, shard in local_shards(model).items()}


@pytest.mark.parametrize(
    ("layout", "values"),
    [
        (Layout(2, 1), {"optimizer": "lomo"}),
        (Layout(1, 1, 2), {"optimizer": "adalomo"}),
        (Layout(1, 2), {"weight_decay": 0.1}),
        slow(Layout(2, 1), {"optimizer": "muon"}),
        slow(Layout(1, 1, 2), {"fsdp": True}),
        slow(Layout(1, 1, 2), {"optimizer": "lomo", "ds_config": zero(3)}),
    ],
    ids=["tensor ranks", "replicas", "a tied weight on two stages", "Muon", "FSDP2", "ZeRO 3"],
)
def test_copies_stay_equal_and_a_resumed_run_rounds_alike(ranks, tmp_path, layout, values):
    first, second = ranks.run(2, held_after_training, layout, tmp_path / "whole", values)
    copies = first.keys() & second.keys()
    assert (copies or values.get("fsdp")) and all(torch.equal(first[key], second[key]) for key in copies)
    resumed, _ = ranks.run(
        2, held_after_training, layout, tmp_path / "resumed", values, None, tmp_path / "whole/checkpoint-2"
    )
    assert all(torch.equal(first[key], resumed[key]) for key in first)


def change_of_a_saved_module(folder):
    model = oslo.parallelize(models.plain(LLAMA, **WIDE).bfloat16())
    model = oslo.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    (head,) = (value for name, value in model.named_parameters() if "lm_head" in name and value.requires_grad)
    before = head.detach().float()
    Trainer(model, config_for(Layout(1, 1), folder, 1, max_steps=1, learning_rate=3e-5), records()).train()
    return float((head.detach().float() - before).abs().mean())


def test_a_module_beside_an_adapter_moves_by_the_rate_in_adams_first_step(ranks, tmp_path):
    assert ranks.run(1, change_of_a_saved_module, tmp_path)[0] == pytest.approx(3e-5, rel=0.15)


def refusal(options, values):
    model = start()
    return error_from(Trainer, model, TrainConfig(**values), optimizer=Lomo(model, **options))


@pytest.mark.parametrize(
    ("options", "values", "words"),
    [
        ({"clip_grad_norm": 5.0}, {"max_grad_norm": 1.0}, "clip_grad_norm=5.0, and the config clips at 1.0"),
        ({}, {"ds_config": {"scheduler": {"type": "WarmupLR"}}}, "cannot use the scheduler in ds_config"),
    ],
    ids=["two norms", "DeepSpeed's scheduler"],
)
def test_a_setting_that_lomo_would_ignore_is_refused(ranks, options, values, words):
    assert words in ranks.run(1, refusal, options, values)[0]


def refusal_of_fp16():
    return error_from(Trainer, start(torch.float16), TrainConfig(precision="fp16"))


def test_loss_scaling_is_refused_for_weights_that_are_in_fp16(ranks):
    assert "embed_tokens.weight is trained in fp16" in ranks.run(1, refusal_of_fp16)[0]


def after_a_bad_gradient(folder):
    model = start()
    trainer = Trainer(model, config_for(Layout(1, 1), folder, 1, learning_rate=4e-5), records())
    model.model.norm.weight.register_hook(lambda grad: grad * torch.nan)
    before = flat(model)
    return error_from(trainer.train), torch.equal(flat(model), before)


def test_a_gradient_that_is_not_finite_changes_no_weight(ranks, tmp_path):
    ((error, is_unchanged),) = ranks.run(1, after_a_bad_gradient, tmp_path)
    assert "A gradient is not finite" in error and is_unchanged
