"""`KTOTrainer` and `RewardTrainer` log and learn what stock TRL does in one process."""

import datasets
import pytest

from tests.integrations.trl import runs
from tests.integrations.trl.runs import Script
from tests.support.compare import error_from
from tests.support.models import Layout
from tests.support.tiers import slow_except

# Each runs past the end of an epoch, whose last batch the replicas do not share evenly.
KTO = Script("KTO").with_options(max_steps=8, undesirable_weight=1.5)
REWARD = Script("Reward", model="scorer").with_options(max_steps=5, center_rewards_coefficient=0.1)
TENSOR, STAGES, REPLICAS = Layout(2, 1), Layout(1, 2), Layout(1, 1, 2)


def varied(script, adapter=None, model=None, **options):
    return Script(script.method, adapter, script.options, model or script.model).with_options(**options)


CASES = {
    "KTO, tensor ranks, an adapter from before": (varied(KTO, "loaded"), TENSOR, {}),
    "KTO, stages, unfused": (KTO, STAGES, {"fused": False}),
    "KTO, replicas": (KTO, REPLICAS, {}),
    "KTO, FSDP2, LoRA": (varied(KTO, "config"), REPLICAS, {"fsdp": True}),
    "KTO, replicas, precomputed": (varied(KTO, precompute_ref_log_probs=True), REPLICAS, {}),
    "KTO without the KL term, a mixture": (varied(KTO, model="mixtral", loss_type="apo_zero_unpaired"), REPLICAS, {}),
    "Reward, tensor ranks, LoRA": (varied(REWARD, "config"), TENSOR, {}),
    "Reward, stages, unfused": (REWARD, STAGES, {"fused": False}),
    "Reward, FSDP2": (REWARD, REPLICAS, {"fsdp": True}),
}


@pytest.mark.parametrize("case", slow_except(["Reward, FSDP2"], CASES))
def test_it_trains_as_one_process_does(ranks, tmp_path, case):
    script, layout, loading = CASES[case]
    runs.check(ranks, script, layout, tmp_path, **loading)


def evaluated_with_margins(layout, source, folder):
    data = runs.dataset("Reward", range(7)).add_column("margin", [0.1 * index for index in range(7)])
    trainer = runs.trainer_for(REWARD, layout, source, folder, eval_dataset=data)
    return {name: value for name, value in trainer.evaluate().items() if not name.endswith(runs.TIMINGS)}


@pytest.mark.slow
def test_a_replica_with_fewer_pairs_counts_less_in_the_metrics(ranks, tmp_path):
    expected = evaluated_with_margins(None, runs.sources(), tmp_path)
    runs.assert_close(ranks.run(2, evaluated_with_margins, REPLICAS, runs.sources(), tmp_path), [expected] * 2)


def error_with_images(source, folder):
    data = datasets.Dataset.from_list([{"prompt": "w5", "completion": "w6", "label": True, "images": []}])
    return error_from(lambda: runs.trainer_for(KTO, REPLICAS, source, folder, train_dataset=data))


@pytest.mark.slow
def test_the_kl_term_of_images_is_refused_on_replicas(ranks, tmp_path):
    assert all("apo_zero_unpaired" in error for error in ranks.run(2, error_with_images, runs.sources(), tmp_path))
