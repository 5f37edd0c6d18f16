"""What each part of a model holds, keeps and sends on a tensor rank, found by running the real passes on shapes.

A part is what comes before the blocks, a block, or what comes after them. Only the first block, and one of each other
kind, are run.
"""

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import Cache

from oslo.distributed.axis import Axis
from oslo.distributed.layout import Layout
from oslo.distributed.mesh import Mesh, rank_grid
from oslo.families import anatomy_of, verified
from oslo.families.answer import in_one_line
from oslo.families.describe import describe
from oslo.families.own_experts import is_any_stack
from oslo.mixers import MIXERS
from oslo.modeling import passes
from oslo.nested import tensors_in
from oslo.parallel.pipeline.sharing import sharing_of
from oslo.parallel.pipeline.split import balanced_split, ends_of
from oslo.planning.guesses import TracedCall, expert_bodies, from_one_rank, with_memory_of
from oslo.planning.ledger import AFTER, BEFORE, BLOCK_AXES, Ledger, Recorder, StepTrace
from oslo.planning.sample import representatives, without_blocks
from oslo.planning.simulation import META, on_shapes
from oslo.planning.tower import TRACED_BLOCKS, TowerCost, tower_stacks, trace_tower
from oslo.quantization.convert import Quantization, values_per_element
from oslo.training.adapter_config import adapter_config
from oslo.training.config import TrainConfig
from oslo.training.presets import PeftType

_SHARDING_WORK = 2000  # operators that take as long as the passes do, with their derivations
_DOCUMENT = 512  # tokens, in a packed row


@dataclass(frozen=True)
class Holding:
    weights: int  # bytes
    trained: int  # bytes of those
    trained_elements: int
    largest: int  # bytes of one tensor
    multiplied: float  # elements that a token meets in products
    experts: "Holding | None" = None  # the part of all that which is in stacks of experts
    expert_count: int = 0  # in one stack, on this rank

    def on_expert_rank(self, ranks: int) -> "Holding":
        """The first one's, which has the most experts. They meet as many tokens as all did."""
        if self.experts is None or ranks == 1:
            return self
        own = math.ceil(self.expert_count / ranks)
        whole = {name: getattr(self.experts, name) for name in ("weights", "trained", "trained_elements")}
        kept = {name: size // self.expert_count * own for name, size in whole.items()}
        sizes = {name: getattr(self, name) - whole[name] + kept[name] for name in whole}
        if self.largest == self.experts.largest:
            sizes["largest"] = self.largest // self.expert_count * own
        return replace(self, **sizes, experts=replace(self.experts, **kept), expert_count=own)


class Profiler:
    """
    Attributes:
        parts: for each block, the index of the one that stands for it.
        operators: the work so far: those that have been run on shapes, and as many as would take the rest's time.
        teacher: in distillation, that model's.
    """

    def __init__(self, whole: Any, mode: str, has_images: bool = False, teacher: Any = None) -> None:
        """`whole` is on the meta device. Use it within `as_rank(0, ...)`, of at least as many ranks as any size."""
        self.whole = whole
        self.teacher = None if teacher is None else Profiler(teacher, "inference")
        self._mode = mode
        anatomy = anatomy_of(whole)
        if len(anatomy.stacks) != 1:
            raise ValueError(f"oslo plans for models with one list of blocks, and this has {len(anatomy.stacks)}.")
        if (sharing := sharing_of(whole)).kind == "no":
            raise _unplannable(whole, f"a plan adds up its blocks one after another, but {sharing.reason}")
        ((self._path, blocks),) = anatomy.stacks.items()
        self.parts = representatives(blocks)
        self.operators = 0
        head = whole.get_output_embeddings()
        self.elements = sum(map(torch.numel, whole.parameters()))
        self.vocabulary = whole.config.get_text_config().vocab_size
        self.is_tied = getattr(head, "weight", None) is getattr(anatomy.token_embedding, "weight", False)
        self.can_fuse = not verified.is_doubtful(whole.config, "fused")

        towers = tower_stacks(whole)
        self._tower_paths = [path for path, module in whole.named_modules() if any(module is one for one in towers)]
        skipped = [block for index, block in enumerate(blocks) if index not in self.parts]
        self.sample = without_blocks(whole, skipped, [block for one in towers for block in one[TRACED_BLOCKS:]])
        settings = TrainConfig(peft_type=PeftType.LoRA, images=has_images)
        self._adapter: Any = adapter_config(settings, self.sample) if mode == "lora" else None
        if self.is_tied:  # so that each end has a gradient of its own, as on two stages
            self.sample.get_output_embeddings().weight = nn.Parameter(torch.empty_like(head.weight))
        self._blocks = {index: describe(blocks[index], anatomy, MIXERS) for index in set(self.parts)}
        mixers = [mixer for block in self._blocks.values() for mixer in block.mixers]
        stacks = [body for block in self._blocks.values() for body in expert_bodies(block)]
        self.experts = min((stack.count for stack in stacks if stack.count), default=0)
        self.heads = min((mixer.count for mixer in mixers if mixer.count), default=None) or getattr(
            whole.config.get_text_config(), "num_attention_heads", 1
        )
        self.embedding = cache(self._embedding)
        self.holdings = cache(self._holdings)
        self.trace = cache(self._trace)
        self._guess_from = cache(self._guess)
        self._traced: defaultdict[TracedCall, list[TracedCall]] = defaultdict(list)  # by their kin
        self.tower = cache(self._tower)
        self.split = cache(self._split)
        self._sharded = cache(self._shard)
        self.fullest_rank = cache(self._fullest_rank)

    @cached_property
    def frozen(self) -> "Profiler":
        """Of the same model as it samples, or as a reference model."""
        return Profiler(self.whole, "inference")

    def mixing_flops(self, part: int, length: int) -> float:
        """What a token costs in a part's mixers, forward, on average over a causal row of that length."""
        if part not in self._blocks:
            return 0.0
        block = self._blocks[part]
        window = min(block.window or length, length)
        keys = window * (1 - window / (2 * length))
        return sum(mixer.flops_per_token + mixer.flops_per_key * keys for mixer in block.mixers)

    def _split(self, chunks: int) -> list[list[int]]:
        """The parts of each chunk."""
        blocks = [self._blocks[part] for part in self.parts]
        counts = balanced_split(anatomy_of(self.whole), chunks, blocks) if chunks > 1 else [len(self.parts)]
        parts = [self.parts[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
        parts[0].insert(0, BEFORE)
        parts[-1].append(AFTER)
        return parts

    @cached_property
    def _adapter_outline(self) -> Any:
        from oslo.adapters.outline import Outline

        return Outline(self.sample, self._adapter, "default", copy.deepcopy(self.sample))

    def _shard(self, cut: Layout, rank: int) -> Any:
        """The part of the first context rank and the first expert rank, whose shares are the largest."""
        self.operators += _SHARDING_WORK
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

                multiply_in_input_dtype(adapted := attach(model, self._adapter, self._adapter_outline, {}))
        return model, adapted.requires_grad_(False) if self._mode == "inference" else adapted

    def _fullest_rank(self, size: int) -> int:
        """Longer slices go to the first rank. With more ranks than KV heads, the last may have more queries."""

        def weights(rank: int) -> int:
            holdings = self.holdings(size, rank, 1)
            return sum(holdings[part].weights for part in (BEFORE, AFTER, *self.parts))

        mixers = [mixer for block in self._blocks.values() for mixer in block.mixers]
        if all((one.count or 0) % size == 0 and max(size, one.groups) % min(size, one.groups) == 0 for one in mixers):
            return 0
        return max((0, size - 1), key=weights)

    def _holdings(self, size: int, rank: int, expert_ranks: int) -> dict[int, Holding]:
        if expert_ranks > 1:
            return {part: one.on_expert_rank(expert_ranks) for part, one in self.holdings(size, rank, 1).items()}
        model = self._sharded(Layout(size), rank)[0]
        blocks = model.get_submodule(self._path)
        shares: dict[Any, float] = {}
        for part, block in self._blocks.items():
            for body in expert_bodies(block):  # a rank's experts get the tokens of all the expert ranks
                stack: Any = next(filter(is_any_stack, blocks[part].get_submodule(body.path).modules()))
                shares |= dict.fromkeys(stack.parameters(), body.chosen / (stack.num_experts * size))
        for parameter, values in values_per_element(blocks).items():
            shares[parameter] = shares.get(parameter, 1) * values
        found = {part: _block_holding(blocks[part], shares) for part in {*self.parts}}
        for part, end in zip((BEFORE, AFTER), ends_of(anatomy_of(model)), strict=True):
            parameters = [*{layer.get_parameter(name) for layer, names in end.items() for name in names}]
            tower_paths = self._tower_paths if part == BEFORE else ()
            for stack in map(model.get_submodule, tower_paths):
                parameters += [*stack[0].parameters()] * (len(stack) - TRACED_BLOCKS)
            found[part] = _holding(parameters, dict.fromkeys(parameters, 0.0) if part == BEFORE else {})
        return found

    def _embedding(self, size: int, rank: int) -> Holding:
        return _holding([self._sharded(Layout(size), rank)[0].get_input_embeddings().weight], {})

    @contextmanager
    def _running(
        self, cut: Layout, rank: int, recomputes: bool, ledger: Ledger | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """That rank's model and its adapter, ready to be called on shapes."""
        model, adapted = self._sharded(cut, rank)
        if self.can_fuse and not model._fuses_head:  # not before, since many layouts are ruled out by their weights
            with verified.checking():
                adapted.fuse()
        trains = self._mode != "inference"
        if recomputes:
            model.activation_checkpointing_enable({"use_reentrant": False})
        guard = model._placement.guard  # which would compare this rank's tensors with those of ranks that do not exist
        with (
            nullcontext() if guard is None else guard.checked_call(is_known_code=True),
            warnings.catch_warnings(action="ignore"),
            verified.checking(),
            torch.set_grad_enabled(trains),
            on_shapes(ledger),
        ):
            yield model, adapted.train(trains)
        if recomputes:
            model.activation_checkpointing_disable()
            model.disable_input_require_grads()

    def _tower(self, size: int, rank: int, recomputes: bool) -> TowerCost:
        with self._running(Layout(size), rank, recomputes) as (model, _):
            return trace_tower(model, self._tower_paths)

    def _trace(self, call: TracedCall) -> StepTrace:
        inputs = {"input_ids": torch.ones(call.rows, call.length, dtype=torch.long)}
        if call.is_packed:
            inputs["position_ids"] = torch.arange(call.length).repeat(call.rows, 1) % min(
                _DOCUMENT, call.length // 2 + 1
            )
        ledger = Ledger()
        with self._running(call.cut, call.rank, call.recomputes, ledger) as (model, adapted):
            groups = {axis: getattr(model.mpu, axis).group.group_name for axis in BLOCK_AXES}
            recorder = Recorder(model.get_submodule(self._path), sorted({*self.parts}), groups, ledger)
            hooks = [module.register_forward_hook(lambda *_: None) for module in model.modules() if call.is_hooked]
            hooks += [one.register_post_accumulate_grad_hook(_drop) for one in model.parameters() if one.requires_grad]
            self._record_step(adapted, inputs, recorder)
        for hook in (*hooks, *recorder.hooks):
            hook.remove()
        if call.cut.offload_activations:
            recorder.note_offloading(max(self.parts))
        self._traced[call.kin].append(call)
        self.operators += ledger.operators
        return recorder.trace

    def _record_step(self, model: Any, inputs: dict[str, Tensor], recorder: Recorder) -> None:
        try:
            if self._mode == "inference":
                recorder.trace.cache = _cache_bytes(model(**inputs, use_cache=True, logits_to_keep=1))
            else:
                loss = model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
                recorder.turn()
                loss.backward()
        except Exception as error:
            raise _unplannable(self.whole, f"its step does not run on shapes alone ({in_one_line(error)})") from error
        recorder.begin(None)
        if idle := {*self.parts} - recorder.trace.forward.keys():
            raise _unplannable(self.whole, f"its block {min(idle)} does not run on text")

    def guess(self, call: TracedCall) -> StepTrace:
        """It takes one trace for all the calls of a length, and gets better as others are made."""
        relatives = (one for one in self._traced[call.kin] if one.rows <= call.rows and not one.is_hooked)
        return self._guess_from(call, max(relatives, key=lambda one: one.cut.expert_parallel_size, default=None))

    def _guess(self, call: TracedCall, relative: TracedCall | None) -> StepTrace:
        own = self.holdings(call.cut.tensor_parallel_size, call.rank, call.cut.expert_parallel_size)
        largest = {part: min(holding.largest, holding.trained) for part, holding in own.items()}
        guess = from_one_rank(call, self.trace(call.alone), self._blocks, largest)
        if relative is None:
            return guess
        held = self.holdings(relative.cut.tensor_parallel_size, relative.rank, relative.cut.expert_parallel_size)
        gradients = {part: holding.trained for part, holding in held.items()}
        return with_memory_of(guess, call, relative, self.trace(relative), gradients)


def _unplannable(whole: nn.Module, reason: str) -> ValueError:
    return ValueError(f"oslo cannot plan for {type(whole).__name__}: {reason}. Choose its layout by hand.")


def _axis(size: int, rank: int) -> Axis:
    return Axis(dist.new_group(list(range(size))), tuple(range(size)), rank)


def _block_holding(block: nn.Module, shares: dict[Any, float]) -> Holding:
    holding = _holding(block.parameters(), shares)
    stacks: list[Any] = list(filter(is_any_stack, block.modules()))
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
