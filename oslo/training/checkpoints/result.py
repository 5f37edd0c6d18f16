"""What a run leaves for other tools: a Hugging Face folder or a peft adapter, with its tokenizer."""

import warnings
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from oslo.checkpoint import preprocessors
from oslo.checkpoint.dtypes import DTYPES
from oslo.checkpoint.generation import stop_at_end_token
from oslo.checkpoint.origin import origin_of
from oslo.compat.wrapped import model_in
from oslo.distributed.collectives import failing_together
from oslo.distributed.mesh import Mesh
from oslo.parallel.data.engine import mesh_of
from oslo.training.config import TrainConfig
from oslo.training.state import TrainedModel


def save_result(
    model: TrainedModel, tokenizer: PreTrainedTokenizerBase | None, config: TrainConfig, folder: Path
) -> None:
    """Saves the model or its adapter, in `config.save_dtype`. Call it on every rank.

    Under "auto", what has trained keeps its precision, and the rest has the source's bytes.
    """
    base = model_in(model)
    mesh = mesh_of(model)
    origin = origin_of(base)
    files = None
    with failing_together(mesh.world):
        if tokenizer is not None and base.can_generate():
            stop_at_end_token(base.config, base.generation_config, getattr(tokenizer, "eos_token_id", None))
        if tokenizer is not None and mesh.world.rank == 0:
            files = preprocessors.with_tokenizer(origin.files, preprocessors.files_of(tokenizer))

    def save(dtype: torch.dtype | str) -> None:
        model.save_pretrained_with_parallel(folder, save_with_merging=True, dtype=dtype, preprocessor_files=files)

    try:
        save(DTYPES.get(config.save_dtype, "auto"))
    except FloatingPointError as error:  # raised on every rank, before anything in the folder has changed
        if mesh.world.rank == 0:
            reason = str(error).partition(". ")[0]
            warnings.warn(f"The result keeps the dtype that it was trained in, because {reason}.", stacklevel=3)
        save("auto")


def save_tokenizer(tokenizer: PreTrainedTokenizerBase | None, folder: Path, mesh: Mesh) -> None:
    """Replaces any tokenizer that the folder has, such as the source's. Call it on every rank."""
    with failing_together(mesh.world):
        if tokenizer is not None and mesh.world.rank == 0:
            files = preprocessors.with_tokenizer(preprocessors.read_files(folder), preprocessors.files_of(tokenizer))
            preprocessors.write_files(files, folder)
            preprocessors.remove_earlier_tokenizer(folder, files)
