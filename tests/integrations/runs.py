"""One training script, which runs under oslo.Trainer at a layout or under the stock Trainer in one process."""

import dataclasses
import functools
import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

import oslo
from tests.support import models
from tests.support.compare import TOLERANCE

LLAMA, CLASSIFIER = "LlamaForCausalLM", "LlamaForSequenceClassification"
GLOBAL_BATCH = 8
# With two replicas, one has nothing left in an epoch's last batch, and one row in the evaluation's last.
TRAIN_RECORDS, EVAL_RECORDS = 27, 13
_TIMINGS = ("runtime", "per_second", "preparation_time", "flos")
_FOLDERS = tempfile.TemporaryDirectory(prefix="oslo-trainers-")


@dataclasses.dataclass(frozen=True)
class Script:
    """What a user writes. `extras` is a module-level function that gives more arguments for the trainer."""

    name: str = LLAMA
    lora: bool = False
    arguments: tuple = ()
    mixin: type | None = None
    extras: object = None

    def with_arguments(self, **arguments):
        return dataclasses.replace(self, arguments=tuple({**dict(self.arguments), **arguments}.items()))


def records(name, count, seed):
    """Rows of different lengths, with different numbers of targets."""
    generator = torch.Generator().manual_seed(seed)
    found = []
    for index in range(count):
        ids = torch.randint(3, models.VOCABULARY, (4 + index * 5 % 7,), generator=generator)
        labels = ids.masked_fill(torch.arange(len(ids)) < index % 3, -100)
        if "SequenceClassification" in name:
            labels = ids[0] % 3
        elif "TokenClassification" in name:
            labels = torch.where(labels < 0, labels, labels % 3)
        found.append({"input_ids": ids, "labels": labels})
    return found


def collate(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True, padding_value=models.PAD)
    labels = [row["labels"] for row in rows]
    labels = pad_sequence(labels, batch_first=True, padding_value=-100) if labels[0].ndim else torch.stack(labels)
    return {"input_ids": ids, "attention_mask": (ids != models.PAD).long(), "labels": labels}


def metrics(prediction):
    """Changes if any record is missing, repeated or out of order."""
    scored = prediction.label_ids != -100
    best = prediction.predictions.max(-1)[scored]
    return {"targets": int(scored.sum()), "best": float((best * torch.linspace(0, 1, len(best)).numpy()).mean())}


def load(script, layout, fused=False, fsdp=False):
    """With no layout: plain transformers, and stock peft with the adapter that oslo starts from."""
    model = models.plain(script.name)
    if layout is not None:
        oslo.parallelize(model, micro_batch_size=3, **layout.arguments, **({"fsdp": True} if fsdp else {}))
        model = model.fuse() if fused else model
    if not script.lora:
        return model
    task = "SEQ_CLS" if script.name == CLASSIFIER else "CAUSAL_LM"
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type=task)
    return (peft if layout is None else oslo).get_peft_model(model, config)


def trainer_for(script, layout, folder, model=None, **loading):
    model = load(script, layout, **loading) if model is None else model
    rows = GLOBAL_BATCH // (layout.data if layout else 1)
    defaults = {
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "max_steps": 10,
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-5,  # Adam would turn the rounding error of a gradient that is 0 into a full step
        "weight_decay": 0.1,
        "warmup_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    args = oslo.TrainingArguments(str(folder), **defaults | dict(script.arguments))
    cls = transformers.Trainer if layout is None else oslo.Trainer
    if script.mixin:
        cls = type("OwnTrainer", (script.mixin, cls), {})
    options = {
        "data_collator": collate,
        "train_dataset": records(script.name, TRAIN_RECORDS, 0),
        "eval_dataset": records(script.name, EVAL_RECORDS, 1),
        "compute_metrics": metrics,
    }
    trainer = cls(model, args, **options | (script.extras() if script.extras else {}))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def without_timings(logged):
    """Also without the count of operations, which depends on each replica's padding."""
    return {key: 0 if key.endswith(_TIMINGS) else value for key, value in logged.items()}


def run(script, layout, folder, resume=None, **loading):
    """Trains, evaluates and saves in `folder`/final. Returns everything that was logged."""
    trainer = trainer_for(script, layout, folder, **loading)
    if script.lora and layout is not None:
        trainer.save_model(str(folder / "start"))
    if trainer.args.do_predict:
        trainer.predict(trainer.eval_dataset)
    trainer.train(resume)
    trainer.evaluate()
    trainer.save_model(str(folder / "final"))
    return [without_timings(logged) for logged in trainer.state.log_history]


def weights_in(folder):
    (path,) = (path for path in folder.glob("*model.safetensors"))
    return load_file(path)


_references = {}


def reference(script, start):
    """The stock Trainer's logs and folder. `start` is where a run at any layout has saved its untrained adapter."""
    if script not in _references:
        folder, model = Path(tempfile.mkdtemp(dir=_FOLDERS.name)), None
        if script.lora:
            model = peft.PeftModel.from_pretrained(models.plain(script.name), start, is_trainable=True)
        _references[script] = run(script, None, folder, model=model), folder
    return _references[script]


assert_close = functools.partial(torch.testing.assert_close, rtol=TOLERANCE, atol=TOLERANCE)


def check(ranks, script, layout, folder, **loading):
    """Every rank logs what the stock Trainer logs, and the saved weights are the same."""
    results = ranks.run(layout.size, run, script, layout, folder, **loading)
    logs, expected = reference(script, folder / "start")
    assert len(logs) > 2
    for result in results:
        assert_close(result, logs)
    assert_close(weights_in(folder / "final"), weights_in(expected / "final"))
    return expected


def saved_state(checkpoint):
    return json.loads((checkpoint / "trainer_state.json").read_text())
