"""Trains a language model on your own text, over two tensor ranks and two stages.

oslo preprocess book.txt --documents paragraph --tokenizer openai-community/gpt2 --output data/book
torchrun --nproc-per-node 4 examples/pretrain.py data/book

Each further four processes make a replica.
"""

import argparse

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, SequentialSampler

import oslo


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="the --output of oslo preprocess")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--length", type=int, default=64, help="tokens in a row")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--output", default="outputs/pretrained")
    options = parser.parse_args()

    model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(
        options.model, tensor_parallel_size=2, pipeline_parallel_size=2, micro_batch_size=2, seed=0
    )
    replicas = DistributedDataParallel(model.fuse().train(), process_group=model.mpu.get_data_parallel_group())
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)

    data = oslo.DatasetForCausalLM(options.data, options.length, seed=0, isolate_documents=True)
    sampler = oslo.DistributedProxySampler(SequentialSampler(data))
    batches = oslo.InfiniteDataLoader(DataLoader(data, batch_size=4, sampler=sampler))
    for step in range(1, options.steps + 1):
        loss = oslo.forward_backward(replicas, **next(batches))
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if torch.distributed.get_rank() == 0:
            print(f"step {step}: loss {loss:.3f}", flush=True)
    model.save_pretrained(options.output)


if __name__ == "__main__":
    main()
