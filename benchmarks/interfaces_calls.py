"""For interfaces.py: a model's own methods and `pipeline`, on published weights."""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import harness
import peft
import torch
import transformers
import workload
from torch.utils.flop_counter import FlopCounterMode

import oslo

BERT = "google-bert/bert-base-uncased"
ROBERTA = "FacebookAI/roberta-base"
VIT = "google/vit-base-patch16-224"
T5 = "google-t5/t5-small"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_LEAST_SECONDS = 0.5  # a shorter call is repeated for so long, and its median counts
_NEW_TOKENS = {"max_new_tokens": 24, "min_new_tokens": 24}
Work = Callable[[], Any]


@dataclass(frozen=True)
class Setting:
    """One side of one case."""

    side: str
    is_large: bool
    options: argparse.Namespace
    device: torch.device

    def load(self, auto_class: str, name: str | None = None) -> Any:
        cls = getattr(oslo if self.side == "oslo" else transformers, auto_class)
        dtype = harness.DTYPES[self.options.dtype]
        model = cls.from_pretrained(name or self.options.model, dtype=dtype).to(self.device)
        if self.side == "compile":
            model.compile()
        return model.fuse() if self.side == "oslo" else model

    def pick(self, small: Any, large: Any) -> Any:
        return large if self.is_large else small

    def batch(self, rows: int, length: int, side: str = "right") -> dict[str, torch.Tensor]:
        """The rows' lengths go from `length` down to three quarters of it."""
        ids = torch.randint(5, 250, (rows, length), generator=torch.Generator().manual_seed(length))
        mask = torch.arange(length) < torch.linspace(length, length * 0.75, rows)[:, None]
        mask = mask if side == "right" else mask.flip(1)
        return {"input_ids": ids.to(self.device), "attention_mask": mask.long().to(self.device)}


def texts(count: int, sentences: int) -> list[str]:
    """Of different lengths, up to so many sentences."""
    sentence = "On day {} the ferry left the harbour late, and nobody on board seemed to mind."
    return [
        " ".join(map(sentence.format, range(row, row + sentences - row % 3 * sentences // 8))) for row in range(count)
    ]


def encoder_forward(name: str, setting: Setting) -> Work:
    model = setting.load("AutoModel", name)
    return partial(torch.no_grad()(model), **setting.batch(*setting.pick((1, 27), (12, 340))))


def vit_forward(setting: Setting) -> Work:
    model = setting.load("AutoModelForImageClassification", VIT)
    return partial(
        torch.no_grad()(model), torch.randn(setting.pick(1, 14), 3, 224, 224).to(setting.device, model.dtype)
    )


def prompt(setting: Setting) -> Work:
    model = setting.load("AutoModelForCausalLM")
    return partial(torch.no_grad()(model), **setting.batch(1, setting.pick(37, 1400)), logits_to_keep=1)


def step_of(model: Any, **batch: Any) -> Work:
    optimizer = workload.adamw(parameter for parameter in model.train().parameters() if parameter.requires_grad)

    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def causal_step(setting: Setting, with_lora: bool = False) -> Work:
    model = setting.load("AutoModelForCausalLM")
    if with_lora:
        library = oslo if setting.side == "oslo" else peft
        model = library.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    ids = setting.batch(*setting.pick((1, 110), (3, 600)))["input_ids"]
    return step_of(model, input_ids=ids, labels=ids, use_cache=False)


def bert_step(setting: Setting) -> Work:
    batch = setting.batch(*setting.pick((4, 27), (8, 200)))
    labels = batch["input_ids"][:, 0] % 2
    return step_of(setting.load("AutoModelForSequenceClassification", BERT), **batch, labels=labels)


def t5_step(setting: Setting) -> Work:
    batch = setting.batch(*setting.pick((2, 60), (8, 300)))
    labels = batch["input_ids"][:, : setting.pick(20, 70)].contiguous()
    return step_of(setting.load("AutoModelForSeq2SeqLM", T5), **batch, labels=labels)


def t5_generate(setting: Setting) -> Work:
    model = setting.load("AutoModelForSeq2SeqLM", T5)
    return partial(model.generate, **setting.batch(*setting.pick((1, 27), (8, 300))), **_NEW_TOKENS)


def generate(setting: Setting, **choices: Any) -> Work:
    model = setting.load("AutoModelForCausalLM")
    batch = setting.batch(*setting.pick((1, 21), (6, 180)), side="left")
    return partial(model.generate, **batch, **_NEW_TOKENS, **choices)


def generate_batch(setting: Setting) -> Work:
    """The peer is `generate` on padded rows."""
    model = setting.load("AutoModelForCausalLM")
    batch = setting.batch(*setting.pick((3, 21), (24, 90)), side="left")
    if setting.side != "oslo":
        return partial(model.generate, **batch, **_NEW_TOKENS)
    prompts = [ids[mask.bool()].tolist() for ids, mask in zip(*batch.values(), strict=True)]
    return partial(model.generate_batch, prompts, transformers.GenerationConfig(**_NEW_TOKENS), progress_bar=False)


def pipeline(task: str, auto_class: str, name: str | None, setting: Setting, **arguments: Any) -> Work:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name or setting.options.model)
    run = transformers.pipeline(task, setting.load(auto_class, name), tokenizer=tokenizer, device=setting.device)
    count, sentences = setting.pick((1, 1), (4, 6) if task == "text-generation" else (32, 9))
    return partial(run, texts(count, sentences), batch_size=min(count, 16), **arguments)


def _prepare(name: str, side: str, is_large: bool, options: argparse.Namespace, device: torch.device) -> harness.Run:
    work = _WORK[name](Setting(side, is_large, options, device))
    counted = {}
    if side == "eager" and name in _PASSES:
        with FlopCounterMode(display=False) as counter:
            work()
        products = counter.get_flop_counts()["Global"]
        counted["flops"] = sum(products.get(operation, 0) for operation in (torch.ops.aten.mm, torch.ops.aten.addmm))

    def run() -> dict[str, float]:
        times: list[float] = []
        while sum(times) < _LEAST_SECONDS:
            times.append(harness.timed(work, device)[0])
        return {"seconds": statistics.median(times), **counted}

    return run


def _compare(name: str, is_large: bool, options: argparse.Namespace) -> dict[str, dict[str, float]]:
    sides = ("eager", "compile", "oslo") if options.compile and name in _PASSES else ("eager", "oslo")
    return harness.compare(
        [harness.Side(side, partial(_prepare, name, side, is_large, options)) for side in sides], options
    )


_PASSES: dict[str, Callable[[Setting], Work]] = {
    "forward, BERT": partial(encoder_forward, BERT),
    "forward, RoBERTa": partial(encoder_forward, ROBERTA),
    "forward, ViT": vit_forward,
    "forward, a prompt": prompt,
    "step, chat model": causal_step,
    "step, LoRA": partial(causal_step, with_lora=True),
    "step, BERT": bert_step,
    "step, T5": t5_step,
}
_WORK = _PASSES | {
    "generate, T5": t5_generate,
    "generate, greedy": partial(generate, do_sample=False),
    "generate, top-p": partial(generate, do_sample=True, top_p=0.9, top_k=0),
    "generate, beams": partial(generate, num_beams=3),
    "generate_batch": generate_batch,
    "pipeline, classification": partial(
        pipeline, "text-classification", "AutoModelForSequenceClassification", SENTIMENT
    ),
    "pipeline, features": partial(pipeline, "feature-extraction", "AutoModel", EMBEDDER, return_tensors=True),
    "pipeline, generation": partial(pipeline, "text-generation", "AutoModelForCausalLM", None, **_NEW_TOKENS),
}
CASES = {name: partial(_compare, name) for name in _WORK}
