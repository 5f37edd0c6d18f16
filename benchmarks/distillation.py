"""oslo.trl's DistillationTrainer against stock TRL's: a whole step, with its sampling, and its peak memory.

Both sides get the models' names and TRL's defaults: a student in fp32 under bf16 autocast, activation checkpointing,
the reverse KL divergence, and a teacher in its checkpoint's dtype. The default teacher is random, with the shape of
SmolLM2-360M. Each side samples its own completions, so their losses are only close.
"""

import argparse
import os
import tempfile
from functools import partial
from typing import Any

import datasets
import harness
import torch
import trainer_steps
import transformers
import trl
import workload

import oslo.trl

TEACHER = {
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "tie_word_embeddings": True,
}
_STEPS = 1000  # more than any run takes
_TOPICS = ("rivers", "bridges", "bees", "glaciers", "libraries", "volcanoes", "clocks", "forests")


def prompts(tokenizer: Any, options: argparse.Namespace) -> datasets.Dataset:
    """Each breaks off in the middle of an essay, which the student then goes on with."""
    texts = [f"Here is a long essay about {topic}, and about why {topic} matter to us. " for topic in _TOPICS]
    rows = [tokenizer.decode(tokenizer(text * options.length)["input_ids"][: options.length]) for text in texts]
    return datasets.Dataset.from_dict({"prompt": rows * options.batch_size})


def trainer_for(side: str, teacher: str, folder: str, options: argparse.Namespace, device: torch.device) -> Any:
    library = trl if side == "trl" else oslo.trl
    config = library.DistillationConfig(
        f"{folder}/{side}",
        per_device_train_batch_size=options.batch_size,
        max_completion_length=options.new_tokens,
        beta=options.beta,
        max_steps=_STEPS,
        bf16=options.dtype == "bf16",
        use_cpu=device.type == "cpu",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    data = prompts(transformers.AutoTokenizer.from_pretrained(options.model), options)
    layout: dict[str, Any] = {} if side == "trl" else {"layout": {}}
    return library.DistillationTrainer(options.model, teacher, args=config, train_dataset=data, **layout)


def prepare(side: str, teacher: str, folder: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    make_trainer = partial(trainer_for, side, teacher, folder, options, device)
    return trainer_steps.one_at_a_time(make_trainer, device, {"loss": "loss", "tokens": "completions/mean_length"})


def random_teacher(student: str, folder: str) -> str:
    vocabulary = transformers.AutoConfig.from_pretrained(student).get_text_config().vocab_size
    with torch.device("meta"):  # transformers' own initialisation takes longer than a step
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEACHER, vocab_size=vocabulary))
    model.to(torch.bfloat16).to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    for parameter in model.requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter.fill_(1)
        else:
            parameter.uniform_(-0.03, 0.03)
    model.save_pretrained(f"{folder}/teacher")
    return f"{folder}/teacher"


def main() -> None:
    parser = workload.parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", batch_size=8, length=64)
    parser.add_argument("--teacher", help="hub name or folder; None is a random one")
    parser.add_argument("--new-tokens", type=int, default=48, help="the most in a completion")
    parser.add_argument("--beta", type=float, default=1.0, help="0 is the forward KL, 1 the reverse, and between JSD")
    parser.set_defaults(warm_up=1, rounds=2)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        teacher = options.teacher or random_teacher(options.model, folder)
        sides = [harness.Side(side, partial(prepare, side, teacher, folder, options)) for side in ("trl", "oslo")]
        rows = harness.compare(sides, options)
    harness.report(__file__, options, rows, workload.STEP_FORMATS | {"tokens": "{:.1f}"})


if __name__ == "__main__":
    main()
