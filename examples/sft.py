"""Teaches a chat model to answer sums in a fixed form, with a script that was written for TRL.

torchrun --nproc-per-node 2 examples/sft.py --output_dir tuned --max_steps 30 --assistant_only_loss

It takes all of SFTConfig's flags; on CPUs, add --use_cpu --bf16 false. Only the imports from oslo and the line that
loads the model differ from the stock script. Each further two processes make a replica.
"""

from datasets import Dataset
from transformers import HfArgumentParser

from oslo import AutoModelForCausalLM
from oslo.trl import SFTConfig, SFTTrainer


def chat(a: int, b: int) -> dict:
    question = {"role": "user", "content": f"What is {a} plus {b}?"}
    return {"messages": [question, {"role": "assistant", "content": f"Sum: {a + b}"}]}


def main() -> None:
    parser = HfArgumentParser(SFTConfig, description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args, flags = parser.parse_args_into_dataclasses()

    name = flags.model
    model = AutoModelForCausalLM.from_pretrained_with_parallel(name, dtype="float32", tensor_parallel_size=2).fuse()

    data = Dataset.from_list([chat(a, b) for a in range(20) for b in range(20)])
    trainer = SFTTrainer(model=model, args=args, train_dataset=data)
    trainer.train(args.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
