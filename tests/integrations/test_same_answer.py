"""Ten steps at a layout log and save what the stock Trainer does in one process at the same global batch."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import oslo
from tests.integrations import runs
from tests.integrations.runs import CLASSIFIER, LLAMA, Script, assert_close, check
from tests.support import models
from tests.support.models import Layout

slow = pytest.mark.slow
ACCUMULATING = Script().with_arguments(gradient_accumulation_steps=3, eval_strategy="steps", eval_steps=5)
LAYOUTS = [Layout(2, 1), Layout(1, 2), Layout(2, 2), Layout(2, 1, 2), Layout(1, 2, 2)]
REPLICAS = Layout(1, 1, 2)


def cases(*options, quick):
    """Every layout with every set of options. Those in `quick` stand for the rest."""
    found = [(layout, *option) for layout in LAYOUTS for option in options]
    return [pytest.param(*case, marks=() if case in quick else slow, id="-".join(map(str, case))) for case in found]


@pytest.mark.parametrize(
    ("layout", "lora"), cases([False], [True], quick=[(Layout(1, 2, 2), False), (Layout(2, 1), True)])
)
def test_a_language_model(ranks, tmp_path, layout, lora):
    check(ranks, Script(lora=lora, arguments=ACCUMULATING.arguments), layout, tmp_path)
    if lora:
        peft.PeftModel.from_pretrained(models.plain(LLAMA), tmp_path / "final")
    else:
        _, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final", output_loading_info=True)
        assert not any(report.values())


@pytest.mark.parametrize(("layout", "lora"), cases([False], [True], quick=[(Layout(2, 1, 2), False)]))
def test_sequence_classification(ranks, tmp_path, layout, lora):
    check(ranks, Script(CLASSIFIER, lora, ACCUMULATING.arguments), layout, tmp_path)


@slow
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("layout", [REPLICAS, Layout(2, 1, 2), Layout(1, 2, 2)], ids=str)
def test_fsdp(ranks, tmp_path, layout, lora):
    script = Script(lora=lora, arguments=ACCUMULATING.arguments).with_arguments(do_predict=True)
    check(ranks, script, layout, tmp_path, fsdp=True)


@pytest.mark.parametrize(
    ("layout", "fsdp"),
    [
        (Layout(1, 1, context=2), False),
        (Layout(1, 1, 2, expert=2), False),
        pytest.param(Layout(1, 1, 2, context=2, expert=2), True, marks=slow),
        pytest.param(Layout(1, 2, context=2), False, marks=slow),
        pytest.param(Layout(1, 2, 2, expert=2), False, marks=slow),
    ],
    ids=str,
)
def test_context_and_expert_ranks(ranks, tmp_path, layout, fsdp):
    check(ranks, Script("Qwen3MoeForCausalLM", arguments=ACCUMULATING.arguments), layout, tmp_path, fsdp=fsdp)


@slow
def test_sequence_classification_under_fsdp(ranks, tmp_path):
    check(ranks, Script(CLASSIFIER, False, ACCUMULATING.arguments), Layout(1, 2, 2), tmp_path, fsdp=True)


@slow
@pytest.mark.parametrize("schedule", ["interleaved", "zero_bubble"])
def test_other_schedules(ranks, tmp_path, schedule):
    check(ranks, ACCUMULATING, Layout(1, 2, 2, schedule), tmp_path, fused=True)


@slow
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForTokenClassification"])
@pytest.mark.parametrize("layout", [Layout(2, 1, 2, sequence=True), Layout(1, 2, 2)], ids=str)
def test_other_models_fused(ranks, tmp_path, layout, name):
    check(ranks, Script(name).with_arguments(adam_epsilon=1e-3), layout, tmp_path, fused=True)


def summed_loss(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return F.cross_entropy(logits * 2, targets, reduction="sum") / num_items_in_batch


def with_loss_function():
    return {"compute_loss_func": summed_loss}


class MeanOverTokens:
    """Ignores `num_items_in_batch`, and reads the logits of a call that has labels."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        is_scored = inputs["labels"][:, 1:] != -100
        loss = outputs.loss + 0.01 * outputs.logits[:, :-1].logsumexp(-1)[is_scored].square().mean()
        return (loss, outputs) if return_outputs else loss


class MeanOverRows:
    loss_mean_over = "rows"

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:]
        outputs = model(**inputs)
        by_token = F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels, reduction="none")
        loss = (by_token.sum(1) / (labels != -100).sum(1)).mean()
        return (loss, outputs) if return_outputs else loss


class TwoCalls:
    """Compares the outputs of two calls, so both graphs are alive at once."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        changed = model(input_ids=inputs["input_ids"] // 2, attention_mask=inputs["attention_mask"])
        is_scored = inputs["labels"][:, 1:] != -100
        loss = outputs.loss + 0.1 * (outputs.logits - changed.logits)[:, :-1][is_scored].square().mean()
        return (loss, outputs) if return_outputs else loss


class FromLogProbs:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if not model.training:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if hasattr(self.model, "token_log_probs"):
            log_probs = self.model.token_log_probs(**inputs)
        else:
            logits = model(**inputs).logits[:, :-1].transpose(1, 2)
            log_probs = -F.cross_entropy(logits, inputs["labels"][:, 1:], reduction="none")
        return log_probs.square().sum() / num_items_in_batch


class OwnStep:
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = 3 * self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        self.accelerator.backward(loss)
        return loss.detach()


OWN_LOSSES = {
    "function": Script(extras=with_loss_function, arguments=ACCUMULATING.arguments),
    "smoothing": ACCUMULATING.with_arguments(label_smoothing_factor=0.1),
    "tokens": Script(mixin=MeanOverTokens),
    "rows": Script(mixin=MeanOverRows),
    "two_calls": Script(mixin=TwoCalls),
    "step": Script(mixin=OwnStep),
}


@pytest.mark.parametrize(
    ("layout", "kind"),
    [pytest.param(Layout(1, 2, 2), "tokens", id="quick")]
    + [
        pytest.param(layout, kind, marks=slow, id=f"{layout}-{kind}")
        for layout in (Layout(2, 1, 2), Layout(1, 2, 2, "interleaved"))
        for kind in OWN_LOSSES
    ],
)
def test_a_loss_of_the_users_own(ranks, tmp_path, layout, kind):
    check(ranks, OWN_LOSSES[kind], layout, tmp_path)


@pytest.mark.parametrize(
    ("layout", "fsdp"), [(Layout(2, 2), False), (Layout(1, 2, 2), False), (REPLICAS, True), (REPLICAS, False)], ids=str
)
@pytest.mark.sampled(every=4)
def test_a_loss_from_token_log_probs_which_passes_by_ddps_wrapper(ranks, tmp_path, layout, fsdp):
    script = Script(mixin=FromLogProbs).with_arguments(gradient_accumulation_steps=3)
    check(ranks, script, layout, tmp_path, fsdp=fsdp)


@slow
@pytest.mark.parametrize("layout", [REPLICAS, Layout(1, 2, 2)], ids=str)
def test_a_loss_of_two_calls_under_fsdp(ranks, tmp_path, layout):
    check(ranks, OWN_LOSSES["two_calls"], layout, tmp_path, fsdp=True)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self._rows = rows

    def __iter__(self):
        return iter(self._rows)


def with_streams():
    train, held_out = runs.records(LLAMA, runs.TRAIN_RECORDS, 0), runs.records(LLAMA, runs.EVAL_RECORDS, 1)
    return {"train_dataset": Stream(train), "eval_dataset": Stream(held_out)}


def without_metrics():
    return {"compute_metrics": None}


def with_running_metrics():
    seen = []

    def add_batch(prediction, compute_result):
        seen.append(prediction.predictions.max(-1).values[prediction.label_ids != -100])
        return {"best": torch.cat(seen).mean(), "batches": len(seen)} if compute_result else {}

    return {"compute_metrics": add_batch}


OPTIONS = {
    "batch_metrics": Script(extras=with_running_metrics).with_arguments(batch_eval_metrics=True, eval_on_start=True),
    "step_beyond_epoch": Script().with_arguments(gradient_accumulation_steps=8),
    "streams": Script(extras=with_streams).with_arguments(gradient_accumulation_steps=3),
    "loss_only": Script(extras=without_metrics).with_arguments(logging_steps=4, max_grad_norm=0),
    "checkpointing": Script().with_arguments(activation_checkpointing=True, optim="sgd", learning_rate=0.1),
    "drop_last": Script().with_arguments(dataloader_drop_last=True, max_steps=-1, num_train_epochs=2),
    "tokens_seen": Script().with_arguments(include_num_input_tokens_seen="non_padding", eval_accumulation_steps=1),
    "plateau": Script().with_arguments(lr_scheduler_type="reduce_lr_on_plateau", eval_strategy="epoch"),
    "adafactor": Script().with_arguments(optim="adafactor", train_sampling_strategy="sequential"),
}


@slow
@pytest.mark.parametrize("option", OPTIONS)
def test_arguments_mean_the_same(ranks, tmp_path, option):
    check(ranks, OPTIONS[option], Layout(1, 2, 2), tmp_path)


def translated(layout, folder):
    """The docs' example of another trainer."""
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 20, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=models.VOCABULARY, decoder_start_token_id=0, **sizes)
    model, cls = models.randomized(transformers.T5ForConditionalGeneration(config)), transformers.Seq2SeqTrainer
    if layout is not None:
        model, cls = oslo.parallelize(model, **layout.arguments), type("Mixed", (oslo.ParallelTrainerMixin, cls), {})
    rows = runs.GLOBAL_BATCH // (layout.data if layout else 1)
    args = transformers.Seq2SeqTrainingArguments(
        str(folder), rows, per_device_eval_batch_size=rows, max_steps=3, save_strategy="no", predict_with_generate=True
    )
    trainer = cls(model, args, runs.collate, runs.records(LLAMA, runs.TRAIN_RECORDS, 0))
    loss = trainer.train().training_loss
    output = trainer.predict(runs.records(LLAMA, 11, 1), max_length=6, min_length=6)
    return loss, output.predictions, trainer.evaluate(runs.records(LLAMA, 8, 1))["eval_loss"]


@slow
def test_the_mixin_on_seq2seq_trainer(ranks, tmp_path):
    assert_close(ranks.run(4, translated, Layout(2, 1, 2), tmp_path), [translated(None, tmp_path)] * 4)


def predictions(layout, folder, count):
    script = Script().with_arguments(include_for_metrics=["inputs", "loss"])
    output = runs.trainer_for(script, layout, folder).predict(runs.records(LLAMA, count, 2))
    scored = output.label_ids != -100
    return output.predictions[scored], output.label_ids, runs.without_timings(output.metrics)


@pytest.mark.parametrize("count", [2, 14])
def test_predict_gives_each_record_once_on_every_rank(ranks, tmp_path, count):
    expected = predictions(None, tmp_path, count)
    assert len(expected[1]) == count
    for result in ranks.run(4, predictions, Layout(2, 1, 2), tmp_path, count):
        assert_close(result, expected)


def sizes(layout, folder):
    trainer = runs.trainer_for(Script("GPT2LMHeadModel").with_arguments(max_steps=1), layout, folder)
    trainer.train()
    return trainer.state.total_flos, trainer.get_num_trainable_parameters()


@slow
def test_sizes_are_the_whole_models(ranks, tmp_path):
    assert_close(ranks.run(4, sizes, Layout(2, 2), tmp_path), [sizes(None, tmp_path)] * 4)


def test_a_model_that_is_not_parallel_gets_the_stock_code(tmp_path):
    args = oslo.TrainingArguments(str(tmp_path), max_steps=2, optim="adafactor", dataloader_pin_memory=False)
    trained = []
    for cls in (transformers.Trainer, oslo.Trainer):
        trainer = cls(models.drop_in(LLAMA), args, runs.collate, runs.records(LLAMA, 16, 0))
        trainer.train()
        trained.append(trainer.model.state_dict())
        assert type(trainer) is cls and type(trainer.accelerator).__name__ == "Accelerator"
    torch.testing.assert_close(*trained, rtol=0, atol=0)
