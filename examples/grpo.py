r"""Rewards a chat model for answering in digits, with a script that was written for TRL.

torchrun --nproc-per-node 2 examples/grpo.py --output_dir tuned --max_steps 30 --learning_rate 2e-5 \
    --max_completion_length 8

It takes all of GRPOConfig's flags; on CPUs, add --use_cpu --bf16 false. Only the imports from oslo and the line that
loads the model differ from the stock script. Each further two processes make a replica.
"""

from datasets import Dataset
from transformers import HfArgumentParser

from oslo import AutoModelForCausalLM
from oslo.trl import GRPOConfig, GRPOTrainer


def share_of_digits(completions: list, **_: object) -> list[float]:
    texts = [completion[0]["content"] for completion in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]


def main() -> None:
    parser = HfArgumentParser(GRPOConfig, description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args, flags = parser.parse_args_into_dataclasses()

    name = flags.model
    model = AutoModelForCausalLM.from_pretrained_with_parallel(name, dtype="float32", tensor_parallel_size=2).fuse()

    questions = [f"What is {a} plus {b}?" for a in range(20) for b in range(20)]
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in questions])
    trainer = GRPOTrainer(model=model, reward_funcs=share_of_digits, args=args, train_dataset=data)
    trainer.train(args.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
