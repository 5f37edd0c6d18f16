"""One training step over pipeline stages: torch.distributed.pipelining, DeepSpeed's PipelineModule, and oslo.

Every side has the same blocks in each stage, micro-batches of one row, 1F1B, and a head that is not tied. The peers
need a list of layers, so the model is flattened for them by hand.
"""

import argparse
import itertools
import tempfile
from functools import partial
from typing import Any

import harness
import layouts
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
import workload
from torch import Tensor, nn

from oslo.families import anatomy_of
from oslo.parallel.pipeline.split import balanced_split


class Embeddings(nn.ModuleList):
    def forward(self, ids: Tensor) -> Tensor:
        return sum((table(torch.arange(ids.shape[1], device=ids.device)) for table in list(self)[1:]), self[0](ids))


class Block(nn.Module):
    """Keeps the masks and position tables that the model gives the block, which are the same for every row."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block
        self.hook = block.register_forward_pre_hook(self.remember, with_kwargs=True)

    def remember(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args[1:], kwargs
        self.hook.remove()

    def forward(self, x: Tensor) -> Tensor:
        output = self.block(x, *self.args, **self.kwargs)
        return output[0] if isinstance(output, tuple) else output


def flattened(name: str, options: argparse.Namespace, device: torch.device) -> tuple[list[nn.Module], Tensor]:
    """A module for each stage, and the batch."""
    model = workload.load(transformers, name, options, device).train()
    anatomy, batch = anatomy_of(model), workload.tokens(model, options, device)
    tables = [module for module in map(model.get_submodule, anatomy.before_blocks()) if hasattr(module, "weight")]
    blocks = [Block(block) for block in anatomy.local_blocks]
    with torch.no_grad():
        model.base_model(batch[:1], use_cache=False)
    *_, norm = (module for module in model.base_model.children() if hasattr(module, "weight"))
    layers = iter(blocks)
    stages = [nn.Sequential(*itertools.islice(layers, count)) for count in options.split]
    stages[0].insert(0, Embeddings(tables))
    stages[-1].extend(nn.Sequential(norm, model.get_output_embeddings()))
    return list(stages), batch


def shifted_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), F.pad(labels[:, 1:], (0, 1), value=-100).flatten())


def with_torch(name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stages, batch = flattened(name, options, device)
    stage = PipelineStage(stages[dist.get_rank()], dist.get_rank(), options.ranks, device)
    schedule, optimizer = Schedule1F1B(stage, len(batch), shifted_loss), workload.adamw(stage.submod.parameters())

    def step() -> dict[str, float]:
        losses: list[Tensor] = []
        inputs = [batch] if stage.is_first else []
        schedule.step(*inputs, target=batch, losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": sum(loss.item() for loss in losses) / len(batch)}

    return step


def with_deepspeed(name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    import deepspeed

    deepspeed.init_distributed()
    stages, batch = flattened(name, options, device)
    module = deepspeed.PipelineModule(stages, options.ranks, loss_fn=shifted_loss, partition_method="uniform")
    config = workload.deepspeed_config(options, train_micro_batch_size_per_gpu=1)
    engine, *_ = deepspeed.initialize(model=module, optimizer=workload.adamw, config=config)
    return lambda: {"loss": engine.train_batch(iter([(row, row) for row in batch.split(1)])).item()}


def with_oslo(name: str, options: argparse.Namespace, device: torch.device, fused: bool = False) -> harness.Run:
    model = layouts.load(name, options, fused, pipeline_parallel_size=options.ranks, pipeline_split=options.split)
    return layouts.oslo_step(model, options, device)


SIDES = {
    "torch": with_torch,
    "deepspeed": with_deepspeed,
    "oslo": with_oslo,
    "oslo-fused": partial(with_oslo, fused=True),
    layouts.ONE_PROCESS: layouts.in_one_process,
}


def save_untied(name: str, folder: str, options: argparse.Namespace) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    head = model.get_output_embeddings()
    head.weight, model.config.tie_word_embeddings = nn.Parameter(head.weight.detach().clone()), False
    model.save_pretrained(folder)
    options.split = options.split or balanced_split(anatomy_of(model), options.ranks)


def main() -> None:
    parser = workload.parser(__doc__, None)
    layouts.add_arguments(parser, SIDES, "stages")
    parser.add_argument("--split", type=int, nargs="+", help="blocks in each stage; None balances them by cost")
    options = parser.parse_args()
    with workload.source(options) as name, tempfile.TemporaryDirectory() as untied:
        save_untied(name, untied, options)
        rows = layouts.compare(SIDES, untied, options)
    harness.report(__file__, options, rows, workload.STEP_FORMATS)


if __name__ == "__main__":
    main()
