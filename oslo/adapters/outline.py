"""The whole model with its adapter, as stock peft builds it, but with no weights.

It shows every rank the same faults and the whole shapes, and peft's own code reads and writes the files through it.
"""

import copy
import warnings
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import peft
import torch
from peft.tuners.lora import Linear, ParamWrapper
from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.checkpoint.initialize import CPU
from oslo.compat.bitsandbytes import import_bitsandbytes_offline
from oslo.compat.transformers_private import meta_twin
from oslo.distributed.random import derive_seed, seeded
from oslo.distributed.shard import stored_buffers
from oslo.modeling.low_precision import PLAIN_STARTS


def start_of(config: peft.PeftConfig) -> bool | str:
    """LoRA's `init_lora_weights`. A method without that option counts as having its default."""
    return getattr(config, "init_lora_weights", True)


class Outline:
    def __init__(
        self, model: PreTrainedModel, config: peft.PeftConfig, name: str, whole: PreTrainedModel | None = None
    ) -> None:
        """`whole` is an unsharded model on the meta device to use up, in place of a new one."""
        self.name = name
        self.whole = whole or meta_twin(model)
        self.whole.name_or_path = model.name_or_path
        self._base_names = {parameter: key for key, parameter in self.whole.named_parameters()}
        base_buffers = set(self.whole.buffers())
        config = copy.deepcopy(config)
        config.base_model_name_or_path = None  # peft warns when it fills in another
        if start_of(config) not in PLAIN_STARTS:
            vars(config)["init_lora_weights"] = True
        # The parameters that a trainable adapter would train are the ones that any adapter stores.
        config.inference_mode = config.inference_mode and config.is_prompt_learning
        import_bitsandbytes_offline()
        with seeded(0, CPU), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
            self.model = cast(peft.PeftModel, peft.get_peft_model(self.whole, config, name))
        self.config = self.model.peft_config[name]
        self.parameters: dict[str, nn.Parameter] = dict(self.model.named_parameters(remove_duplicate=False))
        self.buffers = stored_buffers(self.model)
        self.stored = [
            key
            for key, value in self.parameters.items()
            if value.requires_grad or key.startswith("prompt_encoder.") or ".modules_to_save." in key
        ]
        self.added_buffers = [key for key, value in self.buffers.items() if value not in base_buffers]

    def base_name(self, key: str) -> str | None:
        """The name in the base of the adapted model's parameter `key`. None if the adapter has added it."""
        return self._base_names.get(self.parameters[key]) if key in self.parameters else None

    def frozen(self, base_names: Container[str]) -> list[str]:
        """The names, in the adapted model, of those parameters of the base that it uses and does not train."""
        return [
            key
            for key, parameter in self.parameters.items()
            if self._base_names.get(parameter) in base_names and key not in self.stored
            if ".original_module." not in key  # a copy in `modules_to_save` runs in its place
        ]

    def fresh_values(self, layers: Iterable[str], seed: int) -> dict[str, Tensor]:
        """The starting weights of some LoRA layers. Each depends on the seed and on its name alone."""
        values: dict[str, Tensor] = {}
        for path in layers:
            layer = self.model.get_submodule(path)
            if not isinstance(layer, Linear | ParamWrapper):
                continue
            with seeded(derive_seed(seed, path), CPU):
                for half in (layer.lora_A[self.name], layer.lora_B[self.name]):
                    cast(nn.Linear, half).to_empty(device=CPU).reset_parameters()
                layer.reset_lora_parameters(self.name, start_of(self.config))
            values |= {key: value for key, value in layer.named_parameters(path) if not value.is_meta}
        return values

    def read(self, source: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """From the names in an adapter's file to the names in the model. It may hold tensors of the base as well."""
        tensors = self.parameters | {key: value for key, value in self.buffers.items() if value.is_floating_point()}
        keys = [*self.stored, *(key for key in weights if key in tensors)]
        self._assign({key: torch.full(tensors[key].shape, torch.nan) for key in keys})
        try:
            result: Any = peft.set_peft_model_state_dict(self.model, weights, self.name)  # annotated wrongly
        except (RuntimeError, KeyError) as error:
            raise ValueError(f"The adapter {source} does not fit this model: {str(error)[:400]}") from error
        values: dict[str, Tensor] = {key: self.model.get_parameter(key) for key in keys}
        if missing := [key for key, value in values.items() if value.isnan().any()]:
            raise ValueError(f"The adapter {source} has no value, or NaN, for {missing[0]}. Is it this model's?")
        # With added tokens, stock peft stores each copy in `modules_to_save` again, without the adapter's name.
        repeated = {key.replace(f".modules_to_save.{self.name}.", ".modules_to_save.") for key in keys}
        if unused := [key for key in result.unexpected_keys if key != "prompt_embeddings" and key not in repeated]:
            raise ValueError(f"The adapter {source} has {unused[0]}, which this model lacks. Is it this model's?")
        return values

    def write(self, values: Mapping[str, Tensor], config: peft.PeftConfig, folder: Path, **options: Any) -> None:
        self._assign(values)
        self.model.peft_config[self.name] = copy.deepcopy(config)
        self.model.eval().save_pretrained(str(folder), save_embedding_layers=False, **options)
        if frozen := {key: value for key, value in values.items() if key not in self.stored}:
            _add_tensors(self.subfolder(folder), frozen)

    def subfolder(self, folder: Path) -> Path:
        """Where peft puts this adapter's files."""
        return folder if self.name == "default" else folder / self.name

    def _assign(self, values: Mapping[str, Tensor]) -> None:
        for key, value in values.items():
            path, _, attribute = key.rpartition(".")
            setattr(self.model.get_submodule(path), attribute, nn.Parameter(value, False))


def _add_tensors(folder: Path, tensors: dict[str, Tensor]) -> None:
    """peft loads any weights of the base that an adapter's file holds, but can save only embeddings there."""
    if (path := folder / SAFETENSORS_WEIGHTS_NAME).is_file():
        own = {name: value.clone() for name, value in load_file(path).items()}  # no longer mapped from the file
        save_file(own | tensors, path, {"format": "pt"})
    else:
        torch.save(torch.load(folder / WEIGHTS_NAME, weights_only=True) | tensors, folder / WEIGHTS_NAME)
