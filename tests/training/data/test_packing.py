"""Packed rows give the loss and the update that plain transformers gets from the same records, unpacked."""

import numpy as np
import pytest
import torch
import transformers

import oslo
from oslo.training import DatasetForTraining, TrainConfig, Trainer
from oslo.training.data.loader import pad, tokens_in
from oslo.training.data.packing import PackedRecords, best_fit
from tests.support import models
from tests.support.compare import assert_same, weights
from tests.support.models import Layout
from tests.support.training import GPT2, config_for, outcome, records

LLAMA = "LlamaForCausalLM"


def as_dataset(items):
    return DatasetForTraining({"tokens": item["input_ids"], "labels": item["labels"]} for item in items)


def test_best_fit_fills_97_percent_of_its_rows_and_overfills_none():
    lengths = np.random.RandomState(0).lognormal(5.5, 0.9, 5000).astype(int).clip(2, 2048)
    sizes = np.bincount(best_fit(lengths, 2048, np.arange(len(lengths))), lengths)
    assert sizes.max() <= 2048 and sizes.mean() / 2048 > 0.97


def test_a_record_goes_into_the_fullest_row_that_has_room():
    assert best_fit(np.array([6, 1, 8, 3, 12]), 10, np.arange(5)).tolist() == [2, 2, 1, 2, 0]


@pytest.mark.parametrize("wrap", [list, as_dataset])
def test_each_record_is_in_one_row_whole(wrap):
    items = records(30)
    packed = PackedRecords(wrap(items), 20, seed=1)
    assert sorted(member for row in range(len(packed)) for member in packed.members(row)) == list(range(30))
    for index, row in enumerate(packed):
        members = [items[member] for member in packed.members(index)]
        assert torch.equal(row["input_ids"], torch.cat([member["input_ids"] for member in members]))
        assert len(row["input_ids"]) <= 20 and (row["labels"][row["position_ids"] == 0] == -100).all()
    assert tokens_in(pad(list(packed))) == sum(len(item["input_ids"]) for item in items)
    fingerprints = [PackedRecords(wrap(items), size, seed).fingerprint for size, seed in ((20, 1), (20, 2), (24, 1))]
    assert fingerprints[0] == packed.fingerprint and len({*fingerprints}) == 3


def one_packed_step(name, layout, fused, folder, kind):
    """All 21 records are within one global batch of eight rows."""
    model = models.sharded(name, layout, fused, 2)
    settings = {"optimizer": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_seq_len": 30, "packing": True}
    trainer = Trainer(model, config_for(layout, folder, **settings), kind(records()))
    trainer.train()
    return *outcome(trainer), len(trainer.train_dataset)


@pytest.mark.parametrize(
    ("name", "layout", "fused", "kind"),
    [
        (GPT2, Layout(1, 1), False, list),
        (LLAMA, Layout(2, 2), True, as_dataset),
        (GPT2, Layout(2, 1, 2, sequence=True), True, as_dataset),
        pytest.param(LLAMA, Layout(1, 1), True, list, marks=pytest.mark.slow),
        pytest.param(LLAMA, Layout(1, 2, 2, "zero_bubble"), False, list, marks=pytest.mark.slow),
        pytest.param(GPT2, Layout(2, 2, 1, "interleaved"), False, as_dataset, marks=pytest.mark.slow),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_loss_and_the_update_are_those_of_the_records_unpacked(ranks, tmp_path, name, layout, fused, kind):
    reference = models.plain(name)
    expected = reference(**pad(records())).loss
    expected.backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    results = ranks.run(layout.size, one_packed_step, name, layout, fused, tmp_path, kind)
    assert_same([results[0][0]], [expected.detach()[None]])
    assert {rows for _, _, rows in results} == {6}
    assert_same([found for _, found, _ in results], weights(reference))


def refusal_for(case):
    model, arguments, data = models.plain(GPT2), {}, records()
    if case == "classifier":
        model = models.plain("GPT2ForSequenceClassification")
    elif case == "state":
        model = transformers.MambaForCausalLM(
            transformers.MambaConfig(vocab_size=101, hidden_size=8, num_hidden_layers=1)
        )
    elif case == "collate_fn":
        arguments = {"collate_fn": pad}
    else:
        data = [item | {"token_type_ids": item["input_ids"]} for item in data]
    with pytest.raises(ValueError) as caught:
        Trainer(oslo.parallelize(model), TrainConfig(packing=True), data, **arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("classifier", "for causal language models"),
        ("state", "mamba model is not known to keep packed records apart"),
        ("collate_fn", "does not work with a collate_fn"),
        ("another input", "cannot keep the items' token_type_ids"),
    ],
)
def test_what_packing_would_get_wrong_is_refused(ranks, case, words):
    assert words in ranks.run(1, refusal_for, case)[0]
