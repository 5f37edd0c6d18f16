"""What a run leaves for other tools: a Hugging Face folder or a peft adapter, with its tokenizer."""

from pathlib import Path
from typing import Any

from oslo.distributed.collectives import failing_together
from oslo.distributed.mesh import Mesh
from oslo.training.options import TrainOptions


def save_result(model: Any, tokenizer: Any, config: TrainOptions, folder: Path) -> None:
    """Call it on every rank."""
    model.save_pretrained_with_parallel(folder, save_with_merging=True)
    save_tokenizer(tokenizer, folder, model.mpu)


def save_tokenizer(tokenizer: Any, folder: Path, mesh: Mesh) -> None:
    with failing_together(mesh.world):
        if tokenizer is not None and mesh.world.rank == 0:
            tokenizer.save_pretrained(folder)
