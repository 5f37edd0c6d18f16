"""`layout=`: a script's own model, adapter and optimizer, or a model's name, train as in a stock trainer."""

import warnings
from functools import partial

import peft
import pytest
import torch
import transformers
import trl

import oslo
import oslo.trl
from tests.integrations import runs
from tests.integrations.runs import LLAMA, Script, assert_close, weights_in
from tests.integrations.trl import runs as trl_runs
from tests.running.runs import source
from tests.support import models
from tests.support.compare import error_from
from tests.support.models import Layout

slow = pytest.mark.slow
TENSOR, STAGES, REPLICAS = Layout(2, 1), Layout(1, 2), Layout(1, 1, 2)


def frozen_in_part(model):
    model.resize_token_embeddings(models.VOCABULARY + 3)
    model.model.layers[1].requires_grad_(False)
    return model


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["norm"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)
    model.get_base_model().model.layers[0].self_attn.q_proj.lora_A.requires_grad_(False)
    return model


def with_pissa(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights="pissa", task_type="CAUSAL_LM"))


def with_prompt(model):
    return peft.get_peft_model(model, peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"))


def own_script(prepare, layout, fsdp, folder):
    """Adagrad has state from the start. The script goes on with its own name for the model."""
    torch.manual_seed(0)
    model = prepare(models.plain(LLAMA, tie_word_embeddings=True))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": trained[:1], "lr": 0.02}, {"params": trained[1:]}]
    extras = {"optimizers": (torch.optim.Adagrad(groups, 0.01, initial_accumulator_value=0.1), None)}
    if layout is not None:
        extras["layout"] = layout.arguments | {"fsdp": fsdp}
    script = Script(extras=partial(dict, extras)).with_arguments(max_steps=3)
    trainer = runs.trainer_for(script, layout, folder, model)
    trainer.train()
    model.save_pretrained(folder / "final")
    assert layout is None or (model.mpu.replica.size, "fused whole" in model.summary()) == (
        layout.size // layout.data,
        True,
    )
    return [runs.without_timings(logged) for logged in trainer.state.log_history]


@pytest.mark.parametrize(
    ("prepare", "layout", "fsdp"),
    [
        pytest.param(frozen_in_part, STAGES, False, marks=slow),
        pytest.param(frozen_in_part, TENSOR, False, marks=slow),
        pytest.param(frozen_in_part, REPLICAS, True, marks=slow),
        (with_lora, TENSOR, False),
        pytest.param(with_lora, STAGES, False, marks=slow),
        pytest.param(with_lora, REPLICAS, True, marks=slow),
        pytest.param(with_pissa, REPLICAS, False, marks=slow),
        pytest.param(with_prompt, TENSOR, False, marks=slow),
    ],
)
def test_a_scripts_own_model_and_optimizer(ranks, tmp_path, prepare, layout, fsdp):
    logs = own_script(prepare, None, False, tmp_path / "stock")
    for result in ranks.run(layout.size, own_script, prepare, layout, fsdp, tmp_path):
        assert_close(result, logs)
    assert_close(weights_in(tmp_path / "final"), weights_in(tmp_path / "stock/final"))


def from_model_init(layout, folder):
    args = transformers.Seq2SeqTrainingArguments(str(folder), **trl_runs.OPTIONS | {"max_steps": 2})
    options = {"data_collator": runs.collate, "train_dataset": runs.records(LLAMA, 16, 0)}
    cls = transformers.Seq2SeqTrainer if layout is None else partial(oslo.Seq2SeqTrainer, layout=layout)
    trainer = cls(args=args, model_init=lambda: models.plain(LLAMA), **options)
    trainer.train()
    trainer.save_model()
    return layout and trainer.model.mpu.tensor.size


@slow
def test_model_init(ranks, tmp_path):
    from_model_init(None, tmp_path / "stock")
    assert ranks.run(2, from_model_init, TENSOR.arguments, tmp_path) == [2, 2]
    assert_close(weights_in(tmp_path), weights_in(tmp_path / "stock"))


def trl_trainer(library, method, model, folder, options=None, **arguments):
    config = getattr(library, f"{method}Config")(str(folder), **trl_runs.OPTIONS | (options or {}))
    data = trl_runs.dataset(method, range(8))
    return getattr(library, f"{method}Trainer")(model, args=config, train_dataset=data, **arguments)


def loaded_as(name, folder, layout=None):
    """The class, dtype and an overridden field of the model, for several `model_init_kwargs`."""
    library, arguments = (trl, {}) if layout is None else (oslo.trl, {"layout": layout})
    found = []
    for options in (None, {"dtype": "auto"}, {"dtype": None}, {"dtype": "float16", "rms_norm_eps": 0.5}):
        model = trl_trainer(library, "SFT", name, folder, {"model_init_kwargs": options}, **arguments).model
        found.append((type(model).__name__, model.dtype, model.config.rms_norm_eps))
    return found


def test_a_name_is_loaded_as_trl_loads_it(ranks, tmp_path):
    expected = loaded_as(source("llama"), tmp_path)
    assert [dtype for _, dtype, _ in expected] == [torch.float32, torch.bfloat16, torch.bfloat16, torch.float16]
    assert ranks.run(2, loaded_as, source("llama"), tmp_path, TENSOR.arguments) == [expected] * 2


def with_qlora(name, folder, layout=None):
    library, arguments = (trl, {}) if layout is None else (oslo.trl, {"layout": layout})
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    arguments |= {"quantization_config": quantization, "peft_config": trl_runs.lora()}
    trainer = trl_trainer(library, "DPO", name, folder, {"max_steps": 1}, **arguments)
    trainer.train()
    return trainer.state.log_history[0]["logps/chosen"], layout and trainer.model.summary()


@slow
def test_a_name_is_quantized_by_the_trainers_config(ranks, tmp_path):
    expected, _ = with_qlora(source("llama"), tmp_path)
    for result, summary in ranks.run(2, with_qlora, source("llama"), tmp_path, STAGES.arguments):
        assert result == pytest.approx(expected, rel=1e-4) and "quantized" in summary


def sizes_of_followers(sources, folder):
    def plain(name):
        return transformers.AutoModelForCausalLM.from_pretrained(sources[name])

    def sizes(model):
        return getattr(model, "mpu", None) and (model.mpu.tensor.size, model.mpu.pipeline.size)

    make = partial(trl_trainer, oslo.trl, model=sources["llama"], folder=folder, layout=STAGES.arguments)
    found = [sizes(make("DPO", ref_model=plain("llama")).ref_model)]
    for teacher, layout in (
        (sources["teacher"], None),
        (plain("teacher"), None),
        (sources["teacher"], TENSOR.arguments),
    ):
        found += map(sizes, make("Distillation", teacher_model=teacher, teacher_layout=layout).teacher_models.values())

    shallow = models.plain("LlamaForSequenceClassification", num_hidden_layers=1, num_labels=1)
    rewards = {"reward_funcs": [sources["scorer"], shallow], "reward_processing_classes": [trl_runs.tokenizer()] * 2}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found += map(sizes, make("GRPO", **rewards).reward_funcs)
    return found, sum("Every rank holds all of" in str(warning.message) for warning in caught)


@slow
def test_other_models_follow_where_they_can(ranks, tmp_path):
    sources = {name: source(name) for name in ("llama", "teacher", "scorer")}
    expected = [(1, 2), (1, 2), (1, 2), (2, 1), (1, 2), None], 1
    assert ranks.run(2, sizes_of_followers, sources, tmp_path) == [expected] * 2


def errors_of_mistakes(folder):
    two_adapters = with_lora(models.plain(LLAMA))
    two_adapters.add_adapter("other", peft.LoraConfig())
    inside = models.plain(LLAMA)
    inside.add_adapter(peft.LoraConfig())
    mistakes = {
        "must be a dict": (models.plain(LLAMA), "2x2"),
        "layout has tensor_size": (models.plain(LLAMA), {"tensor_size": 2}),
        "fuse must be True or False": (models.plain(LLAMA), {"fuse": "no"}),
        "Leave deployment out": (models.plain(LLAMA), {"deployment": True}),
        "needs a transformers model": (torch.nn.Linear(2, 2), {}),
        "Give the layout in one place": (models.sharded(LLAMA, STAGES), TENSOR.arguments),
        "takes one adapter": (two_adapters, {}),
        "use peft.get_peft_model": (inside, {}),
    }
    args = oslo.TrainingArguments(str(folder))
    return {text: error_from(oslo.Trainer, model, args, layout=layout) for text, (model, layout) in mistakes.items()}


def test_mistakes_are_refused(ranks, tmp_path):
    for errors in ranks.run(2, errors_of_mistakes, tmp_path):
        for text, error in errors.items():
            assert text in error
