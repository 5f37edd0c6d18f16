"""Mixed precision, the mixin on other trainers, and the ways of giving a trainer its model and data."""

import multiprocessing
from unittest import mock

import pytest
import torch
import transformers

import oslo
from tests.integrations import runs
from tests.integrations.runs import LLAMA, Script, assert_close
from tests.support import models
from tests.support.models import Layout

slow = pytest.mark.slow


def losses_in(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def in_bf16(layout, folder):
    trainer = runs.trainer_for(Script().with_arguments(bf16=True, use_cpu=True, max_steps=3), layout, folder)
    computed = set()
    for name, module in trainer.model.named_modules():
        if name.endswith("gate_proj"):
            module.register_forward_hook(lambda module, args, output: computed.add(output.dtype))
    trainer.train()
    predicted = trainer.predict(runs.records(LLAMA, 4, 2)).predictions
    return losses_in(trainer), computed, str(predicted.dtype), trainer.model.dtype


@pytest.mark.parametrize("layout", [Layout(1, 2), pytest.param(Layout(2, 1, 2), marks=slow)], ids=str)
def test_bf16_computes_in_bf16_and_keeps_fp32_weights_and_outputs(ranks, tmp_path, layout):
    expected_losses, *expected = in_bf16(None, tmp_path)
    assert expected == [{torch.bfloat16}, "float32", torch.float32]
    for losses, *dtypes in ranks.run(layout.size, in_bf16, layout, tmp_path):
        assert dtypes == expected and losses == pytest.approx(expected_losses, rel=2**-8)


def evaluated_in_bf16(layout, folder):
    trainer = runs.trainer_for(Script(extras=lambda: {"compute_metrics": None}), layout, folder)
    trainer.args.bf16_full_eval = True
    return trainer.evaluate()["eval_loss"], trainer.model.dtype


@slow
def test_full_eval_casts_the_weights(ranks, tmp_path):
    expected_loss, _ = evaluated_in_bf16(None, tmp_path)
    for loss, dtype in ranks.run(4, evaluated_in_bf16, Layout(2, 2), tmp_path):
        assert dtype == torch.bfloat16 and loss == pytest.approx(expected_loss, rel=2**-8)


def in_fp16(layout, folder, resume=None):
    """One weight's gradient overflows in the second step, on one rank."""
    script = Script().with_arguments(fp16=True, optim="adamw_torch", max_steps=4, save_strategy="steps", save_steps=3)
    trainer = runs.trainer_for(script, layout, folder)
    trainer.accelerator.native_amp = True  # which accelerate sets for fp16 on GPUs alone
    if layout is None:
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    if layout is None or torch.distributed.get_rank() == 0:
        weight = trainer.model.model.layers[0].mlp.up_proj.weight
        weight.register_hook(lambda grad: grad * torch.inf if trainer.state.global_step == 1 else grad)
    trainer.train(resume)
    return losses_in(trainer), trainer.accelerator.scaler.get_scale(), trainer.lr_scheduler.last_epoch


@slow
def test_fp16_skips_a_step_on_every_rank_if_one_overflows(ranks, tmp_path):
    expected_losses, *expected = in_fp16(None, tmp_path / "stock")
    assert expected == [2**15, 3]
    results = ranks.run(4, in_fp16, Layout(2, 2), tmp_path)
    results += ranks.run(2, in_fp16, Layout(2, 1), tmp_path, str(tmp_path / "checkpoint-3"))
    for losses, *scaling in results:
        assert scaling == expected and losses == pytest.approx(expected_losses, rel=2**-10)


class Doubling(transformers.Trainer):
    """Someone else's trainer."""

    def training_step(self, *args, **kwargs):
        return 2 * super().training_step(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        self.has_saved = True


def with_mixin(layout, folder, is_first):
    bases = (oslo.ParallelTrainerMixin, Doubling)
    cls = type("Mixed", bases if is_first else bases[::-1], {}) if layout else Doubling
    args = oslo.TrainingArguments(str(folder), max_steps=2, logging_steps=1, dataloader_pin_memory=False)
    rows = runs.records(LLAMA, 16, 0)
    trainer = cls(
        args=args, data_collator=runs.collate, train_dataset=rows, model_init=lambda: models.sharded(LLAMA, layout)
    )
    trainer.train()
    return losses_in(trainer), trainer.has_saved


@pytest.mark.parametrize("is_first", [True, pytest.param(False, marks=slow)])
def test_the_mixin_keeps_another_trainers_overrides_in_either_order(ranks, tmp_path, is_first):
    expected = with_mixin(None, tmp_path / "stock", is_first)
    assert_close(ranks.run(2, with_mixin, Layout(1, 2), tmp_path, is_first), [expected] * 2)


def collate_at_random(rows):
    batch = runs.collate(rows)
    batch["labels"][:, 4:] = batch["labels"][:, 4:].masked_fill(torch.rand(batch["labels"][:, 4:].shape) < 0.5, -100)
    return batch


def records_seen(layout, folder, arguments):
    script = Script(extras=lambda: {"data_collator": collate_at_random}).with_arguments(**arguments)
    batches = list(runs.trainer_for(script, layout, folder).get_train_dataloader())
    return [batch["input_ids"][:, :4].tolist() for batch in batches], [batch["labels"].tolist() for batch in batches]


def allowing_workers(function, *args):
    """The pool's ranks are daemons, which may not start a data loader's workers."""
    with mock.patch.dict(multiprocessing.current_process()._config, daemon=False):
        return function(*args)


@slow
@pytest.mark.parametrize(
    "arguments",
    [
        {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"},
        {"train_sampling_strategy": "group_by_length"},
        {"train_sampling_strategy": "batch_rebalance"},
        {"accelerator_config": {"split_batches": True}},
        {"accelerator_config": {"use_seedable_sampler": False}},
    ],
    ids=str,
)
def test_a_replicas_ranks_get_the_same_batches_and_the_replicas_get_all_records(ranks, tmp_path, arguments):
    first, first_again, second, second_again = ranks.run(
        4, allowing_workers, records_seen, Layout(2, 1, 2), tmp_path, arguments
    )
    assert first == first_again and second == second_again and len(first[0]) == len(second[0])
    seen = [{tuple(row) for batch in rows for row in batch} for rows, _ in (first, second)]
    assert seen[0] | seen[1] == {tuple(row["input_ids"][:4].tolist()) for row in runs.records(LLAMA, 27, 0)}
    assert all(len(own) < 20 for own in seen)


def triggered(layout, folder):
    accelerator = runs.trainer_for(Script(), layout, folder).accelerator
    if torch.distributed.get_rank() == 3:
        accelerator.set_trigger()
    own = torch.tensor(accelerator.process_index + 1.0)
    with accelerator.split_between_processes(["a", "b", "c"]) as part:
        gathered = accelerator.gather_for_metrics(part)
    reduced = [accelerator.reduce(own, how).item() for how in ("sum", "mean", "max")]
    return accelerator.gather(own).tolist(), gathered, reduced, accelerator.check_trigger(), accelerator.check_trigger()


def test_the_accelerator_goes_by_replicas(ranks, tmp_path):
    expected = ([1, 2], ["a", "b", "c"], [3, 1.5, 2], True, False)
    assert ranks.run(4, triggered, Layout(1, 2, 2), tmp_path) == [expected] * 4
