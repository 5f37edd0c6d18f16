"""TRL's other trainers, and users' subclasses of its three: with the mixin they train as in one process, or refuse."""

import os
from unittest import mock

import datasets
import pytest
import transformers
import trl

import oslo
import oslo.trl
from tests.integrations.trl import runs
from tests.support.compare import error_from
from tests.support.models import Layout

STAGES = Layout(1, 2)


class TheirTrainer(trl.SFTTrainer):
    """Someone else's subclass."""

    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


def trainer_for(bases, method, layout, source, folder):
    rows = runs.GLOBAL_BATCH // getattr(layout, "data", 1)
    options = {**runs.OPTIONS, "max_steps": 4, "per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
    config = getattr(trl, f"{method}Config")(str(folder), **options)
    if method == "Reward":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(source / "scorer")
        model = model if layout is None else oslo.parallelize(model, **layout.arguments)
    else:
        model = runs.load(source / "llama", layout)
    records = 7 if method == "KTO" else 8  # which leave a replica a filler in the last batch
    data = runs.dataset({"Reward": "DPO", "KTO": "DPO", "RLOO": "GRPO"}.get(method, method), range(records))
    arguments = {"reward_funcs": runs.mean_id} if method == "RLOO" else {}
    with mock.patch.dict(os.environ, CI="1"):  # which turns TRL's telemetry off
        cls = type(f"My{method}Trainer", bases, {}) if len(bases) > 1 else bases[0]
        return cls(
            model, args=config, train_dataset=data, eval_dataset=data, processing_class=runs.tokenizer(), **arguments
        )


def trained(bases, method, layout, source, folder):
    datasets.disable_progress_bars()
    trainer = trainer_for(bases, method, layout, source, folder)
    trainer.remove_callback(transformers.PrinterCallback)
    return runs.finish(trainer, folder)


@pytest.mark.parametrize(
    ("bases", "stock", "method", "layout"),
    [
        ((oslo.trl.TrlMixin, trl.KTOTrainer), trl.KTOTrainer, "KTO", Layout(2, 2)),
        ((oslo.trl.TrlMixin, trl.KTOTrainer), trl.KTOTrainer, "KTO", Layout(1, 1, 2)),
        ((oslo.trl.TrlMixin, trl.RewardTrainer), trl.RewardTrainer, "Reward", Layout(1, 2, 2)),
        ((TheirTrainer, oslo.trl.SFTTrainer), TheirTrainer, "SFT", STAGES),
    ],
    ids=["KTO", "KTO on replicas", "Reward", "a subclass"],
)
@pytest.mark.sampled(every=4)
def test_with_the_mixin_it_trains_as_one_process_does(ranks, tmp_path, bases, stock, method, layout):
    results = ranks.run(layout.size, trained, bases, method, layout, runs.sources(), tmp_path)
    expected = trained((stock,), method, None, runs.sources(), tmp_path / "stock")
    assert expected[1]["grad_norm"] > 0
    runs.assert_close(results, [expected] * layout.size)
    runs.assert_close(runs.weights_in(tmp_path / "final"), runs.weights_in(tmp_path / "stock" / "final"))


def errors(source, folder):
    def error(method, *bases):
        return error_from(trained, bases, method, STAGES, source, folder)

    return {
        "from oslo.trl import KTOTrainer": error("KTO", trl.KTOTrainer),
        "class MyTheirTrainer(TheirTrainer, oslo.trl.SFTTrainer)": error("SFT", TheirTrainer),
        "put oslo.trl.TrlMixin directly before": error("KTO", oslo.ParallelTrainerMixin, trl.KTOTrainer),
        "gathers over all the processes": error("RLOO", oslo.trl.TrlMixin, trl.RLOOTrainer),
    }


def test_what_would_go_wrong_is_refused_with_the_way_out(ranks, tmp_path):
    for found in ranks.run(2, errors, runs.sources(), tmp_path):
        assert not {way_out: error for way_out, error in found.items() if way_out not in error}
