"""What cannot work is refused on every rank, with the way out."""

import ast
import dataclasses
import inspect
import os
import sys
from unittest import mock

import pytest
import transformers
import trl

import oslo.trl
from oslo.compat.fields import declaring_class
from oslo.integrations.refusals import KNOWN
from oslo.integrations.trl.global_batch import LOSS_TYPES
from tests.integrations.trl import runs
from tests.integrations.trl.runs import Script
from tests.support.compare import error_from
from tests.support.models import Layout

STAGES = Layout(1, 2)
SFT, DPO, GRPO = map(Script, ["SFT", "DPO", "GRPO"])


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO", "RLOO", "KTO", "Reward", "Distillation"])
def test_every_field_of_this_trls_config_is_known(method):
    cls = getattr(trl, f"{method}Config")
    fields = {(declaring_class(cls, field.name).__name__, field.name) for field in dataclasses.fields(cls)}
    assert fields == {(owner, name) for owner in ("TrainingArguments", cls.__name__) for name in KNOWN[owner].split()}


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO", "KTO"])
def test_every_type_of_loss_that_this_trls_trainer_names_is_known(method):
    tree = ast.parse(inspect.getsource(sys.modules[getattr(trl, f"{method}Trainer").__module__]))
    tests = [node for node in ast.walk(tree) if isinstance(node, ast.Compare)]
    values = [node.comparators[0] for node in tests if ast.unparse(node.left).endswith("loss_type")]
    named = {part.value for value in values for part in ast.walk(value) if isinstance(part, ast.Constant)}
    known = LOSS_TYPES[getattr(trl, f"{method}Config")]
    assert named == {*known.additive, *known.coupled}


def test_a_trainer_reports_nothing_to_the_hub(tmp_path):
    arguments = {"train_dataset": runs.dataset("SFT", range(2)), "processing_class": runs.tokenizer()}
    with mock.patch("trl.trainer.base_trainer.send_telemetry") as send, mock.patch.dict(os.environ, CI=""):
        for library in (oslo.trl, trl):
            model = runs.load(runs.sources() / "llama", None)
            library.SFTTrainer(model, library.SFTConfig(str(tmp_path), bf16=False), **arguments)
            assert send.called == (library is trl)


def refusals(source, folder):
    def error(script, layout=STAGES, **arguments):
        return error_from(runs.trainer_for, script, layout, source, folder, **arguments)

    whole = runs.load(source / "llama", None)
    errors = {
        "oslo's engine": error(GRPO.with_options(use_vllm=True)),
        "bf16=False": error(GRPO.with_options(cast_lm_head_to_fp32=True)),
        "Use activation_checkpointing": error(SFT.with_options(activation_offloading=True)),
        "Give a .jinja file": error(SFT.with_options(chat_template_path="some/model")),
        "model.fuse()": error(DPO.with_options(use_liger_kernel=True)),
        "Remove lm_head": error(Script("SFT", "config"), peft_config=runs.lora(target_modules=["lm_head"])),
        "Load it alike": error(DPO.with_options(sync_ref_model=True), ref_model=whole),
        "does not know loss_type='new'": error(SFT.with_options(loss_type="new")),
    }
    with mock.patch.object(oslo.trl, "GRPOConfig", trl.GRPOConfig):
        errors["from oslo.trl import GRPOConfig"] = error(GRPO)
    return errors


def test_every_rank_names_the_way_out(ranks, tmp_path):
    for errors in ranks.run(2, refusals, runs.sources(), tmp_path):
        assert not {way_out: error for way_out, error in errors.items() if way_out not in error}


@pytest.mark.slow
@pytest.mark.parametrize("option", ["packing", "padding_free"])
def test_a_model_that_cannot_pack_is_told_which_option_asks_for_it(tmp_path, option):
    config = transformers.BloomConfig(vocab_size=len(runs.WORDS), hidden_size=8, n_layer=1, n_head=2)
    transformers.BloomForCausalLM(config).save_pretrained(tmp_path / "bloom")
    with pytest.raises(ValueError, match=f"{option}=True puts several records in a row"):
        runs.trainer_for(Script("SFT", model="bloom").with_options(**{option: True}), "whole", tmp_path, tmp_path)


def stock_errors(method, layout, source, folder):
    with mock.patch.multiple(
        oslo.trl, **{name: getattr(trl, name) for name in (f"{method}Trainer", f"{method}Config")}
    ):
        trainer = runs.trainer_for(Script(method), layout, source, folder)
        errors = [error_from(trainer.evaluate), error_from(trainer.train)]
        if method == "DPO":  # which then runs the model while the trainer is made
            precomputing = DPO.with_options(precompute_ref_log_probs=True)
            errors.append(error_from(runs.trainer_for, precomputing, layout, source, folder))
    return errors


@pytest.mark.parametrize(("method", "layout"), [("SFT", Layout(2, 1)), ("DPO", STAGES), ("GRPO", STAGES)], ids=str)
def test_a_stock_trainer_is_told_which_import_to_change(ranks, tmp_path, method, layout):
    for errors in ranks.run(2, stock_errors, method, layout, runs.sources(), tmp_path):
        assert all(f"from oslo.trl import {method}Trainer" in error for error in errors), errors


def test_an_option_that_needs_trls_head_gets_it_with_a_warning(launches, tmp_path):
    script = GRPO.with_options(cast_lm_head_to_fp32=True, max_steps=1)
    with pytest.warns(UserWarning, match="cast_lm_head_to_fp32 needs TRL's own language-model head"):
        trainer = runs.trainer_for(script, "whole", runs.sources(), tmp_path)
    trainer.train()
    assert launches["norm_forward"] and not launches["cross_entropy_stats"]
