"""A run whose chat template writes the date resumes on a later day, with no cache, as if it had not stopped."""

import datetime
import json
import os
from contextlib import contextmanager
from unittest import mock

import pytest
import transformers
from safetensors.torch import load_file
from torch.utils.data import Subset
from transformers.utils import chat_template_utils

from oslo.training import DatasetForTraining, EvaluatorForGeneration, TrainConfig, Trainer
from oslo.training.data.token_cache import RecordFiles
from tests.support.chats import assistant, tokenizer_with, user
from tests.support.commands import printed_by
from tests.support.compare import assert_same, error_from, weights
from tests.support.training import StopAfter

# The second has more letters, and so packs into more rows.
FIRST_DAY, LATER_DAY = datetime.datetime(2027, 5, 3, 23, 59), datetime.datetime(2027, 9, 22)
DATED = "{{ strftime_now('%A, %-d %B') }}\n"
RECORDS = [{"messages": [user(f"{number}?"), assistant(str(2 * number))]} for number in range(10, 22)]


@contextmanager
def on_a_new_machine(now, folder):
    clock = mock.Mock(wraps=datetime.datetime, now=lambda: now)
    cache = str(folder / f"cache-{now.date()}")
    with mock.patch.object(chat_template_utils, "datetime", clock), mock.patch.dict(os.environ, OSLO_CACHE=cache):
        yield


def write_records(folder, records=RECORDS):
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder / "data.jsonl"


def command_on(now, source, folder, *flags):
    (folder / "dated.jinja").write_text(DATED + (source / "chat_template.jinja").read_text())
    arguments = ["train", "--model", source, "--data", write_records(folder), "--chat-template", folder / "dated.jinja"]
    with on_a_new_machine(now, folder):
        printed_by([*arguments, "--max-steps", 2, "--save-per-n-steps", 1, "--report-to", "csv", *flags], folder)


def test_the_command_resumes_a_day_later_on_a_new_machine(ranks, chatty, tmp_path):
    ranks.run(1, command_on, FIRST_DAY, chatty, tmp_path)
    flags = ["--resume", "outputs/checkpoint-1", "--output-dir", "later"]
    ranks.run(1, command_on, FIRST_DAY + datetime.timedelta(1), chatty, tmp_path, *flags)
    assert_same([load_file(tmp_path / "later/model.safetensors")], load_file(tmp_path / "outputs/model.safetensors"), 0)


def trained_on(now, source, folder, stop=None, resume=None, make=list):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = DATED + tokenizer.chat_template
    with on_a_new_machine(FIRST_DAY, folder):
        length = len(tokenizer.apply_chat_template(RECORDS[0]["messages"])["input_ids"])
    values = {"packing": True, "max_seq_len": 2 * length, "batch_size": 1, "save_per_n_steps": 1}
    config = TrainConfig(model=source, output_dir=folder, report_to=[], eval_on_start=False, **values)
    with on_a_new_machine(now, folder):
        model, data = config.build_model(), DatasetForTraining(make(RECORDS), tokenizer)
        evaluator = EvaluatorForGeneration(model, config, data[9:], generation_config={"max_new_tokens": 1})
        arguments = {"eval_dataset": data[9:], "evaluators": [evaluator], "callbacks": [StopAfter(stop)]}
        trainer = Trainer(model, config, Subset(data[:9], range(8)), **arguments)
        planned = trainer.total_steps
        trainer.train(resume)
    return weights(model), planned, trainer.state.history["eval/loss"][-1], evaluator.dataset.fingerprint


def test_the_trainer_makes_its_data_again_for_the_first_day(ranks, chatty, tmp_path):
    ((expected, steps, *evaluation),) = ranks.run(1, trained_on, FIRST_DAY, chatty, tmp_path / "whole")
    ranks.run(1, trained_on, FIRST_DAY, chatty, tmp_path, 1)
    (read_once,) = ranks.run(1, error_from, trained_on, LATER_DAY, chatty, tmp_path, None, True, iter)
    assert "make the data with template_date='2027-05-03'" in read_once
    ((resumed, planned, *resumed_evaluation),) = ranks.run(1, trained_on, LATER_DAY, chatty, tmp_path, None, True)
    assert planned > steps and resumed_evaluation == evaluation
    assert_same([resumed], expected, 0)


def test_a_forgotten_resume_is_noticed_a_day_later(ranks, chatty, tmp_path):
    ranks.run(1, trained_on, FIRST_DAY, chatty, tmp_path, 1)
    (error,) = ranks.run(1, error_from, trained_on, FIRST_DAY + datetime.timedelta(4), chatty, tmp_path)
    assert "Continue it with --resume" in error


@pytest.mark.parametrize("name", ["llama3_2", "gptoss", "mistral_medium_3_5_v2"])
def test_the_tokens_are_those_of_the_day_and_the_cache_keeps_no_other(name, tmp_path):
    tokenizer, files = tokenizer_with(name), RecordFiles([str(write_records(tmp_path, RECORDS[:1]))])
    expected = []
    for now in (FIRST_DAY, LATER_DAY):
        with on_a_new_machine(now, tmp_path), mock.patch.dict(os.environ, OSLO_CACHE=str(tmp_path)):
            expected.append(tokenizer.apply_chat_template(RECORDS[0]["messages"])["input_ids"])
            assert DatasetForTraining(files, tokenizer)[0]["input_ids"].tolist() == expected[-1]
    given = DatasetForTraining(RECORDS[:1], tokenizer, template_date="2027-05-03")
    assert given[0]["input_ids"].tolist() == expected[0] != expected[1]


def test_a_template_that_writes_the_time_gets_one_for_all_its_renderings():
    tokenizer = tokenizer_with("{{ strftime_now('%H:%M:%S.%f') }}" + tokenizer_with("smollm2").chat_template)
    assert tokenizer.decode(DatasetForTraining(RECORDS, tokenizer)[0]["input_ids"]).startswith("00:00:00.000000")


def test_a_checkpoint_that_noted_no_date_resumes_too(ranks, chatty, tmp_path):
    """Its days pack into other numbers of rows, as chats that are divided now give another number of items."""
    ranks.run(1, trained_on, FIRST_DAY, chatty, tmp_path, 1)
    path = tmp_path / "checkpoint-1/oslo_trainer.json"
    state = json.loads(path.read_text())
    del state["record"]["template_date"], state["record"]["data_sources"]["template_date"]
    path.write_text(json.dumps(state))
    ((_, planned, (last_step, _), _),) = ranks.run(1, trained_on, LATER_DAY, chatty, tmp_path, None, path.parent)
    assert last_step == planned > 1
