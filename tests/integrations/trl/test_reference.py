"""DPO's reference policy on a parallel model."""

import math
from unittest import mock

import datasets
import pytest
import torch

import oslo
from oslo.integrations.trl.reference import weights_digest
from tests.integrations.trl import runs
from tests.integrations.trl.runs import Script
from tests.support.compare import TOLERANCE, weights
from tests.support.models import Layout


def changed_policy(change, layout, source, folder, fsdp):
    """A model whose weights are not its checkpoint's."""
    if layout == "whole":
        model = runs.load(source / "llama", layout)
    elif change == "resized":
        plain = runs.load(source / "llama", None)
        return oslo.parallelize(plain, resize_token_embeddings=107, fsdp=fsdp, **layout.arguments)
    else:
        model = runs.load(source / "llama", layout, fsdp=fsdp)
    if change == "merged":
        return oslo.load_peft_model(model, source / "adapter").merge_and_unload().requires_grad_()
    script = Script("SFT").with_options(max_steps=2, learning_rate=0.1)
    with mock.patch.object(runs, "load", lambda *_: model):
        runs.trainer_for(script, layout, source, folder).train()
    return model


def first_losses(change, layout, source, folder, fsdp):
    policy = changed_policy(change, layout, source, folder, fsdp)
    with mock.patch.object(runs, "load", lambda *_: policy):
        trainer = runs.trainer_for(Script("DPO").with_options(max_steps=2), layout, source, folder)
    before = weights(trainer.ref_model)
    trainer.train()
    after = weights(trainer.ref_model)
    assert all(torch.equal(value, after.values[name][1]) for name, (_, value) in before.values.items())
    assert trainer.ref_model._fuses_head == policy._fuses_head
    return [logged["loss"] for logged in trainer.state.log_history[:2]]


@pytest.mark.parametrize(
    ("change", "layout", "fsdp"),
    [
        ("resized", Layout(2, 1), False),
        ("trained", Layout(1, 1, 2), True),
        pytest.param("resized", Layout(1, 2, 2), True, marks=pytest.mark.slow),
        pytest.param("merged", Layout(1, 2), False, marks=pytest.mark.slow),
        pytest.param("trained", Layout(2, 2, sequence=True), False, marks=pytest.mark.slow),
        pytest.param("trained", Layout(1, 1, context=2), False, marks=pytest.mark.slow),
        pytest.param("trained", "whole", False, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_reference_is_the_policy_as_it_is_and_stays_so(ranks, tmp_path, change, layout, fsdp):
    size = getattr(layout, "size", 1)
    for first, second in ranks.run(size, first_losses, change, layout, runs.sources(), tmp_path, fsdp):
        assert first == pytest.approx(math.log(2), abs=TOLERANCE) != second


def reference_scores(source, folder):
    """Before and after training an adapter that came with the model, and that trains the biases too."""
    model = runs.load(source / "gpt2", Layout(1, 2))
    model = oslo.get_peft_model(model, runs.lora(target_modules=["c_attn"], bias="all"))
    with mock.patch.object(runs, "load", lambda *_: model):
        trainer = runs.trainer_for(Script("DPO").with_options(max_steps=2), Layout(1, 2), source, folder)
    batch = trainer.data_collator([trainer.train_dataset[0]])
    before = trainer.compute_ref_log_probs(trainer.model, batch)
    trainer.train()
    return before, trainer.compute_ref_log_probs(trainer.model, batch)


@pytest.mark.slow
def test_the_reference_of_an_adapter_keeps_the_starting_biases(ranks, tmp_path):
    for before, after in ranks.run(2, reference_scores, runs.sources(), tmp_path):
        runs.assert_close(after, before)


def digest_changes(source):
    model = runs.load(source / "llama", Layout(1, 2), fused=False).requires_grad_(False)
    digest = weights_digest(model)
    if model.mpu.world.rank == 1:
        next(model.parameters()).add_(1)
    return digest != weights_digest(model)


def test_the_digest_of_the_weights_covers_every_rank(ranks):
    assert ranks.run(2, digest_changes, runs.sources()) == [True, True]


def with_own_reference(layout, reference_layout, source, folder):
    """The dataset is on disk, where the ranks share the file of precomputed log-probabilities."""
    script = Script("DPO").with_options(precompute_ref_log_probs=True, max_steps=2)
    reference = runs.load(source / "mixtral", reference_layout, fused=False)
    data = datasets.load_from_disk(folder / "data")
    trainer = runs.trainer_for(script, layout, source, folder, ref_model=reference, train_dataset=data)
    return runs.finish(trainer, folder)


@pytest.mark.slow
@pytest.mark.parametrize("reference_layout", [None, Layout(2, 1)], ids=["whole", "sharded"])
def test_a_ref_model_of_ones_own_may_have_another_layout(ranks, tmp_path, reference_layout):
    for name in ("ours", "stock"):
        runs.dataset("DPO", range(7)).save_to_disk(tmp_path / name / "data")
    results = ranks.run(2, with_own_reference, Layout(1, 2), reference_layout, runs.sources(), tmp_path / "ours")
    runs.assert_close(results, [with_own_reference(None, None, runs.sources(), tmp_path / "stock")] * 2)
