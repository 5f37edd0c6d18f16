"""DPO's reference policy on a parallel model."""

import datasets
import pytest
import torch

from oslo.trainers.trl.reference import layout_of, load_reference, weights_digest
from tests.support import models
from tests.support.models import Layout
from tests.trainers.trl import runs
from tests.trainers.trl.runs import Script


def references_match(source, layout):
    policies = [
        runs.load(source / "llama", layout, resize_token_embeddings=107),
        models.sharded("LlamaForCausalLM", layout),  # which has no checkpoint
    ]
    for policy in policies:
        state = torch.get_rng_state()
        reference = load_reference(policy)
        assert torch.equal(state, torch.get_rng_state())
        assert (layout_of(reference), reference._fuses_head) == (layout_of(policy), policy._fuses_head)
        torch.testing.assert_close(reference.state_dict(), policy.state_dict(), rtol=0, atol=0)

    digest = weights_digest(reference)
    if reference.mpu.world.rank == 1:
        next(reference.parameters()).add_(1)
    return digest != weights_digest(reference)


@pytest.mark.parametrize("layout", [Layout(2, 1), Layout(1, 2)], ids=str)
def test_the_reference_has_the_policys_parts_and_its_digest_covers_every_rank(ranks, layout):
    assert ranks.run(2, references_match, runs.sources(), layout) == [True, True]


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
