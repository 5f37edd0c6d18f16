"""The methods that oslo adds to peft's model."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from peft import PeftConfig
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from oslo.adapters.outline import Outline
from oslo.adapters.source_model import SourceModel
from oslo.checkpoint import preprocessors
from oslo.checkpoint.dtypes import as_dtype, cast
from oslo.checkpoint.folder import sync
from oslo.checkpoint.generation import write_generation_config
from oslo.checkpoint.origin import origin_of
from oslo.checkpoint.save import check_that_all_ranks_save
from oslo.decoding.install import Weights
from oslo.distributed.collectives import failing_together
from oslo.distributed.shard import Partition, Shard, local_shards, record_whole, records
from oslo.modeling.classes import unfused
from oslo.modeling.mixin import ParallelMixin
from oslo.parallel.balancing import buffer_shard
from oslo.parallel.data.choice import engine_of
from oslo.parallel.data.ddp import names_outside_ddp
from oslo.parallel.data.deepspeed import PassThrough
from oslo.parallel.data.fsdp import FsdpEngine
from oslo.parallel.pipeline.stubs import RemoteModule
from oslo.quantization.convert import quantized_weights
from oslo.runtime.state import ParallelModel


class AdaptedModel(nn.Module):
    """What it does not define is peft's, or else the base model's: `mpu`, `clip_grad_norm_` and `generate`."""

    active_adapter: str
    base_model: BaseTuner
    get_base_model: Callable[[], ParallelMixin]
    peft_config: dict[str, PeftConfig]
    stored_names: frozenset[str]  # of the tensors that the adapter consists of, in the whole model
    base_buffers: dict[str, Tensor]  # the base's own values of this rank's buffers among those: its routing biases
    changes_tied_weight: bool
    source_model: SourceModel

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], PassThrough):
            return args[0].losses
        forward = partial(super().forward, *args, **kwargs)
        model = self.get_base_model()
        if model._has_fsdp and model._placed().stage is None and hasattr(model, "has_virtual_tokens"):
            # peft embeds the tokens and makes the prompt before it calls the model.
            engine = FsdpEngine(model)
            engine.before_call()
            return engine.with_weights(forward)
        return forward()

    @cached_property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        return names_outside_ddp(self, self.get_base_model())

    def gpu_modules(self) -> Self:
        self.get_base_model().gpu_modules()
        return self

    def fuse(self, modules: Iterable[type] | None = None, weights: Weights | None = None) -> Self:
        self.get_base_model().fuse(modules, weights)
        return self

    def unfuse(self) -> Self:
        self.get_base_model().unfuse()
        return self

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """As peft's. In the body, the model also has the routing biases that it had before the adapter."""
        adapted = {key: self.get_buffer(key).clone() for key in self.base_buffers}
        self._set_buffers(self.base_buffers)
        try:
            with super().disable_adapter():  # type: ignore[misc]
                yield
        finally:
            self._set_buffers(adapted)

    def _set_buffers(self, values: dict[str, Tensor]) -> None:
        for key, value in values.items():
            self.get_buffer(key).copy_(value)

    def by_whole_name(self) -> dict[str, tuple[Tensor, Shard]]:
        """This rank's parameters, and the buffers that the adapter stores, by their names in stock peft's model."""
        model = self.get_base_model()
        shards = local_shards(model)
        buffers = {key: self.get_buffer(key) for key in self.base_buffers}
        found: dict[str, tuple[Tensor, Shard]] = {
            key: (buffer, buffer_shard(key.removeprefix("base_model.model."), buffer, model._placed().mesh))
            for key, buffer in buffers.items()
        }
        return found | {
            name.replace("base_model.prompt_encoder.", "prompt_encoder."): (parameter, shards[parameter])
            for name, parameter in self.named_parameters(remove_duplicate=False)
        }

    def gather_adapter(self) -> dict[str, Tensor]:
        """Call on every rank. Rank 0 gets the adapter's whole tensors, and the others nothing."""
        engine = engine_of(self)
        mesh = engine.mesh
        parts = []
        for name, (parameter, shard) in self.by_whole_name().items():
            if name in self.stored_names and shard.is_primary:
                value = engine.gathered_value(parameter)
                if mesh.is_first_holder(shard):
                    parts.append((name, shard.gathered, value.cpu()))
        if mesh.expert_gradient.rank:
            return {}
        gathered = [parts] * mesh.holders.size if mesh.world.rank == 0 else None
        if mesh.holders.size > 1:
            dist.gather_object(parts, gathered, dst=0, group=mesh.holders.group)
        wholes: dict[str, Tensor] = {}
        for name, shard, value in (part for parts in gathered or () for part in parts):
            shard.put(value, wholes.setdefault(name, torch.empty(shard.shape, dtype=value.dtype)))
        return wholes

    def write_adapter(
        self, values: dict[str, Tensor], folder: Path, files: preprocessors.Files | None = None, **options: Any
    ) -> None:
        """Each file is replaced whole. A README that is there already stays. `files` are a tokenizer's."""
        model = self.get_base_model()
        config = self.peft_config[self.active_adapter]
        files = files or {}
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".oslo-adapter-") as hidden, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they were given when the adapter was made
            outline = Outline(model, config, self.active_adapter)
            outline.write(values, config, Path(hidden), **options)
            self.source_model.record_for(model).write(outline.subfolder(Path(hidden)))
            if model.can_generate():
                write_generation_config(model.generation_config, outline.subfolder(Path(hidden)))
            preprocessors.write_files(files, Path(hidden))
            for path in sorted(filter(Path.is_file, Path(hidden).rglob("*"))):
                target = folder / path.relative_to(hidden)
                if not (target.name == "README.md" and target.exists()):
                    target.parent.mkdir(exist_ok=True)
                    sync(path)
                    os.replace(path, target)
        preprocessors.remove_earlier_tokenizer(folder, files)

    def save_pretrained(self, save_directory: str | os.PathLike[str], safe_serialization: bool = True) -> None:
        """Writes the whole adapter, as stock peft would. Call it on every rank."""
        self._save(Path(save_directory), None, safe_serialization=safe_serialization)

    def save_pretrained_with_parallel(self, save_directory: str | os.PathLike[str], *_: Any, **options: Any) -> None:
        """An adapter is small, and has only the one form. It takes `dtype` and `preprocessor_files`."""
        self._save(Path(save_directory), options.get("dtype"), files=options.get("preprocessor_files"))

    def _save(self, folder: Path, dtype: torch.dtype | str | None, **options: Any) -> None:
        mesh = self.get_base_model()._placed().mesh
        check_that_all_ranks_save(mesh)
        values = self.gather_adapter()
        with failing_together(mesh.world):
            if dtype not in (None, "auto"):
                values = {name: cast(name, value, as_dtype(dtype)) for name, value in values.items()}
            if mesh.world.rank == 0:
                self.write_adapter(values, folder, **options)

    def merge_and_unload(self, *args: Any, **kwargs: Any) -> ParallelMixin:
        """Adds the adapter to this rank's weights, and returns the base model, still sharded and fused.

        If the adapter changes an embedding or a head that are tied, the result has them untied. A quantized model is
        dequantized first, so that the result computes what the adapted model did.
        """
        model = self.get_base_model()
        if self.peft_config[self.active_adapter].is_prompt_learning:
            raise ValueError("Virtual tokens are inputs, so there are no weights to merge them into.")
        if engine_of(model).partitions_weights:
            holder = "FSDP2" if model._has_fsdp else "ZeRO 3"
            raise ValueError(f"{holder} has the weights. Save the adapter, and merge it into a freshly loaded model.")
        if self.changes_tied_weight and model._is_sharded and model.config.is_encoder_decoder:
            raise ValueError("This adapter changes a tied embedding. Merge it on a model that is not sharded.")
        copies = [path for path, module in model.named_modules() if isinstance(module, ModulesToSaveWrapper)]
        with unfused(model):
            if quantized_weights(model):
                model.dequantize()
            if self.changes_tied_weight:
                _untie(model)
            self.base_model.merge_and_unload(*args, **kwargs)
        origin_of(model).has_merged_adapter = True
        if (idle := getattr(model, "idle", None)) is not None:
            idle.hook.remove()
            del model.idle
        if not model._is_sharded:
            record_whole(model)
        for top in copies:
            for path, module in model.get_submodule(top).named_modules(prefix=top):
                held = records(module)
                held.update({key: replace(shard, name=f"{path}.{key}") for key, shard in held.items()})
        return model

    def add_adapter(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("A parallel model takes one adapter. Merge this one first, or load the model again.")

    load_adapter = add_weighted_adapter = add_adapter


def _untie(model: ParallelModel) -> None:
    """Takes the base model, at any layout, with the adapter's layers still in it."""
    paths = {module: path for path, module in model.named_modules()}
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    if None in ends or _has_tied_copies(*ends):
        return
    embedding, head = map(_base_layer, ends)
    if "weight" in records(head) and "weight" in records(embedding) and head.weight is embedding.weight:
        weight = head.get_parameter("weight")
        head.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)
    for end, layer in zip(ends, (embedding, head), strict=True):
        if "weight" not in records(layer):
            continue
        if isinstance(layer, RemoteModule):  # it only showed this stage's weight under the other end's name
            del layer.weight, records(layer)["weight"]
        else:
            records(layer)["weight"] = replace(
                records(layer)["weight"], name=f"{paths[end]}.weight", pipeline=Partition()
            )
    if stage := model._placed().stage:
        stage.tied_layer = None
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _has_tied_copies(embedding: nn.Module, head: nn.Module) -> bool:
    """As peft makes them under `ensure_weight_tying`. They replace both ends, and stay tied."""
    are_copies = isinstance(embedding, ModulesToSaveWrapper) and isinstance(head, ModulesToSaveWrapper)
    return are_copies and embedding.weight is head.weight


def _base_layer(end: nn.Module) -> nn.Module:
    if isinstance(end, ModulesToSaveWrapper):
        return end.original_module
    return end.get_base_layer() if isinstance(end, BaseTunerLayer) else end
