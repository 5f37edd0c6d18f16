"""Trains a LoRA adapter to prefer short answers, with a script that was written for TRL.

torchrun --nproc-per-node 2 examples/dpo.py --output_dir tuned --max_steps 30 --learning_rate 2e-4

It takes all of DPOConfig's flags; on CPUs, add --use_cpu --bf16 false. Only the imports from oslo and the line that
loads the model differ from the stock script. Each further two processes make a replica.
"""

from datasets import Dataset
from peft import LoraConfig
from transformers import HfArgumentParser

from oslo import AutoModelForCausalLM
from oslo.trl import DPOConfig, DPOTrainer


def pair(a: int, b: int) -> dict:
    return {
        "prompt": [{"role": "user", "content": f"What is {a} plus {b}?"}],
        "chosen": [{"role": "assistant", "content": f"{a + b}."}],
        "rejected": [{"role": "assistant", "content": f"The answer to that is {a + b}."}],
    }


def main() -> None:
    parser = HfArgumentParser(DPOConfig, description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args, flags = parser.parse_args_into_dataclasses()

    name = flags.model
    model = AutoModelForCausalLM.from_pretrained_with_parallel(name, dtype="float32", tensor_parallel_size=2).fuse()

    data = Dataset.from_list([pair(a, b) for a in range(20) for b in range(20)])
    adapter = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = DPOTrainer(model=model, args=args, train_dataset=data, peft_config=adapter)
    trainer.train(args.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
