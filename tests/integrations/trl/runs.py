"""One script for each of TRL's trainers, which runs under oslo.trl at a layout or under stock TRL in one process."""

import dataclasses
import functools
import os
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from safetensors.torch import load_file

import oslo
import oslo.trl
from oslo.families import tiny
from tests.support import models
from tests.support.compare import TOLERANCE

GLOBAL_BATCH = 4
WITH_TOWER = "qwen3_5_moe"  # the model that is loaded by its image-text class
# With two replicas, one has nothing left in an epoch's last batch.
TRAIN_RECORDS, EVAL_RECORDS = 13, 6
WORDS = ["<pad>", "<s>", "</s>", "user", "assistant", *(f"w{index}" for index in range(5, models.VOCABULARY))]
OPTIONS = {
    "max_steps": 10,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-5,  # Adam would turn the rounding error of a gradient that is 0 into a full step
    "bf16": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} "
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }} </s> {% endgeneration %}"
    "{% else %}{{ message.content }} </s> {% endif %}{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)
TIMINGS = ("runtime", "per_second", "_time", "flos")
_FOLDERS = tempfile.TemporaryDirectory(prefix="oslo-trl-")

assert_close = functools.partial(torch.testing.assert_close, rtol=TOLERANCE, atol=TOLERANCE)


@dataclasses.dataclass(frozen=True)
class Script:
    """What a user writes. `adapter` is "config" for `peft_config`, or "loaded" for one that was trained before."""

    method: str
    adapter: str | None = None
    options: tuple = ()
    model: str = "llama"

    def __hash__(self):
        return hash(repr(self))  # an option may be a list or a dict

    def with_options(self, **options):
        return dataclasses.replace(self, options=tuple({**dict(self.options), **options}.items()))


def tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id_ for id_, word in enumerate(WORDS)}, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **special)


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj", "down_proj"], **options})


@functools.cache
def sources():
    """A folder with a checkpoint for each value of `Script.model`, and an adapter that is not zero."""
    folder = Path(_FOLDERS.name)
    llama = models.plain("LlamaForCausalLM", num_hidden_layers=2, tie_word_embeddings=True)
    llama.save_pretrained(folder / "llama")
    tokenizer().save_pretrained(folder / "tokenizer")
    models.plain("LlamaForCausalLM", num_hidden_layers=4).save_pretrained(folder / "deep llama")
    models.plain("LlamaForSequenceClassification", num_labels=1).save_pretrained(folder / "scorer")
    torch.manual_seed(0)
    peft.get_peft_model(llama, lora(init_lora_weights=False)).save_pretrained(folder / "adapter")
    sizes = {**models.CONFIGS["llama"], "num_hidden_layers": 2, "num_local_experts": 3, "vocab_size": len(WORDS)}
    sizes["intermediate_size"] = 16  # torch's grouped product needs rows of a multiple of 16 bytes
    mixtral = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, router_aux_loss_coef=0.5))
    models.randomized(mixtral).save_pretrained(folder / "mixtral")
    del sizes["num_local_experts"]
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "head_dim": 8}
    glm = transformers.Glm4MoeForCausalLM(transformers.Glm4MoeConfig(**sizes, **experts, first_k_dense_replace=1))
    models.randomized(glm).save_pretrained(folder / "glm4_moe")
    models.plain("LlamaForCausalLM", num_hidden_layers=2, attention_bias=True, mlp_bias=True).save_pretrained(
        folder / "biased llama"
    )
    models.plain("GPT2LMHeadModel", n_layer=2).save_pretrained(folder / "gpt2")
    hybrid = tiny.tiny_config(transformers.Qwen3_5MoeForConditionalGeneration, transformers.Qwen3_5MoeConfig())
    hybrid.text_config.update({"rms_norm_eps": 0.01, "router_aux_loss_coef": 0.5})
    tiny.random_model(transformers.Qwen3_5MoeForConditionalGeneration, hybrid).save_pretrained(folder / WITH_TOWER)
    return folder


def _text(seed, role):
    ids = torch.randint(5, len(WORDS), (1 + seed * 3 % 4,), generator=torch.Generator().manual_seed(seed))
    return [{"role": role, "content": " ".join(WORDS[id_] for id_ in ids)}]


def dataset(method, seeds):
    rows = []
    for seed in seeds:
        prompt = _text(seed, "user")
        chosen, rejected = _text(3 * seed + 100, "assistant"), _text(2 * seed + 301, "assistant")
        forms = {
            "SFT": {"messages": prompt + chosen},
            "DPO": {"prompt": prompt, "chosen": chosen, "rejected": rejected},
            "GRPO": {"prompt": prompt},
        }
        rows.append(forms[{"KTO": "DPO", "Reward": "DPO", "Distillation": "GRPO", "RLOO": "GRPO"}.get(method, method)])
    return datasets.Dataset.from_list(rows)


def mean_id(completion_ids, **_):
    return [sum(ids) / len(ids) / len(WORDS) for ids in completion_ids]


def _scripted(count, trainer):
    """Each depends on the step and on the row's place in the global batch, and not on the layout."""
    first_row = trainer.accelerator.process_index * count
    completions = []
    for row in range(first_row, first_row + count):
        generator = torch.Generator().manual_seed(100 * trainer.state.global_step + row)
        completions.append([*torch.randint(5, len(WORDS), (1 + row % 4,), generator=generator).tolist(), 2])
    return completions


def scripted_completions(prompts, trainer):
    prompt_ids = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    return {"prompt_ids": prompt_ids, "completion_ids": _scripted(len(prompts), trainer), "logprobs": None}


def load(source, layout, fused=True, **options):
    """`layout` is None for plain transformers, and "whole" for oslo's class in one process."""
    auto_class = "AutoModelForImageTextToText" if Path(source).name == WITH_TOWER else "AutoModelForCausalLM"
    if Path(source).name == "scorer":
        auto_class = "AutoModelForSequenceClassification"
    if layout is None:
        return getattr(transformers, auto_class).from_pretrained(source, dtype=options.get("dtype"))
    if layout == "whole":
        model = getattr(oslo, auto_class).from_pretrained(source, dtype=options.get("dtype"))
    else:
        options = {"micro_batch_size": 3, **layout.arguments, **options}
        model = getattr(oslo, auto_class).from_pretrained_with_parallel(source, **options)
    return model.fuse() if fused else model


def trainer_for(script, layout, source, folder, loading=(), **arguments):
    library = trl if layout is None else oslo.trl
    rows = GLOBAL_BATCH // getattr(layout, "data", 1)
    options = {**OPTIONS, "per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
    if script.method in ("GRPO", "RLOO"):
        options |= {"num_generations": 4, "beta": 0.1, "temperature": 0.8, "max_completion_length": 5}
        arguments = {"reward_funcs": mean_id, **arguments}
    if script.method == "GRPO":
        arguments.setdefault("rollout_func", scripted_completions)
    config = getattr(library, f"{script.method}Config")(str(folder), **options | dict(script.options))

    model = load(source / script.model, layout, **dict(loading))
    if script.adapter == "loaded":
        load_adapter = peft.PeftModel.from_pretrained if layout is None else oslo.load_peft_model
        model = load_adapter(model, source / "adapter", is_trainable=True)
    elif script.adapter == "config":
        arguments.setdefault("peft_config", lora())
    data = {
        "train_dataset": dataset(script.method, range(TRAIN_RECORDS)),
        "eval_dataset": dataset(script.method, range(50, 50 + EVAL_RECORDS)),
    }
    cls = getattr(library, f"{script.method}Trainer")
    with mock.patch.dict(os.environ, CI="1", TRL_EXPERIMENTAL_SILENCE="1"):  # the first turns TRL's telemetry off
        trainer = cls(model, args=config, processing_class=tokenizer(), **data | arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    if script.method == "RLOO":  # which takes no rollout_func. The model generates, and its answers give way
        generate = trainer._generate_single_turn
        trainer._generate_single_turn = lambda *args: _scripted(len(generate(*args)), trainer)
    return trainer


def finish(trainer, folder, resume=None):
    """Trains, evaluates and saves in `folder`/final. Returns everything that was logged."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Fused modules are using PyTorch")
        trainer.train(resume)
        trainer.evaluate()
    trainer.save_model(str(folder / "final"))
    history = trainer.state.log_history
    if "rewards/accuracies" in history[0] and abs(history[0]["rewards/margins"]) < TOLERANCE:
        del history[0]["rewards/accuracies"]  # the policy still equals its reference, so rounding decides each pair
    return [{key: value for key, value in logged.items() if not key.endswith(TIMINGS)} for logged in history]


def run(script, layout, source, folder, **loading):
    datasets.disable_progress_bars()
    trainer = trainer_for(script, layout, source, folder, loading)
    if script.adapter == "config":
        trainer.save_model(str(folder / "start"))
    return finish(trainer, folder)


def weights_in(folder):
    (path,) = folder.glob("*model.safetensors")
    return load_file(path)


_references = {}


def reference(script, start):
    """Stock TRL's logs and weights. `start` is where a run at any layout has saved its untrained adapter."""
    if script not in _references:
        folder = Path(tempfile.mkdtemp(dir=_FOLDERS.name))
        trainer = trainer_for(script, None, sources(), folder)
        if script.adapter == "config":
            peft.set_peft_model_state_dict(trainer.model, weights_in(start))
        _references[script] = finish(trainer, folder), weights_in(folder / "final")
    return _references[script]


def check(ranks, script, layout, folder, **loading):
    """Every rank logs what stock TRL logs, and the saved weights are the same."""
    results = ranks.run(layout.size, run, script, layout, sources(), folder, **loading)
    logs, weights = reference(script, folder / "start")
    assert logs[1]["grad_norm"] > 0
    for result in results:
        assert_close(result, logs)
    assert_close(weights_in(folder / "final"), weights)
