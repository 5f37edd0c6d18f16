"""`DistillationTrainer` logs and learns what stock TRL does in one process, wherever the student and teachers are."""

import dataclasses
import functools
import tempfile
import warnings
import zlib
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
from torch.utils._python_dispatch import TorchDispatchMode

import oslo.trl
from oslo.kernels import chunked_head
from tests.integrations.trl import runs
from tests.support import models
from tests.support.models import Layout
from tests.support.tiers import slow_except

TENSOR, STAGES, REPLICAS = Layout(2, 1), Layout(1, 2), Layout(1, 1, 2)
SCRIPT = runs.Script("Distillation").with_options(max_steps=4, temperature=0.8, max_completion_length=5)
EXPERTS = Layout(1, 1, 2, expert=2)
PLAIN = None  # a teacher of transformers' own class, whole on every rank


@dataclasses.dataclass(frozen=True)
class Case:
    layout: Layout | str
    teacher_layout: Layout | str | None
    script: runs.Script = SCRIPT
    loading: tuple = ()
    teacher_loading: tuple = ()
    teachers: tuple = ("deep llama",)


@functools.cache
def sources():
    """With wider teachers: one has a soft cap, one a bias in its head, and one has whole blocks to quantize."""
    folder = runs.sources()
    sizes = {"vocab_size": len(runs.WORDS), "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes["intermediate_size"] = 64
    gemma = transformers.Gemma2Config(**sizes, num_key_value_heads=2, head_dim=12, final_logit_softcapping=2.0)
    models.randomized(transformers.Gemma2ForCausalLM(gemma)).save_pretrained(folder / "gemma2")
    models.randomized(transformers.PhiForCausalLM(transformers.PhiConfig(**sizes))).save_pretrained(folder / "phi")
    llama = transformers.LlamaConfig(**sizes | {"hidden_size": 128, "intermediate_size": 128})
    models.randomized(transformers.LlamaForCausalLM(llama)).save_pretrained(folder / "wide llama")
    return folder


def scripted_completions(prompt_ids, *_):
    """Each follows from its prompt, and not from the layout."""
    seeds = [zlib.crc32(repr(ids).encode()) for ids in prompt_ids]
    return [[5 + seed // 7**place % (len(runs.WORDS) - 5) for place in range(1 + seed % 4)] + [2] for seed in seeds]


def trainer_for(case, is_stock, source, folder, **arguments):
    datasets.disable_progress_bars()
    layout, teacher_layout = (None, None) if is_stock else (case.layout, case.teacher_layout)
    teachers = {name: runs.load(source / name, teacher_layout, **dict(case.teacher_loading)) for name in case.teachers}
    arguments.setdefault("teacher_model", teachers if len(teachers) > 1 else teachers[case.teachers[0]])
    arguments["eval_dataset"] = runs.dataset("Distillation", range(50, 57))  # whose last batch is uneven
    if len(teachers) > 1:
        arguments["train_dataset"] = runs.dataset("Distillation", range(runs.TRAIN_RECORDS))
        for name in ("train_dataset", "eval_dataset"):
            ids = [case.teachers[row % 3 == 0] for row in range(len(arguments[name]))]
            arguments[name] = arguments[name].add_column("teacher_id", ids)
    trainer = runs.trainer_for(case.script, layout, source, folder, case.loading, **arguments)
    trainer._generate_single_turn = scripted_completions
    return trainer


def run(case, source, folder):
    trainer = trainer_for(case, False, source, folder)
    if case.script.adapter == "config":
        trainer.save_model(str(folder / "start"))
    return runs.finish(trainer, folder)


_references = {}


def reference(case, start):
    key = case.script, case.teachers
    if key not in _references:
        folder = Path(tempfile.mkdtemp(dir=sources()))
        trainer = trainer_for(case, True, sources(), folder)
        if case.script.adapter == "config":
            peft.set_peft_model_state_dict(trainer.model, runs.weights_in(start))
        _references[key] = runs.finish(trainer, folder), runs.weights_in(folder / "final")
    return _references[key]


FSDP, UNFUSED = (("fsdp", True),), (("fused", False),)
JSD = SCRIPT.with_options(beta=0.3)
LORA = dataclasses.replace(SCRIPT.with_options(beta=0.0), adapter="config")
CASES = {
    "tensor ranks": Case(TENSOR, TENSOR, JSD, teachers=("phi",)),
    "stages": Case(STAGES, STAGES),
    "replicas, unfused": Case(REPLICAS, PLAIN, loading=UNFUSED),
    "FSDP2": Case(REPLICAS, REPLICAS, loading=FSDP, teacher_loading=FSDP),
    "context ranks": Case(Layout(1, 1, context=2), Layout(1, 1, context=2)),
    "one process": Case("whole", "whole"),
    "LoRA on tensor ranks, a teacher under FSDP2": Case(TENSOR, REPLICAS, LORA, teacher_loading=FSDP),
    "replicas, a teacher on tensor ranks": Case(REPLICAS, TENSOR, JSD, teachers=("phi",)),
    "tensor ranks, a teacher in stages": Case(TENSOR, STAGES, JSD, teachers=("phi",)),
    "stages, a teacher on tensor ranks": Case(STAGES, TENSOR),
    "two teachers under FSDP2": Case(REPLICAS, REPLICAS, JSD, FSDP, FSDP, ("gemma2", "phi")),
    "two teachers, stages": Case(STAGES, PLAIN, JSD, teachers=("gemma2", "phi")),
    "expert ranks, accumulated batches": Case(
        EXPERTS,
        EXPERTS,
        dataclasses.replace(SCRIPT, model="mixtral").with_options(gradient_accumulation_steps=2),
        teachers=("glm4_moe",),
    ),
    "mixtures, 2x2": Case(
        Layout(2, 2), Layout(2, 2), dataclasses.replace(SCRIPT, model="mixtral"), teachers=("glm4_moe",)
    ),
}


@pytest.mark.parametrize("name", slow_except(["replicas, a teacher on tensor ranks", "one process"], CASES))
def test_it_trains_as_one_process_does(ranks, tmp_path, name):
    case = CASES[name]
    if case.layout == "whole":
        results = [run(case, sources(), tmp_path)]
    else:
        results = ranks.run(case.layout.size, run, case, sources(), tmp_path)
    logs, weights = reference(case, tmp_path / "start")
    assert logs[1]["grad_norm"] > 0
    runs.assert_close(results, [logs] * len(results))
    runs.assert_close(runs.weights_in(tmp_path / "final"), weights)


class LargestLogits(TorchDispatchMode):
    """Notes the most positions that any tensor has had a value for each token of."""

    positions = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim > 1 and result.shape[-1] == len(runs.WORDS):
            is_weight = result.shape[:-1] == (models.CONFIGS["llama"]["hidden_size"],)
            self.positions = max(self.positions, 0 if is_weight else result.shape[:-1].numel())
        return result


def test_the_logits_are_built_a_chunk_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(chunked_head, "_MIN_CHUNK_ROWS", 2)
    trainer = trainer_for(Case("whole", PLAIN, SCRIPT.with_options(max_steps=1)), False, sources(), tmp_path)
    with LargestLogits() as largest:
        trainer.train()
    assert 0 < largest.positions <= 3


@pytest.mark.slow
def test_a_head_with_a_hook_is_called(tmp_path):
    case = Case("whole", PLAIN)
    trainer = trainer_for(case, False, sources(), tmp_path)
    shapes = []
    trainer.teacher_models[None].lm_head.register_forward_hook(lambda _, args, logits: shapes.append(logits.shape))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Fused modules are using PyTorch")
        trainer.train()
    trainer.save_model(str(tmp_path / "final"))
    assert {shape[-1] for shape in shapes} == {len(runs.WORDS)}
    runs.assert_close(runs.weights_in(tmp_path / "final"), reference(case, None)[1])


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "float32"}


def evaluated_by_name(is_stock, source, folder):
    quantization = transformers.BitsAndBytesConfig(**NF4)
    script = JSD.with_options(teacher_model_init_kwargs={"quantization_config": quantization})
    layouts = {} if is_stock else {"teacher_layout": TENSOR.arguments, "layout": {}}
    library = trl if is_stock else oslo.trl
    options = {**runs.OPTIONS, **dict(script.options), "per_device_eval_batch_size": 4 if is_stock else 2}
    data = runs.dataset("Distillation", range(7))
    trainer = library.DistillationTrainer(
        str(source / "llama"),
        str(source / "wide llama"),
        args=library.DistillationConfig(str(folder), use_cpu=True, **options),
        eval_dataset=data,
        processing_class=runs.tokenizer(),
        **layouts,
    )
    trainer._generate_single_turn = scripted_completions
    teacher = trainer.teacher_models[None]
    assert teacher.is_loaded_in_4bit and (is_stock or teacher.mpu.tensor.size == 2)
    for layer in teacher.modules() if is_stock else ():
        layer.support_avx512bf16_for_cpu = False  # with which bitsandbytes would round the activations to bf16
    return trainer.evaluate()["eval_loss"]


@pytest.mark.slow
def test_a_teacher_by_name_is_quantized_at_a_layout_of_its_own(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "1")  # which turns TRL's telemetry off
    expected = evaluated_by_name(True, sources(), tmp_path)
    runs.assert_close(ranks.run(2, evaluated_by_name, False, sources(), tmp_path), [expected] * 2)
