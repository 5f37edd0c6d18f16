"""oslo.trl's GRPOTrainer against stock TRL's: the rollouts, the whole step, and its peak memory.

Both sides get the model's name and TRL's defaults: weights in fp32 under bf16 autocast, and activation checkpointing.
Each samples its own completions, whose mean length is reported. The hybrid is a random Qwen3.5 of about the same size.
With tensor ranks, oslo's two processes share the threads of TRL's one.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from typing import Any

import datasets
import harness
import hybrids
import peft
import random_llama
import torch
import trainer_steps
import transformers
import trl
import workload

import oslo.trl

CASES = ("plain", "hybrid", "lora")
RANKS = {"trl": 1, "oslo": 1, "oslo-tensor-ranks": 2}  # of each side
_STEPS = 1000  # more than any run takes
_TOPICS = ("rivers", "bridges", "bees", "glaciers", "libraries", "volcanoes", "clocks", "forests")


def prompts(tokenizer: Any, length: int) -> datasets.Dataset:
    """Chats that ask for an essay. Notes fill each to the length."""
    rows = []
    for topic in _TOPICS:
        chat = [{"role": "user", "content": f"Notes:NOTES\nWrite an essay about {topic}."}]
        frame = chat[0]["content"]
        if tokenizer.chat_template:
            frame = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        room = max(length - len(tokenizer.encode(frame.replace("NOTES", ""))), 0)
        notes = tokenizer.encode(f" People have long studied {topic} and asked why they matter" * length)[:room]
        rows.append(frame.replace("NOTES", tokenizer.decode(notes)))
    return datasets.Dataset.from_dict({"prompt": rows})


def different_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(set(ids)) / 1e6 for ids in completion_ids]


class TimedTrainer(trl.GRPOTrainer):
    """Logs the rollouts' time as oslo's does. Its first step, the warm-up, is cut short: it keeps nothing by size."""

    def _generate(self, prompts: list[str]) -> Any:
        is_warm_up = self.state.global_step == 0
        self.generation_config.max_new_tokens = 4 if is_warm_up else self.max_completion_length
        prompts = [prompt[-16:] for prompt in prompts] if is_warm_up else prompts
        started = time.perf_counter()
        result = super()._generate(prompts)
        self._metrics["train"]["rollout_time"].append(time.perf_counter() - started)
        return result


def trainer_for(side: str, case: str, model: str, folder: str, options: argparse.Namespace) -> Any:
    config = (trl if side == "trl" else oslo.trl).GRPOConfig(
        f"{folder}/{side}",
        per_device_train_batch_size=options.batch_size * options.answers,
        num_generations=options.answers,
        max_completion_length=options.new_tokens,
        max_steps=_STEPS,
        bf16=options.dtype == "bf16",
        use_cpu=options.device == "cpu",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    arguments = {"args": config, "train_dataset": prompts(tokenizer, options.length), "processing_class": tokenizer}
    if case == "lora":
        arguments["peft_config"] = peft.LoraConfig(r=16, target_modules="all-linear")
    if side == "trl":
        return TimedTrainer(model, different_tokens, **arguments)
    layout = {"tensor_parallel_size": RANKS[side]}
    return oslo.trl.GRPOTrainer(model, different_tokens, **arguments, layout=layout)


def prepare(
    side: str, case: str, model: str, folder: str, options: argparse.Namespace, device: torch.device
) -> harness.Run:
    logged = {"rollouts": "rollout_time", "tokens": "completions/mean_length"}
    return trainer_steps.one_at_a_time(partial(trainer_for, side, case, model, folder, options), device, logged)


def random_hybrid(like: str, folder: str) -> str:
    config = hybrids.config_for("qwen3_5_text", 768, transformers.AutoConfig.from_pretrained(like).vocab_size)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(f"{folder}/hybrid")
    return f"{folder}/hybrid"


def main() -> None:
    parser = workload.parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", batch_size=2, length=160)
    parser.add_argument("--cases", nargs="+", default=["plain"], choices=CASES)
    parser.add_argument("--sides", nargs="+", default=["trl", "oslo"], choices=RANKS)
    parser.add_argument("--answers", type=int, default=8, help="to each prompt")
    parser.add_argument("--new-tokens", type=int, default=128, help="the most in a completion")
    parser.set_defaults(warm_up=1, rounds=1)
    options = parser.parse_args()
    if options.warm_up < 1:
        parser.error("--warm-up must be at least 1")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    rows = {}
    with random_llama.saved_if_named(options), tempfile.TemporaryDirectory() as folder:
        for case in options.cases:
            model = random_hybrid(options.model, folder) if case == "hybrid" else options.model
            sides = [
                harness.Side(f"{case}, {side}", partial(prepare, side, case, model, folder, options), RANKS[side])
                for side in options.sides
            ]
            for name, row in (found := harness.compare(sides, options)).items():
                rows[name] = row | {"rollouts' speed": found[sides[0].name]["rollouts"] / row["rollouts"]}
    formats = {"seconds": "{:.2f}", "speed": "{:.2f}x", "rollouts": "{:.2f}", "rollouts' speed": "{:.2f}x"}
    harness.report(__file__, options, rows, formats | {"tokens": "{:.0f}", "peak MB": "{:.0f}"})


if __name__ == "__main__":
    main()
