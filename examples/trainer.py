"""Fine-tunes a language model on the lines of a text file, with a script that was written for transformers.Trainer.

torchrun --nproc-per-node 2 examples/trainer.py book.txt --output_dir tuned --max_steps 100 --logging_steps 10

It takes all of TrainingArguments' flags. Two lines differ from the stock script: the import from oslo, and the one
that loads the model. Each further two processes make a replica.
"""

from datasets import Dataset
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, HfArgumentParser

from oslo import AutoModelForCausalLM, Trainer, TrainingArguments


def main() -> None:
    parser = HfArgumentParser(TrainingArguments, description=__doc__)
    parser.add_argument("text", help="a file with one example on each line")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args, flags = parser.parse_args_into_dataclasses()

    name = flags.model
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained_with_parallel(name, dtype="float32", tensor_parallel_size=2).fuse()

    lines = Dataset.from_text(flags.text).filter(lambda line: line["text"].strip())
    tokens = lines.map(lambda line: tokenizer(line["text"], truncation=True, max_length=512), remove_columns="text")
    data = tokens.train_test_split(test_size=0.1, seed=args.seed)

    trainer = Trainer(
        model=model,
        args=args,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=tokenizer,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train(args.resume_from_checkpoint)
    trainer.log_metrics("eval", trainer.evaluate())
    trainer.save_model()


if __name__ == "__main__":
    main()
