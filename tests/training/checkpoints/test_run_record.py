"""A resume applies each change to a run, or refuses it by name."""

import functools
import json
import random
import shutil

import peft
import pytest
import torch
from pydantic import create_model
from safetensors.torch import load_file
from torch.utils.data import ConcatDataset, Subset

import oslo
from oslo.checkpoint.merge import merge_folder
from oslo.training import DatasetForTraining, TrainConfig, Trainer
from oslo.training.data.loader import pad
from tests.support.commands import printed_by
from tests.support.compare import assert_same, error_from, weights
from tests.support.models import Layout
from tests.support.training import (
    TINY,
    StopAfter,
    config_for,
    records,
    refusal_of,
    tiny_model,
    tiny_trainer,
    train_command,
    write_records,
    zero,
)

ONE, REPLICAS = Layout(1, 1), Layout(1, 1, 2)
SGD = functools.partial(torch.optim.SGD, lr=0.3)


def with_frozen_embedding(layout, folder, seed, resume, values):
    model = tiny_model(seed, tie_word_embeddings=False)
    model.transformer.wte.requires_grad_(False)
    oslo.parallelize(model, **layout.arguments)
    config = config_for(layout, folder, max_steps=3, save_per_n_steps=2, **values)
    Trainer(model, config, records(), optimizer=SGD).train(resume)
    return weights(model).values


@pytest.mark.parametrize(
    ("layout", "values"),
    [
        (REPLICAS, {"ds_config": zero(2)}),
        (REPLICAS, {"ds_config": zero(3)}),
        pytest.param(Layout(2, 1, 2), {"ds_config": zero(3), "precision": "bf16"}, marks=pytest.mark.slow),
        pytest.param(Layout(1, 2, 2), {"ds_config": zero(1)}, marks=pytest.mark.slow),
        pytest.param(REPLICAS, {"ds_config": zero(0)}, marks=pytest.mark.slow),
    ],
    ids=["ZeRO 2", "ZeRO 3", "ZeRO 3, bf16, tensor ranks", "ZeRO 1, stages", "no ZeRO"],
)
def test_frozen_weights_are_restored_into_a_differently_seeded_model(ranks, tmp_path, layout, values):
    whole = ranks.run(layout.size, with_frozen_embedding, layout, tmp_path, 0, None, values)
    resumed = ranks.run(layout.size, with_frozen_embedding, layout, tmp_path, 1, True, values)
    assert_same([resumed], whole, 0)


@pytest.mark.parametrize("peft_type", ["ALL", "LoRA"])
def test_other_data_or_another_base_model_is_refused_but_files_may_move(ranks, tmp_path, peft_type):
    command = [*train_command(tmp_path), "--peft-type", peft_type, "--save-per-n-steps", 3]
    ranks.run(1, printed_by, command)
    result = load_file(next(tmp_path.glob("out/*.safetensors")))

    tiny_model(seed=1).save_pretrained(tmp_path / "other")
    for flags, words in [
        (["--data", write_records(tmp_path / "other.jsonl", seed=1)], "other training data (data="),
        (["--max-seq-len", 8], "other training data (max_seq_len=None, not 8)"),
        (["--packing"], "packing=False, not True"),
        (["--model", tmp_path / "other"], "another base model"),
        (["--model-args", '{"layer_norm_epsilon": 0.1}'], "the model's layer_norm_epsilon=1e-05, not 0.1"),
    ]:
        assert words in ranks.run(1, refusal_of, [*command, "--resume", *flags])[0]

    moved = ["--model", (tmp_path / "model").rename(tmp_path / "moved")]
    moved += ["--data", (tmp_path / "data.jsonl").rename(tmp_path / "moved.jsonl")]
    assert "Resuming" in ranks.run(1, printed_by, [*command, "--resume", *moved])[0]
    assert_same([load_file(next(tmp_path.glob("out/*.safetensors")))], result, 0)

    own_checkpoint = ["--model" if peft_type == "ALL" else "--adapter", tmp_path / "out/checkpoint-3"]
    assert "Resuming" in ranks.run(1, printed_by, [*command, "--resume", *moved, *own_checkpoint])[0]

    shutil.copy(tmp_path / "other/model.safetensors", tmp_path / "moved")
    assert "another base model" in ranks.run(1, refusal_of, [*command, "--resume", *moved])[0]


def test_an_adapters_base_is_known_in_another_precision(ranks, tmp_path):
    command = [*train_command(tmp_path), "--peft-type", "LoRA", "--save-per-n-steps", 3]
    ranks.run(1, printed_by, command)
    assert "Resuming" in ranks.run(1, printed_by, [*command, "--resume", "--precision", "bf16"])[0]


def test_a_packed_run_resumes_with_its_own_data_only(ranks, tmp_path):
    command = [*train_command(tmp_path), "--packing", "--save-per-n-steps", 3]
    ranks.run(1, printed_by, command)
    assert "Resuming" in ranks.run(1, printed_by, [*command, "--resume"])[0]
    write_records(tmp_path / "data.jsonl", seed=1)
    assert "other training data" in ranks.run(1, refusal_of, [*command, "--resume"])[0]


def train(layout, folder, resume=None, stop=None, **values):
    trainer = tiny_trainer(layout, folder, **{"save_per_n_steps": 2, **values})
    trainer.callbacks.append(StopAfter(stop))
    state = trainer.train(resume)
    return state, weights(trainer.model).values


def forget_record(checkpoint):
    """Makes it like one from before checkpoints knew their run."""
    stored = json.loads((checkpoint / "oslo_trainer.json").read_text())
    old = {key: value for key, value in stored.items() if key not in ("record", "checksums")}
    (checkpoint / "oslo_trainer.json").write_text(json.dumps(old))
    (path,) = checkpoint.glob("*/ranks.pt")
    torch.save([{key: entry[key] for key in ("groups", "scheduler", "scaler")} for entry in torch.load(path)], path)


def two_steps_by_hand(checkpoint, rate, max_norm):
    """Steps 3 and 4 of SGD on a linear schedule, by plain transformers."""
    merge_folder(checkpoint, checkpoint.with_name("merged"))
    model = type(tiny_model()).from_pretrained(checkpoint.with_name("merged")).train()
    for rows, factor in ((records()[16:], 2 / 4), (records()[:8], 1 / 4)):
        model.zero_grad()
        model(**pad(rows)).loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm) > max_norm
        SGD(model.parameters(), lr=rate * factor).step()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("layout", "ds_config", "is_old"),
    [
        (ONE, None, False),
        (ONE, None, True),
        (REPLICAS, zero(2), False),
        pytest.param(REPLICAS, zero(3), False, marks=pytest.mark.slow),
        pytest.param(REPLICAS, zero(0), True, marks=pytest.mark.slow),
    ],
    ids=["torch", "old checkpoint", "ZeRO 2", "ZeRO 3", "no ZeRO"],
)
def test_a_new_learning_rate_and_clipping_apply(ranks, tmp_path, layout, ds_config, is_old):
    values = {"optimizer": "sgd", "shuffle": False, "ds_config": ds_config}
    ranks.run(layout.size, train, layout, tmp_path, stop=2, learning_rate=0.1, **values)
    if is_old:
        forget_record(tmp_path / "checkpoint-2")
    changed = {"learning_rate": 2.0, "max_grad_norm": 0.05}
    state, result = ranks.run(layout.size, train, layout, tmp_path, True, **values, **changed)[0]
    assert [rate for _, rate in state.history["learning_rate"]] == pytest.approx([0.1, 0.075, 1.0, 0.5])
    expected = two_steps_by_hand(tmp_path / "checkpoint-2", 2.0, 0.05)
    assert_same([{name: value for name, (_, value) in result.items()}], expected)


def own(model, lr=0.01, betas=(0.9, 0.99), gamma=0.5):
    optimizer = torch.optim.AdamW(model.parameters(), lr, betas)
    return {"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma)}


def lora(**changes):
    return {"adapter": peft.LoraConfig(**{"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True, **changes})}


def one_token_changed():
    rows = records()
    rows[13]["input_ids"][2] += 1
    return rows


def deepspeeds_scheduler(steps):
    return {"ds_config": zero(1) | {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": steps}}}}


def freezing_a(model):
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            parameter.requires_grad_(False)
    return {}


REFUSED = {
    "other trained weights": (lora(), lora() | {"arguments": freezing_a}),
    "learning_rate=0.01, not 0.02": ({"arguments": own}, {"arguments": functools.partial(own, lr=0.02)}),
    "optimizer's betas=[0.9, 0.99]": ({"arguments": own}, {"arguments": functools.partial(own, betas=(0.5, 0.9))}),
    "scheduler's gamma=0.5, not 0.1": ({"arguments": own}, {"arguments": functools.partial(own, gamma=0.1)}),
    "weight_decay=0.1, not 0.2": ({"weight_decay": 0.1}, {"weight_decay": 0.2}),
    "adapter's lora_alpha=8, not 16": (lora(), lora(lora_alpha=16)),
    "model's activation_function": ({}, {"overrides": TINY | {"activation_function": "relu"}}),
    "other training data (its records": ({}, {"data": one_token_changed()}),
    "max_steps or train_epochs now ends the run at step 1": ({}, {"max_steps": 1}),
    "ds_config's scheduler.params.warmup_num_steps=5, not 9": (deepspeeds_scheduler(5), deepspeeds_scheduler(9)),
    "learning_rate=2e-05, not 1e-05": (deepspeeds_scheduler(5), deepspeeds_scheduler(5) | {"learning_rate": 1e-5}),
    "precision=fp32, not bf16": ({"ds_config": zero(1)}, {"ds_config": zero(1), "precision": "bf16"}),
}


def resume_error(layout, folder, before, after):
    train(layout, folder, stop=2, **before)
    return error_from(train, layout, folder, True, **after)


@pytest.mark.parametrize("words", REFUSED)
def test_what_a_resume_cannot_apply_is_refused_by_name(ranks, tmp_path, words):
    assert words in ranks.run(1, resume_error, ONE, tmp_path, *REFUSED[words])[0]


def test_deepspeeds_buckets_and_offloading_may_change(ranks, tmp_path):
    values = {"arguments": {"optimizer": functools.partial(SGD, momentum=0.9)}, "keep_checkpoints": 4}
    _, whole = ranks.run(1, train, ONE, tmp_path, ds_config=zero(2), **values)[0]
    changed = zero(2, reduce_bucket_size=500, offload_optimizer={"device": "cpu"})
    _, resumed = ranks.run(1, train, ONE, tmp_path, tmp_path / "checkpoint-2", ds_config=changed, **values)[0]
    assert_same([resumed], whole)


def with_a_later_field(folder):
    train(ONE, folder, stop=2)
    later = create_model("TrainConfig", __base__=TrainConfig, some_later_field=(int, 1))
    errors = []
    with pytest.MonkeyPatch.context() as patch:
        for module in (
            "oslo.training.checkpoints.resume_rules",
            "oslo.training.checkpoints.run_record",
            "tests.support.training",
        ):
            patch.setattr(f"{module}.TrainConfig", later)
        for value in (2, 1):
            errors.append(error_from(train, ONE, folder, True, some_later_field=value))
    return errors


def test_a_field_that_nobody_has_classified_may_not_change(ranks, tmp_path):
    changed, unchanged = ranks.run(1, with_a_later_field, tmp_path)[0]
    assert "some_later_field=1, not 2" in changed and unchanged == "no error"


def test_the_rules_name_real_fields_once():
    from oslo.training.checkpoints.resume_rules import APPLIED, DATA_SOURCES, MODEL_SOURCES

    names = [*APPLIED, *DATA_SOURCES, *MODEL_SOURCES]
    assert len(names) == len(set(names)) and set(names) <= TrainConfig.model_fields.keys()


def test_a_new_evaluation_set_starts_the_search_for_the_best_again(ranks, tmp_path):
    first, second = (
        ranks.run(1, train, ONE, tmp_path, True, stop, arguments={"eval_dataset": records(3, seed)})[0][0]
        for stop, seed in ((3, 1), (None, 2))
    )
    assert second.best_value == second.history["eval/loss"][-1][1] != first.best_value
    third = ranks.run(1, train, ONE, tmp_path, True, arguments={"eval_dataset": records(3, 1)})[0][0]
    assert third.best_value == third.history["eval/loss"][-1][1] != second.best_value


class Generated:
    """Counts its readings. `noise` stands for a random augmentation."""

    def __init__(self, length, noise=int):
        self.length, self.noise, self.readings = length, noise, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.readings += 1
        return {"input_ids": [index, self.noise()]}


def test_a_digest_stands_for_the_contents_at_a_bounded_cost():
    from oslo.training.checkpoints.digests import digest_of

    rows = records()
    as_lists = [{key: value.tolist() for key, value in row.items()} for row in rows]
    assert digest_of(rows) == digest_of(as_lists) == digest_of(ConcatDataset([rows[:5], Subset(rows, range(5, 21))]))
    assert len({digest_of(one) for one in (rows, rows[::-1], rows[:-1], one_token_changed(), [])}) == 5

    tokenised = DatasetForTraining({"tokens": row["input_ids"].tolist()} for row in rows)
    assert digest_of(Subset(tokenised, [1, 2])) != digest_of(Subset(tokenised, [1, 3]))

    huge = Generated(10**12)
    assert digest_of(huge) and huge.readings < 5000
    huge.fingerprint = "its own"
    assert digest_of(huge) == "its own"


def test_random_augmentation_is_not_taken_for_other_data():
    from oslo.training.checkpoints.digests import digest_of

    masked, state = Generated(9, lambda: random.random() + torch.rand(()).item()), torch.get_rng_state()
    digest = digest_of(masked)
    assert torch.equal(torch.get_rng_state(), state)
    masked[0]
    assert digest is not None and digest_of(masked) == digest
    assert digest_of(Generated(9, random.Random().random)) is None


def adapter_of(folder, **values):
    model = TrainConfig(model=folder, **values).build_model()
    return model.active_peft_config


def test_quoted_values_are_read_as_meant_or_refused_by_name(ranks, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    quoted = {"use_rslora": "false", "r": "8", "lora_alpha": "0.5", "init_lora_weights": "false", "use_dora": "no"}
    (config,) = ranks.run(1, adapter_of, tmp_path, peft_config=quoted | {"rank_pattern": {"c_fc": "2"}})
    assert [getattr(config, name) for name in quoted] == [False, 8, 0.5, False, False]
    assert config.rank_pattern == {"c_fc": 2}
    (config,) = ranks.run(1, adapter_of, tmp_path, peft_type="P-tuning", peft_config={"num_virtual_tokens": "3"})
    assert config.num_virtual_tokens == 3
    for name, value in [("use_rslora", "maybe"), ("r", 2.5), ("r", True), ("lora_dropout", 5), ("bias", "some")]:
        (error,) = ranks.run(1, error_from, adapter_of, tmp_path, peft_config={name: value})
        assert f"ValueError: peft_config has {name}={value!r}" in error

    config = TrainConfig(precision="fp32", ds_config={"fp16": {"enabled": "false"}, "gradient_clipping": "0.5"})
    assert config.max_grad_norm == 0.5
    with pytest.raises(ValueError, match="In ds_config, enabled is 'maybe'"):
        TrainConfig(ds_config={"bf16": {"enabled": "maybe"}})
