"""One pass of a model's own `forward` over probes, which record what each layer is given. See outline.py."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from oslo.compat import source
from oslo.decoding.watch import POSITION_OFFSETS
from oslo.families.answer import require
from oslo.families.assumptions import argument_names
from oslo.families.formula import base_layer
from oslo.families.harness import stand_in
from oslo.parallel.pipeline.stubs import BlockStub, Stub

_ROWS = 2


@dataclass(eq=False)
class Use:
    """One call of a layer, and what its probe returned."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None

    def arguments(self) -> dict[str, Any]:
        return dict(zip(argument_names(self.module), self.args, strict=False), **self.kwargs)

    def first_input(self) -> Tensor:
        return self.args[0] if self.args else next(iter(self.kwargs.values()))

    def only_input(self) -> Tensor:
        require(len(self.args) + len(self.kwargs) == 1, "a layer outside the blocks has several inputs")
        return self.first_input()

    def hidden_output(self) -> Tensor:
        return self.output[0] if isinstance(self.output, tuple) else self.output


class _CacheOfLength(Cache):
    def __init__(self, past: int) -> None:
        super().__init__(layers=[])
        self._past = past

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._past + query_length, 0


class _Probe(nn.Module):
    """Has the attributes of a layer, which the model may read."""

    def __init__(self, layer: nn.Module, trial: "OutlineTrial") -> None:
        super().__init__()
        vars(self).update(probed=layer, trial=trial)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["probed"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.trial.answer(Use(self.probed, args, kwargs))


class OutlineTrial:
    """Two rows of one token each, after `past` others, of which some in the second row are padding.

    Args:
        planes: of the positions, each with others than the last. 0 for plain positions.

    Attributes:
        uses: the calls of the layers, in order.
        output: the model's.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        blocks: Sequence[nn.Module],
        past: int,
        gives_positions: bool,
        planes: int = 0,
        first_token: int = 3,
    ) -> None:
        self.blocks = blocks
        self.embedding = model.get_input_embeddings()
        self.head = model.get_output_embeddings()
        self.uses: list[Use] = []
        self.cache = _CacheOfLength(past)
        self.tokens = torch.tensor([[first_token], [4]], device="cpu")
        self.padding_mask = torch.ones(_ROWS, past + 1, dtype=torch.long, device="cpu")
        self.padding_mask[1, [0, -2]] = 0
        self._positions = torch.tensor([[5], [2]] if gives_positions else [[past], [past]], device="cpu")
        if planes:
            self._positions = self._positions + torch.arange(planes, device="cpu").view(-1, 1, 1)
        self._hidden_size = model.config.get_text_config().hidden_size
        self._generator = torch.Generator().manual_seed(0)

        probed = stand_in(model, self._probe_for, _furnish).eval()
        arguments: dict[str, object] = {"position_ids": self._positions} if gives_positions else {}
        arguments |= {"input_ids": self.tokens, "attention_mask": self.padding_mask.clone(), "cache": self.cache}
        with torch.no_grad():
            self.output = probed.forward(**arguments, use_cache=True, return_dict=True)

    def is_own(self, block: nn.Module) -> bool:
        return not isinstance(block, BlockStub)

    def are_positions(self, value: Tensor) -> bool:
        return value.ndim == 2 == self._positions.ndim and torch.equal(
            value.expand_as(self._positions), self._positions
        )

    def are_last_planes(self, value: Tensor) -> bool:
        """Whether it has the last planes of the positions, or plain ones in each plane."""
        if value.ndim != 3:
            return False
        expected = self._positions[-len(value) :] if self._positions.ndim == 3 else self._positions
        return bool((value == expected).all())

    def is_lookup_of_tokens(self, use: Use) -> bool:
        given = use.first_input()
        return given.shape == self.tokens.shape and bool(given[1] == self.tokens[1])

    def answer(self, use: Use) -> Any:
        """What a probe returns. The model gets a copy, so that an in-place change shows."""
        self.uses.append(use)
        layer = use.module
        if _holds_only_buffers(layer):
            use.output = copy.deepcopy(layer).forward(*use.args, **use.kwargs)
            require(isinstance(use.output, tuple), "a module without parameters is not RoPE")
            return use.output

        use.output = torch.randn(self._shape_of(use), generator=self._generator, dtype=torch.float64, device="cpu")
        if layer is self.head:
            use.output *= 30
            use.output[0, 0, :2] = torch.tensor([1e-6, 1e12], device="cpu")
        length = None
        if layer in self.blocks:
            length = layer.tuple_length if isinstance(layer, BlockStub) else source.tuple_length(layer)
        return use.output.clone() if length is None else (use.output.clone(), *[None] * (length - 1))

    def _shape_of(self, use: Use) -> tuple[int, ...]:
        """That of the layer's output."""
        layer, given = base_layer(use.module), use.first_input()
        if not given.is_floating_point():
            return _ROWS, 1, getattr(layer, "embedding_dim", self._hidden_size)
        return *given.shape[:-1], getattr(layer, "out_features", given.shape[-1])

    def _probe_for(self, path: str, module: nn.Module) -> nn.Module | None:
        """None for a module that only calls others, whose own code is to run."""
        has_state = any(True for _ in module.parameters(recurse=False)) or _holds_only_buffers(module)
        has_state |= module is not base_layer(module)  # peft's wrapper
        is_layer = module in (*self.blocks, self.embedding, self.head) or isinstance(module, Stub)
        return _Probe(module, self) if is_layer or has_state else None


def _furnish(path: str, module: nn.Module, made: nn.Module) -> None:
    if path and POSITION_OFFSETS in vars(made):
        vars(made)[POSITION_OFFSETS] = None
    for name, buffer in module.named_buffers(recurse=False):
        made.register_buffer(name, buffer)


def _holds_only_buffers(module: nn.Module) -> bool:
    """As a module for RoPE does."""
    return not list(module.children()) and not list(module.parameters()) and bool(list(module.buffers()))
