"""The whole job in one file, written as a user would write it: load sharded, fuse, train, generate, save, reload."""

import contextlib
import io
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

import oslo
from oslo.checkpoint.source import load_tokenizer
from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.layout import Layout
from oslo.families import anatomy_of
from oslo.modeling import build, passes
from oslo.modeling.downloads import download
from oslo.modeling.mixin import GeneratingMixin
from oslo.parallel.data.deepspeed_setup import skip_inference_all_reduce
from oslo.progress import announce
from oslo.workers.launch import is_launched, run_on_ranks

ROWS = 4
LENGTH = 64
MICRO_BATCH_ROWS = 2
HELD_OUT_ROWS = 8
PROMPT = "A function definition"


@dataclass(frozen=True)
class DemoSettings:
    model: str
    layout: Layout
    steps: int
    output_dir: Path
    revision: str | None = None


def default_layout() -> Layout:
    return {1: Layout(1, 1), 2: Layout(2, 1), 3: Layout(1, 3)}.get(torch.cuda.device_count(), Layout(2, 2))


def main(job: DemoSettings) -> None:
    if is_launched():
        return _run(job)
    # Mistakes are found, and files downloaded, once and before any rank starts.
    if job.output_dir.is_file():
        raise NotADirectoryError(f"{job.output_dir} is a file. Give a folder for the output.")
    hub = {"revision": job.revision}
    outline = build.outline(oslo.AutoModelForCausalLM._class_for, job.model, hub)
    passes.check_layout(outline, job.layout)
    load_tokenizer(job.model, hub)
    download(job.model, hub)
    ranks = job.layout.fewest_ranks
    announce(f"Starting {ranks} ranks" if ranks > 1 else "Starting one rank")
    run_on_ranks(ranks, _run, job)


def _run(job: DemoSettings) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = load_tokenizer(job.model, {"revision": job.revision})
    layout = job.layout.arguments()
    model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(
        job.model, revision=job.revision, micro_batch_size=MICRO_BATCH_ROWS, dtype=torch.float32, seed=0, **layout
    ).fuse()
    is_first = model.mpu.world.rank == 0

    def say(text: str) -> None:
        if is_first:
            print(text, flush=True)

    say(f"\n{job.model}: {model.summary()}\n")
    say("\n".join(all_gather_objects(_holdings(model), model.mpu.world)))

    held_out, rows = _rows_of_text(tokenizer).tensor_split([HELD_OUT_ROWS])
    before = _loss(model, held_out)
    say(f"\nBefore: {_continuation(model, tokenizer)!r}\n")
    say("Starting DeepSpeed...")
    engine = _engine(model)
    say(f"Fine-tuning on Python's language reference under ZeRO 1, {ROWS} x {LENGTH} tokens a step")
    with tqdm(total=job.steps, unit="step", disable=not is_first) as progress:
        for loss, speed in _train(engine, rows, job.steps):
            progress.set_postfix_str(f"loss {loss:.3f}, {speed:.0f} tokens/s", refresh=False)
            progress.update()
    after = _loss(model, held_out)
    say(f"\nAfter:  {_continuation(model, tokenizer)!r}\n")
    say(f"Held-out loss: {before:.4f} -> {after:.4f}")

    model.save_pretrained_with_parallel(job.output_dir, save_with_merging=True)
    if is_first:
        tokenizer.save_pretrained(job.output_dir)
        reloaded = _loss(transformers.AutoModelForCausalLM.from_pretrained(job.output_dir), held_out)
        say(f"Saved in {job.output_dir}. Reloaded by plain transformers, its held-out loss is {reloaded:.4f}.")
        if not abs(reloaded - after) < 1e-3:
            raise RuntimeError(f"The saved model's loss is {reloaded}, but the sharded model's is {after}.")


def _engine(model: GeneratingMixin) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):  # DeepSpeed's greetings, from every rank
        import deepspeed

        deepspeed.logger.setLevel("ERROR")
        skip_inference_all_reduce()
        engine, *_ = deepspeed.initialize(
            model=model.gpu_modules(),
            optimizer=torch.optim.AdamW(model.gpu_parameters(), lr=1e-4, fused=True),
            mpu=model.mpu,
            config={
                "train_micro_batch_size_per_gpu": ROWS,
                "gradient_clipping": 1.0,
                "zero_optimization": {"stage": 1, "reduce_bucket_size": 50_000_000},
            },
        )
    return engine


def _train(engine: Any, rows: Tensor, steps: int) -> Iterator[tuple[float, float]]:
    """Yields each step's loss and tokens per second."""
    engine.train()
    replicas = engine.mpu.get_data_parallel_world_size()
    replica = engine.mpu.get_data_parallel_rank()
    for step in range(steps):
        started = time.perf_counter()
        tokens = rows[(torch.arange(ROWS) + (step * replicas + replica) * ROWS) % len(rows)]
        loss = oslo.forward_backward(engine, input_ids=tokens, labels=tokens).item()
        engine.step()
        yield loss, replicas * tokens.numel() / (time.perf_counter() - started)


def _rows_of_text(tokenizer: transformers.PreTrainedTokenizerBase) -> Tensor:
    """(rows, LENGTH), shuffled alike on every rank. Topics quote each other, so each paragraph is taken once."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    prose = "\n".join(paragraph for paragraph in paragraphs if paragraph.endswith("."))
    tokens = torch.tensor(tokenizer(prose)["input_ids"])
    rows = tokens.unfold(0, LENGTH, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def _holdings(model: GeneratingMixin) -> str:
    anatomy = anatomy_of(model)
    mpu = model.mpu
    assert mpu is not None
    held = [i for stack in anatomy.stacks.values() for i, block in enumerate(stack) if block in anatomy.local_blocks]
    parts = [f"blocks {held[0]}-{held[-1]}"]
    if mpu.pipeline.rank == 0:
        parts.insert(0, "embeddings")
    if mpu.pipeline.rank == mpu.pipeline.size - 1:
        parts.append("head")
    return (
        f"rank {mpu.world.rank} on {model.device}: {sum(p.numel() for p in model.gpu_parameters()) / 1e6:5.1f}M "
        f"parameters, slice {mpu.tensor.rank + 1}/{mpu.tensor.size} of {', '.join(parts)}"
    )


@torch.no_grad()
def _loss(model: transformers.PreTrainedModel, rows: Tensor) -> float:
    return model.eval()(input_ids=rows, labels=rows).loss.item()


def _continuation(model: GeneratingMixin, tokenizer: transformers.PreTrainedTokenizerBase) -> str:
    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.eval().generate(**prompt, max_new_tokens=28, no_repeat_ngram_size=2, do_sample=False)
    return tokenizer.batch_decode(tokens, skip_special_tokens=True)[0]
