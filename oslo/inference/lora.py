"""Several LoRA adapters beside one base, each applied to its own rows of a call."""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import GenerationConfig, PreTrainedModel

import oslo
from oslo.compat.peft import active_lora
from oslo.decoding.settings import RowAdapters
from oslo.families.formula import base_layer
from oslo.fusion.projections import LoraModules
from oslo.parallel.tensor.layers import RowParallel

_BASE = -1  # the number of a row without an adapter


class Adapters(RowAdapters):
    """They act through hooks that are there only while a row needs them. The native decoding step adds them itself.

    Args:
        model: the base, not yet fused.
        folders: by the adapters' names.
    """

    def __init__(self, model: PreTrainedModel, folders: Mapping[str, str]) -> None:
        self.names = list(folders)
        self.generation_configs: dict[str, GenerationConfig] = {}  # the base's, with each adapter's stop tokens
        self._device = model.device
        self._layers: dict[nn.Module, dict[str, LoraModules]] = defaultdict(dict)
        self._row_parallel: set[nn.Module] = set()
        self._hooks: list[RemovableHandle] = []
        self._selected: list[str | None] = []  # for each row of the call
        self._rows: dict[str, Tensor] = {}  # of each adapter among those
        for name, folder in folders.items():
            self._load(model, name, folder)

    @property
    def layers(self) -> Collection[nn.Module]:
        """Those that any of them adapts."""
        return self._layers.keys()

    def select(self, names: Sequence[str | None]) -> None:
        """Sets the adapter of each row, or of each token of a flat batch, for the next calls. None is the base."""
        if not self.names or list(names) == self._selected:
            return
        self._selected = list(names)
        self.numbers = torch.tensor([_BASE if name is None else self.names.index(name) for name in names], device="cpu")
        before = self._rows.keys()
        self._rows = {
            name: torch.tensor([row for row, own in enumerate(names) if own == name], device=self._device)
            for name in self.names
            if name in names
        }
        if self._rows.keys() != before:
            self._place_hooks()

    def of_layer(self, layer: nn.Module) -> dict[int, LoraModules]:
        return {self.names.index(name): lora for name, lora in self._layers.get(layer, {}).items()}

    def _load(self, model: PreTrainedModel, name: str, folder: str) -> None:
        """Lets oslo load and cut the adapter as for any use, keeps its layers, and takes peft's wrappers off again."""
        from peft.tuners.lora import Linear

        from oslo.adapters.lora import RowLora

        base_settings = copy.deepcopy(getattr(model, "generation_config", None))
        adapted = oslo.load_peft_model(model, folder)
        if getattr(adapted, "base_buffers", None):
            raise ValueError(
                f"The adapter {name!r} has routing biases of its own, so it cannot share a base. Merge it."
            )
        for wrapper in model.modules():
            if isinstance(wrapper, Linear):
                loras = active_lora(wrapper)
                if not loras:
                    raise ValueError(f"Only plain LoRA can share a base, and the adapter {name!r} is a variant of it.")
                layer = base_layer(wrapper)
                self._layers[layer][name] = loras[0]  # cut for this rank as the layer is
                if isinstance(wrapper, RowLora):
                    self._row_parallel.add(layer)
        adapted.unload()
        if base_settings is not None:
            self.generation_configs[name] = model.generation_config
            model.generation_config = base_settings

    def _place_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        for layer, loras in self._layers.items():
            used = {name: lora for name, lora in loras.items() if name in self._rows}
            if used and layer in self._row_parallel:
                self._hooks.append(layer.register_forward_pre_hook(partial(self._add_to_partial_sum, used)))
            elif used:
                self._hooks.append(layer.register_forward_hook(partial(self._add_to_output, used)))

    def _add_to_output(
        self, loras: dict[str, LoraModules], layer: nn.Module, args: tuple[Tensor], output: Tensor
    ) -> Tensor:
        return (output + self._addend(loras, args[0])).to(output.dtype)

    def _add_to_partial_sum(self, loras: dict[str, LoraModules], layer: RowParallel, args: tuple[Tensor]) -> None:
        """Each tensor rank has a part of the adapter's product, which joins the layer's own all-reduce."""
        layer.region.add_to_output(self._addend(loras, args[0]))

    def _addend(self, loras: dict[str, LoraModules], x: Tensor) -> Tensor:
        """x: (rows, tokens, in_features) or (rows x tokens, in_features) -> the same with out_features."""
        name, lora = next(iter(loras.items()))
        if len(self._rows[name]) == len(self._selected):
            return _update(lora, x)
        by_row = x.reshape(len(self._selected), -1, x.shape[-1])
        parts = {name: _update(lora, by_row[self._rows[name]]) for name, lora in loras.items()}
        addend = parts[name].new_zeros(len(by_row), *parts[name].shape[1:])
        for name, part in parts.items():
            addend[self._rows[name]] = part.to(addend.dtype)
        return addend.view(*x.shape[:-1], -1)


def _update(lora: LoraModules, x: Tensor) -> Tensor:
    a, b, _, scale = lora
    return b(a(x.to(a.weight.dtype))) * scale
