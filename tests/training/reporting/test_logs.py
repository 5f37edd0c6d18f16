import csv
import json
import sys
import types

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from oslo import extras
from oslo.training import BaseMonitor, Callback, TrainConfig
from oslo.training.reporting.logs import Logs, destinations
from oslo.training.state import TrainerState
from tests.support.models import Layout
from tests.support.training import StopAfter, records, trainer_for


def table(path):
    with path.open() as file:
        return {int(row["step"]): float(row["value"]) for row in csv.DictReader(file)}


class Events(Callback):
    def __init__(self):
        self.seen = []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda trainer, *_: self.seen.append(f"{name[3:]} {trainer.state.step}")
        return super().__getattribute__(name)


def run(folder, stop=None, resume=None):
    events, values = Events(), {"train_epochs": 2, "save_per_n_steps": 2, "report_to": None, "eval_per_n_steps": 4}
    arguments = {"eval_dataset": records(3), "callbacks": [events, StopAfter(stop)]}
    trainer_for(Layout(1, 1, 2), folder, arguments=arguments, **values).train(resume)
    return events.seen


def test_a_resumed_run_leaves_each_step_once_in_csv_and_tensorboard_and_a_picture(ranks, tmp_path):
    first, second = ranks.run(2, run, tmp_path, 3)
    assert first == second
    assert first == [
        *("train_begin 0", "evaluate 0", "step_end 1", "step_end 2", "save 2"),
        *("step_end 3", "evaluate 3", "epoch_end 3", "save 3", "train_end 3"),
    ]
    ranks.run(2, run, tmp_path, None, tmp_path / "checkpoint-2")
    tables = {path.stem: table(path) for path in (tmp_path / "logs").glob("*.csv")}
    assert list(tables.pop("eval_loss")) == list(tables.pop("eval_ppl")) == [0, 3, 4, 6]
    assert len(tables) == 6 and all(list(rows) == [1, 2, 3, 4, 5, 6] for rows in tables.values())
    assert list(tables["learning_rate"].values()) == pytest.approx([2e-5 * left / 6 for left in range(6, 0, -1)])
    tokens = sum(2 * tables["tokens_per_second_per_device"][step] * tables["step_seconds"][step] for step in (1, 2, 3))
    assert tokens == pytest.approx(sum(len(row["input_ids"]) for row in records()))
    assert 0.05 < tables["peak_memory_gb"][6] < 10

    board = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert {event.step: event.value for event in board.Scalars("loss")} == pytest.approx(tables["loss"])
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


class Anything(BaseMonitor):
    def after_evaluation(self, results):
        return results


def write(config, values):
    logs = Logs(config, [Anything()], TrainerState(), 1)
    logs.after_evaluation(values)
    logs.close()


def test_monitor_config_is_honoured_and_text_stays_text(tmp_path):
    section = {"tag": "../run", "csv_monitor": {"enabled": True, "output_path": tmp_path / "csv"}}
    config = TrainConfig(output_dir=tmp_path / "out", ds_config={"monitor_config": {"enabled": False, **section}})
    write(config, {"a": 1})
    assert not list(tmp_path.iterdir())

    config.ds_config = {"monitor_config": {"enabled": True, **section}}
    write(config, {"a": 1})
    write(config, {"a": torch.tensor(2.0), "../a$_{": 3, "_/a": 4, "_?a": 5, "text": ["=1+1", "奥"]})
    (folder,) = (tmp_path / "csv").iterdir()
    assert (table(folder / "a.csv"), table(folder / "a.csv.1")) == ({0: 2}, {0: 1})  # the earlier run's is kept
    assert sorted(table(path)[0] for path in folder.glob("*.csv")) == [2, 3, 4, 5]
    assert json.loads((folder / "text.jsonl").read_text(encoding="utf-8"))["value"] == ["=1+1", "奥"]


def test_wandb_is_used_only_if_it_is_named(tmp_path, monkeypatch):
    logged = []
    run = types.SimpleNamespace(log=lambda values, step: logged.append(values), finish=lambda: logged.append("end"))
    monkeypatch.setattr(extras, "is_installed", lambda name: False)
    with pytest.raises(ImportError, match="oslo's wandb extra"):
        destinations(TrainConfig(report_to=["wandb"]))
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=lambda **_: run))
    monkeypatch.setattr(extras, "is_installed", lambda name: name == "wandb")
    for name in ("API_KEY", "MODE", "PROJECT"):
        monkeypatch.setenv(f"WANDB_{name}", "online")
    write(TrainConfig(output_dir=tmp_path), {"a": 0})
    assert not logged
    write(TrainConfig(output_dir=tmp_path, report_to=["wandb"]), {"a": 1})
    assert logged == [{"a": 1}, "end"]
