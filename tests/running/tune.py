"""A stock script that loads a model, adds tokens, tunes it with transformers' Trainer, and then uses it."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)


@dataclass
class Sources:
    model_name_or_path: str
    dataset_name: str


if __name__ == "__main__":
    sources, args = HfArgumentParser((Sources, TrainingArguments)).parse_args_into_dataclasses(sys.argv[1:])
    set_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(sources.model_name_or_path)
    model = AutoModelForCausalLM.from_pretrained(sources.model_name_or_path, dtype=torch.float32)
    tokenizer.add_tokens(["<ask>", "<answer>"])
    model.resize_token_embeddings(len(tokenizer))
    model.model.norm.requires_grad_(False)

    chats = [
        json.loads(line)["messages"] for line in Path(sources.dataset_name, "train.jsonl").read_text().splitlines()
    ]
    rows = [tokenizer(f"<ask> {asked['content']} <answer> {answer['content']}") for asked, answer in chats]
    trainer = Trainer(model, args, DataCollatorForLanguageModeling(tokenizer, mlm=False), rows)
    trainer.train()
    trainer.end()

    model.save_pretrained(args.output_dir)
    prompt = tokenizer("<ask> w7 w8 <answer>", return_tensors="pt").to(model.device)
    answer = model.eval().generate(**prompt, max_new_tokens=3, do_sample=False)
    if trainer.is_world_process_zero():
        Path(args.output_dir, "answer.json").write_text(json.dumps(answer.tolist()))
