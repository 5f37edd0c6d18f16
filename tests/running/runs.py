"""Stock scripts, under `python` in one process, or on a pool's ranks as `oslo run` runs them."""

import contextlib
import functools
import io
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
import trl

import oslo.trl
from oslo.families import tiny
from oslo.running import rank
from oslo.running.program import Program
from tests.integrations.trl import runs as trl_runs
from tests.support import models
from tests.support.commands import printed_by

GLOBAL_BATCH = 8
TUNE = str(Path(__file__).with_name("tune.py"))
ONLINE = {"grpo": "GRPOTrainer", "rloo": "RLOOTrainer", "distillation": "DistillationTrainer"}
_FORMS = {"sft": "SFT", "tune": "SFT", "dpo": "DPO", "kto": "DPO", "reward": "DPO", **dict.fromkeys(ONLINE, "GRPO")}
SCRIPTS = list(_FORMS)
ZERO_2 = {
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto", "allgather_bucket_size": 100_000},
    **{name: {"enabled": "auto"} for name in ("bf16", "fp16")},
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"),
    "gradient_clipping": "auto",
}
_FOLDERS = tempfile.TemporaryDirectory(prefix="oslo-scripts-")


def _qwen(cls, config):
    config = tiny.tiny_config(cls, config)
    config.update({"rms_norm_eps": 0.01, "router_aux_loss_coef": 0.5, "pad_token_id": 0, "eos_token_id": 2})
    return tiny.random_model(cls, config)


_MODELS = {
    "llama": lambda: models.plain("LlamaForCausalLM", num_hidden_layers=2, tie_word_embeddings=True),
    "teacher": lambda: models.plain("LlamaForCausalLM", num_hidden_layers=3),
    "scorer": lambda: models.plain("LlamaForSequenceClassification", num_hidden_layers=2, num_labels=1),
    "qwen3_5_moe": lambda: _qwen(transformers.Qwen3_5MoeForCausalLM, transformers.Qwen3_5MoeTextConfig()),
    "qwen3_5": lambda: _qwen(transformers.Qwen3_5ForCausalLM, transformers.Qwen3_5TextConfig()),
}


@functools.cache
def source(name):
    """A checkpoint in bf16, which TRL widens, with its tokenizer."""
    folder = Path(_FOLDERS.name, name)
    _MODELS[name]().bfloat16().save_pretrained(folder)
    trl_runs.tokenizer().save_pretrained(folder)
    return str(folder)


@functools.cache
def data(form):
    folder = Path(_FOLDERS.name, form)
    folder.mkdir()
    rows = trl_runs.dataset(form, range(2 * GLOBAL_BATCH))
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder)


def program(script, model, folder, replicas=1, **more):
    options = {
        "model_name_or_path": source(model),
        "dataset_name": data(_FORMS[script]),
        "output_dir": folder,
        "per_device_train_batch_size": GLOBAL_BATCH // replicas,
        **trl_runs.OPTIONS,
        "max_steps": 2,
    }
    if script in ONLINE:
        options["max_completion_length"] = 4
    if script in ("grpo", "rloo"):
        options |= {"num_generations": 2, "beta": 0.1, "reward_funcs": f"{trl_runs.__name__}.mean_id"}
        options["reward_model_name_or_path"] = source("scorer")
    if script == "distillation":
        options["teacher_model_name_or_path"] = source("teacher")
    arguments = [word for name, value in (options | more).items() for word in (f"--{name}", str(value))]
    return Program(TUNE, arguments) if script == "tune" else Program(f"trl.scripts.{script}", arguments, True)


def _with_given_completions(generate):
    """The model generates. Each answer then gives way to one that depends on the step and the row alone."""

    def given(trainer, prompt_ids, *args, **kwargs):
        result = generate(trainer, prompt_ids, *args, **kwargs)
        first_row = trainer.accelerator.process_index * len(prompt_ids)
        completions = []
        for row in range(first_row, first_row + len(prompt_ids)):
            generator = torch.Generator().manual_seed(100 * trainer.state.global_step + row)
            completions.append([*torch.randint(5, models.VOCABULARY, (1 + row % 3,), generator=generator).tolist(), 2])
        return (completions, *result[1:]) if isinstance(result, tuple) else completions

    return given


@contextlib.contextmanager
def as_a_process(library, cache):
    """Puts back what a program changes. Yields what it prints. `library` has the trainers that it will use."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(mock.patch.multiple(sys, argv=[], path=list(sys.path)))
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        stack.enter_context(mock.patch("datasets.config.HF_DATASETS_CACHE", cache))
        stack.enter_context(mock.patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False))
        for cls in (getattr(library, name) for name in ONLINE.values() if hasattr(library, name)):
            given = _with_given_completions(cls._generate_single_turn)
            stack.enter_context(mock.patch.object(cls, "_generate_single_turn", given))
        yield stack.enter_context(contextlib.redirect_stdout(io.StringIO()))


def on_rank(program, layout, cache):
    with as_a_process(oslo.trl, cache) as printed:
        rank.run(program, layout)
    return printed.getvalue()


def command_on_rank(words, folder):
    """`oslo run`, to which the pool is a launcher."""
    with as_a_process(oslo.trl, folder / "cache"):
        return printed_by(words, folder)


_references = {}


def reference(script, model, **more):
    """The folder that the script writes under `python`."""
    key = (script, model, repr(more))
    if key not in _references:
        folder = Path(tempfile.mkdtemp(dir=_FOLDERS.name))
        with as_a_process(trl, folder / "cache"), mock.patch("accelerate.Accelerator.end_training"):
            program(script, model, folder, **more).run()  # whose end would stop this process's group
        _references[key] = folder
    return _references[key]
