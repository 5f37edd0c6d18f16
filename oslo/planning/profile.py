"""What each part of a model holds, keeps and sends on a tensor rank, found by running the real passes on shapes.

A part is what comes before the blocks, a block, or what comes after them. Only the first block, and one of each other
kind, are run.
"""

import copy
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import Cache

from oslo.compat.transformers_private import is_expert_stack
from oslo.distributed.axis import Axis
from oslo.distributed.layout import Layout
from oslo.distributed.mesh import Mesh, rank_grid
from oslo.families import anatomy_of, verified
from oslo.families.describe import describe
from oslo.families.feed_forward import Experts
from oslo.mixers import MIXERS
from oslo.modeling import passes
from oslo.nested import tensors_in
from oslo.parallel.pipeline.split import balanced_split, ends_of
from oslo.parallel.pipeline.stubs import BlockStub, Boundary
from oslo.planning.ledger import AFTER, BEFORE, BLOCK_AXES, Recorder, StepTrace
from oslo.planning.simulation import META, on_shapes
from oslo.quantization.convert import Quantization
from oslo.quantization.layer import quantized_layers
from oslo.training.adapter_config import adapter_config
from oslo.training.config import TrainConfig
from oslo.training.presets import PeftType


@dataclass(frozen=True)
class Holding:
    weights: int  # bytes
    trained: int  # bytes of those
    trained_elements: int
    largest: int  # bytes of one tensor
    multiplied: float  # elements that a token meets in products
    experts: "Holding | None" = None  # the part of all that which is in stacks of experts
    expert_count: int = 0  # in one stack, on this rank


class Profiler:
    def __init__(self, whole: Any, mode: str) -> None:
        """`whole` is on the meta device. Use it within `as_rank(0, ...)`, of at least as many ranks as any size."""
        self.whole = whole
        self._mode = mode
        anatomy = anatomy_of(whole)
        if len(anatomy.stacks) != 1:
            raise ValueError(f"oslo plans for models with one list of blocks, and this has {len(anatomy.stacks)}.")
        ((self._path, blocks),) = anatomy.stacks.items()
        kinds = [
            (not index, type(b), *((n, p.shape) for n, p in b.named_parameters())) for index, b in enumerate(blocks)
        ]
        self.parts = [kinds.index(kind) for kind in kinds]
        head = whole.get_output_embeddings()
        self.elements = sum(map(torch.numel, whole.parameters()))
        self.vocabulary = whole.config.get_text_config().vocab_size
        self.is_tied = getattr(head, "weight", None) is getattr(anatomy.token_embedding, "weight", False)
        self.can_fuse = not verified.is_doubtful(whole.config, "fused")
        self._adapter = adapter_config(TrainConfig(peft_type=PeftType.LoRA), whole) if mode == "lora" else None

        boundary = Boundary.passing_through(META)
        stubs = {id(b): BlockStub(boundary, b, index) for index, b in enumerate(blocks) if index not in self.parts}
        self.sample = copy.deepcopy(whole, stubs)
        if self.is_tied:  # so that each end has a gradient of its own, as on two stages
            self.sample.get_output_embeddings().weight = nn.Parameter(torch.empty_like(head.weight))
        self.hidden_size = anatomy.hidden_size
        self._blocks = {index: describe(blocks[index], anatomy, MIXERS) for index in set(self.parts)}
        mixers = [mixer for block in self._blocks.values() for mixer in block.mixers]
        self.heads = min((mixer.count for mixer in mixers if mixer.count), default=None) or getattr(
            whole.config.get_text_config(), "num_attention_heads", 1
        )
        self.embedding = cache(self._embedding)
        self.holdings = cache(self._holdings)
        self.trace = cache(self._trace)
        self.split = cache(self._split)
        self._sharded = cache(self._shard)
        self.fullest_rank = cache(self._fullest_rank)

    def mixing_flops(self, part: int, length: int) -> float:
        """What a token costs in a part's mixers, forward, on average over a causal row of that length."""
        if part not in self._blocks:
            return 0.0
        block = self._blocks[part]
        window = min(block.window or length, length)
        keys = window * (1 - window / (2 * length))
        return sum(mixer.flops_per_token + mixer.flops_per_key * keys for mixer in block.mixers)

    def _split(self, chunks: int) -> list[int]:
        return balanced_split(anatomy_of(self.whole), chunks) if chunks > 1 else [len(self.parts)]

    def _shard(self, cut: Layout, rank: int) -> Any:
        """The part of the first context rank and the first expert rank, whose shares are the largest."""
        model = copy.deepcopy(self.sample)
        # Alone in every other direction, and with nobody to agree with.
        mesh = Mesh(rank_grid(1, 1, 1), META, timedelta(minutes=1))
        mesh.tensor = mesh.model = mesh.replica = _axis(cut.tensor_parallel_size, rank)
        mesh.context = _axis(cut.context_parallel_size, 0)
        mesh.expert = _axis(cut.expert_parallel_size, 0)
        with verified.checking():
            quantization = Quantization(model)
            passes.shard(model, cut, mesh)
            quantization.replace_weights(model)
            adapted = model
            if self._adapter:
                from oslo.adapters.attach import attach
                from oslo.adapters.lora import multiply_in_input_dtype
                from oslo.adapters.outline import Outline

                outline = Outline(model, self._adapter, "default", copy.deepcopy(self.sample))
                multiply_in_input_dtype(adapted := attach(model, self._adapter, outline, {}))
        return model, adapted.requires_grad_(False) if self._mode == "inference" else adapted

    def _fullest_rank(self, size: int) -> int:
        """Longer slices go to the first rank. With more ranks than KV heads, the last may have more queries."""

        def weights(rank: int) -> int:
            holdings = self.holdings(Layout(size), rank)
            return sum(holdings[part].weights for part in (BEFORE, AFTER, *self.parts))

        return max((0, size - 1), key=weights)

    def _holdings(self, cut: Layout, rank: int) -> dict[int, Holding]:
        model = self._sharded(cut, rank)[0]
        blocks = model.get_submodule(self._path)
        shares: dict[Any, float] = {}
        for part, block in self._blocks.items():
            for body in (branch.body for branch in block.walk()):
                if isinstance(body, Experts):  # a rank's experts get the tokens of all the expert ranks
                    stack: Any = next(filter(is_expert_stack, blocks[part].get_submodule(body.path).modules()))
                    shares |= dict.fromkeys(
                        stack.parameters(), body.chosen / (stack.num_experts * cut.tensor_parallel_size)
                    )
        for layer in quantized_layers(blocks):  # whose bytes are not its elements
            shares |= {layer.weight_codes: layer.packing.format.codes_per_byte, layer.weight_scales: 0}
        found = {part: _block_holding(blocks[part], shares) for part in {*self.parts}}
        for part, end in zip((BEFORE, AFTER), ends_of(anatomy_of(model)), strict=True):
            parameters = {layer.get_parameter(name) for layer, names in end.items() for name in names}
            found[part] = _holding(parameters, dict.fromkeys(parameters, 0.0) if part == BEFORE else {})
        return found

    def _embedding(self, size: int, rank: int) -> Holding:
        return _holding([self._sharded(Layout(size), rank)[0].get_input_embeddings().weight], {})

    def _trace(self, cut: Layout, rank: int, rows: int, length: int, recomputes: bool, is_hooked: bool) -> StepTrace:
        """`is_hooked` is as under ZeRO 3, whose hooks on every module keep some kernels from running."""
        model, adapted = self._sharded(cut, rank)
        if self.can_fuse and not model._fuses_head:  # not before, since many layouts are ruled out by their weights
            with verified.checking():
                adapted.fuse()
        ids = torch.ones(rows, length, dtype=torch.long)
        trains = self._mode != "inference"
        groups = {axis: getattr(model.mpu, axis).group.group_name for axis in BLOCK_AXES}
        recorder = Recorder(model.get_submodule(self._path), sorted({*self.parts}), groups)
        if recomputes:
            model.activation_checkpointing_enable({"use_reentrant": False})
        hooks = [module.register_forward_hook(lambda *_: None) for module in model.modules() if is_hooked]
        hooks += [p.register_post_accumulate_grad_hook(_drop) for p in model.parameters() if p.requires_grad]
        guard = model._placement.guard  # which would compare this rank's tensors with those of ranks that do not exist
        with (
            nullcontext() if guard is None else guard.checked_call(is_known_code=True),
            warnings.catch_warnings(action="ignore"),
            torch.set_grad_enabled(trains),
            on_shapes(),
            recorder.ledger,
        ):
            if trains:
                loss = adapted.train()(input_ids=ids, labels=ids, use_cache=False).loss
                recorder.turn()
                loss.backward()
            else:
                recorder.trace.cache = _cache_bytes(adapted.eval()(input_ids=ids, use_cache=True, logits_to_keep=1))
            recorder.begin(None)
        for hook in (*hooks, *recorder.hooks):
            hook.remove()
        if recomputes:
            model.activation_checkpointing_disable()
            model.disable_input_require_grads()
        if cut.offload_activations:
            recorder.note_offloading(max(self.parts))
        return recorder.trace


def _axis(size: int, rank: int) -> Axis:
    return Axis(dist.new_group(list(range(size))), tuple(range(size)), rank)


def _block_holding(block: nn.Module, shares: dict[Any, float]) -> Holding:
    holding = _holding(block.parameters(), shares)
    stacks: list[Any] = list(filter(is_expert_stack, block.modules()))
    if not stacks:
        return holding
    experts = _holding((parameter for stack in stacks for parameter in stack.parameters()), shares)
    return replace(holding, experts=experts, expert_count=stacks[0].num_experts)


def _cache_bytes(output: Any) -> list[int]:
    layers: list[Any] = next((value.layers for value in output.values() if isinstance(value, Cache)), [])
    return [sum(tensor.untyped_storage().nbytes() for tensor in tensors_in(vars(layer))) for layer in layers]


def _drop(parameter: Tensor) -> None:
    parameter.grad = None


def _holding(parameters: Iterable[nn.Parameter], shares: dict[Any, float]) -> Holding:
    parameters = list(parameters)
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return Holding(
        weights=sum(parameter.nbytes for parameter in parameters),
        trained=sum(parameter.nbytes for parameter in trained),
        trained_elements=sum(map(torch.numel, trained)),
        largest=max((parameter.nbytes for parameter in parameters), default=0),
        multiplied=sum(parameter.numel() * shares.get(parameter, 1) for parameter in parameters),
    )
