"""Reads a block's modules, by its formula, into the tensors and numbers that the native step takes."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from oslo.compat.linear import OwnProduct, output_dim
from oslo.compat.mixins import original_classes
from oslo.compat.peft import active_lora
from oslo.decoding import layout
from oslo.decoding.copies import StepMatrix, StepWeights
from oslo.decoding.settings import DecodingSettings
from oslo.families import formula as formulas
from oslo.families.block import Mixer, State, WiredBranch
from oslo.families.derivation.mixture import present_mixture
from oslo.families.description import Packed, packed_heads
from oslo.families.formula import base_layer, member, value_of
from oslo.fusion.base import Fused, dropout_rate
from oslo.fusion.block import FusedBlock
from oslo.fusion.layers import FusedActivation, FusedNorm
from oslo.fusion.mlp import activation_kind
from oslo.fusion.projections import LinearLayer, read_adapters
from oslo.kernels.int8 import Int8Weight
from oslo.mixers.attention.formula import Angles, AttentionFormula, NormInput, Rotary
from oslo.mixers.attention.written import WrittenFormula
from oslo.parallel.tensor.experts import ExpertParallel
from oslo.parallel.tensor.layers import GatheredColumnParallel, PackedColumnParallel, RowParallel, VocabParallel

DROPS_OUT = "the model is in training mode, with dropout or experts"


class Unsupported(Exception):
    """The native step cannot compute something. The message says what, for the user."""

    @classmethod
    def of(cls, error: Exception) -> "Unsupported":
        """For an argument that the native code has refused."""
        message = str(error).rstrip(".")
        return cls(message[:1].lower() + message[1:])


def _is_plain_product(layer: nn.Module) -> bool:
    """Whether the layer is `x @ weight.T + bias` on this rank, but for a sum or a join of the ranks' results."""
    is_more = isinstance(layer, OwnProduct | GatheredColumnParallel | PackedColumnParallel)
    return original_classes(type(layer))[0] in (nn.Linear, Conv1D) and not is_more


def classes_inside(module: nn.Module, prefix: str = "") -> dict[str, type]:
    """The class that each module inside had before oslo's passes, by its path. peft's wrappers do not count."""
    found = {}
    for name, child in module.named_children():
        layer = base_layer(child)
        found[prefix + name] = original_classes(type(layer))[0]
        found |= classes_inside(layer, f"{prefix}{name}.")
    return found


def _plain_tensor(tensor: Tensor) -> Tensor:
    if type(tensor) not in (Tensor, nn.Parameter, Int8Weight) or not tensor.is_cpu or not tensor.numel():
        raise Unsupported("some weights are not plain tensors on the CPU")
    return tensor


def _optional_tensor(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else _plain_tensor(tensor)


def branches_of(block: nn.Module) -> Sequence[WiredBranch]:
    if not isinstance(block, FusedBlock):
        raise Unsupported(f"{type(block).__name__} is not fused whole")
    return block.formula.branches


def beyond_the_step(block: FusedBlock) -> str | None:
    """What in the block's formula the native step has no form for, whatever the weights and the call."""
    for branch in block.formula.branches:
        formula, around = branch.formula, branch.residual
        if isinstance(formula, WrittenFormula) or getattr(formula, "position_scale", None) is not None:
            return "its attention has no kernel for one token"
        if isinstance(branch.body, Mixer) and branch.body.state != State.BY_TOKEN:
            return "its blocks keep recurrent states"
        if around.connection is not None or around.experts is not None or block.formula.output_scale is not None:
            return "its blocks do more than add up their branches"
        takes_more = branch.call is not None and (branch.call.renamed or not isinstance(branch.body, Mixer))
        if takes_more or getattr(formula, "takes_factor", False):
            return "its blocks have further inputs"
    return None


def attentions_of(block: nn.Module) -> list[AttentionFormula]:
    """The branches that have a place in the KV cache."""
    return [branch.formula for branch in branches_of(block) if isinstance(branch.formula, AttentionFormula)]


def rotary_of(block: nn.Module) -> Rotary | None:
    """How the block reads the tables in `position_embeddings`, or None if it does not."""
    return next((attention.rotary for attention in attentions_of(block) if attention.rotary is not None), None)


class HeadParts(NamedTuple):
    """`logits = softcap * tanh(scale * layer(norm(x)) / softcap)`."""

    norm: nn.Module | None
    layer: nn.Module
    scale: float
    softcap: float  # 0 for none


class BlockReader:
    """Raises `Unsupported` for a part that would have to be called.

    Attributes:
        weights: of the layers that it has read.
    """

    def __init__(self, settings: DecodingSettings) -> None:
        self._settings = settings
        self.weights = StepWeights(settings.copies)

    def block(self, block: nn.Module) -> list[layout.NativeBranch]:
        if isinstance(block, FusedBlock) and (reason := beyond_the_step(block)):
            raise Unsupported(reason)
        return [self._branch(block, branch.formula, branch.residual) for branch in branches_of(block)]

    def _branch(self, block: nn.Module, formula: formulas.Formula, around: formulas.Residual) -> layout.NativeBranch:
        _refuse_dropout(block, around.dropout)
        body: layout.NativeBody
        if isinstance(formula, AttentionFormula):
            body, is_partial = self._attention(block, formula), _is_row_parallel(block, formula.out)
        elif isinstance(formula, formulas.MlpFormula):
            body, is_partial = self._mlp(block, formula), _is_row_parallel(block, formula.out)
        elif isinstance(formula, formulas.MixtureFormula):
            body, is_partial = self._mixture(block, formula), isinstance(member(block, formula.experts), ExpertParallel)
        else:
            raise Unsupported(f"{type(member(block, formula.path)).__name__} has no kernel for one token")
        return layout.NativeBranch(
            body=body,
            norm_before=_norm(block, around.norm_before),
            norm_after=_norm(block, around.norm_after),
            norm_of_sum=_norm(block, around.norm_of_sum),
            multiplier=value_of(block, around.multiplier, 1.0),
            is_partial=is_partial,
            is_parallel=around.is_parallel,
        )

    def head(self, parts: HeadParts) -> layout.NativeHead:
        norm, layer, scale, softcap = parts
        base = base_layer(layer)
        is_partial = isinstance(base, VocabParallel)
        first_token = base.tokens.start if is_partial else 0
        read_norm = None if norm is None else _read_norm(norm)
        return layout.NativeHead(read_norm, self._linear(layer), scale, softcap, first_token, is_partial)

    def _linear(self, module: nn.Module) -> layout.NativeLinear:
        adapters = active_lora(module)
        layer = cast(LinearLayer, module if adapters is None else base_layer(module))
        if not _is_plain_product(layer):
            raise Unsupported(f"a {type(layer).__name__} is more than a plain linear layer")

        numbered = [(layout.EVERY_ROW, adapter) for adapter in adapters or ()]
        if self._settings.row_adapters is not None:
            numbered += self._settings.row_adapters.of_layer(layer).items()
        read = read_adapters([adapter for _, adapter in numbered], _is_plain_product)
        if read is None:
            raise Unsupported("an adapter is more than plain LoRA")
        updates = [
            layout.NativeLowRank(_plain_tensor(update.a), _plain_tensor(update.b), update.scale, number)
            for (number, _), update in zip(numbered, read, strict=True)
        ]

        axis = self._settings.tensor_axis
        first_rank_adds_bias = isinstance(layer, RowParallel) and axis is not None and axis.rank > 0
        bias = None if first_rank_adds_bias else _optional_tensor(layer.bias)
        ((weight, int8),) = self._matrices(layer.weight, is_transposed=output_dim(layer) == 1)
        return layout.NativeLinear(weight, bias, int8, updates)

    def _linears(self, block: nn.Module, paths: Sequence[str | None]) -> list[layout.NativeLinear]:
        return [self._linear(member(block, path)) for path in paths if path is not None]

    def _matrices(self, parameter: Tensor, is_transposed: bool) -> list[StepMatrix]:
        try:
            return self.weights.matrices(_plain_tensor(parameter), is_transposed)
        except (TypeError, ValueError) as error:  # a dtype or a stride
            raise Unsupported.of(error) from None

    def _attention(self, block: nn.Module, formula: AttentionFormula) -> layout.NativeAttention:
        _require_same_formula(block, formula)
        _refuse_dropout(block, formula.dropout, formula.output_dropout)
        if formula.has_gate_in_queries:
            raise Unsupported("its attention has its gate among its queries")
        qk_norm = formula.qk_norm
        (out,) = self._linears(block, [formula.out])
        return layout.NativeAttention(
            inputs=self._linears(block, [*formula.inputs, formula.gate]),
            out=out,
            heads=formula.heads,
            kv_heads=formula.kv_heads,
            head_dim=formula.head_dim,
            places=_places_of_heads(formula),
            scale=value_of(block, formula.scale, 1.0) * value_of(block, formula.query_scale, 1.0),
            clip=value_of(block, formula.clip),
            softcap=value_of(block, formula.softcap),
            query_norm=_norm(block, qk_norm.query) if qk_norm else None,
            key_norm=_norm(block, qk_norm.key) if qk_norm else None,
            inner_norm=_norm(block, formula.inner_norm),
            norms_all_heads=qk_norm is not None and qk_norm.input is NormInput.ALL_HEADS,
            norms_after_rotary=qk_norm is not None and qk_norm.is_after_rotary,
            has_gate=formula.gate is not None,
            rotary=None if formula.rotary is None else _rotary(formula.rotary),
            sinks=_tensor_at(block, formula.sinks),
            window=formula.own_window or 0,
        )

    def _mlp(self, block: nn.Module, formula: formulas.MlpFormula) -> layout.NativeMlp:
        if formula.path:
            _require_same_formula(block, formula)
        _refuse_dropout(block, formula.dropout, formula.output_dropout)
        if formula.limit is not None:
            raise Unsupported("its MLP clamps its features")
        *columns, down = self._linears(block, [*formula.columns, formula.out])
        activation = _activation(block, formula.activation)
        return layout.NativeMlp(columns, down, activation, formula.is_gated, _norm(block, formula.inner_norm))

    def _mixture(self, block: nn.Module, formula: formulas.MixtureFormula) -> layout.NativeMixture:
        stack = member(block, formula.experts)
        experts = getattr(stack, "formula", None)
        if not isinstance(experts, formulas.ExpertsFormula):
            raise Unsupported(f"{type(stack).__name__} has no kernel")
        hidden_size = _plain_tensor(member(stack, experts.down)).shape[2 if experts.is_transposed else 1]
        formula = present_mixture(block, formula, hidden_size)
        router = formula.router
        if router is None:
            raise Unsupported(f"{type(member(block, formula.path)).__name__} chooses experts in a way of its own")
        if member(block, formula.path).training:  # some routers then add noise
            raise Unsupported(DROPS_OUT)
        is_split = isinstance(stack, ExpertParallel)
        if formula.shared is not None and _is_row_parallel(block, formula.shared.out) != is_split:
            raise Unsupported("tensor ranks divide only some of the experts")

        scores = layout.NativeLinear(_plain_tensor(_member(block, router.weight)), _tensor_at(block, router.bias))
        routing = layout.NativeRouter(
            scores=scores,
            selection_bias=_tensor_at(block, router.selection_bias),
            top_k=router.top_k,
            is_sigmoid=router.is_sigmoid,
            normalizes=router.normalizes,
            scale=router.scale,
            first_expert=stack.local_experts.start if is_split else 0,
        )
        shared = None if formula.shared is None else self._mlp(block, formula.shared)
        shared_gate = None if formula.shared_gate is None else self._linear(member(block, formula.shared_gate))
        return layout.NativeMixture(routing, self._experts(stack, experts), shared, shared_gate)

    def _experts(self, stack: nn.Module, formula: formulas.ExpertsFormula) -> list[layout.NativeMlp]:
        if formula.activation is None:
            raise Unsupported(f"{type(stack).__name__} has no kernel")

        def layers(weight_path: str, bias_path: str | None) -> list[layout.NativeLinear]:
            matrices = self._matrices(member(stack, weight_path), formula.is_transposed)
            biases = _tensor_at(stack, bias_path)
            by_expert = [None] * len(matrices) if biases is None else biases.unbind()
            return [
                layout.NativeLinear(one.weight, bias, one.int8) for one, bias in zip(matrices, by_expert, strict=True)
            ]

        activation = _activation(stack, formula.activation)
        pairs = zip(layers(formula.up, formula.up_bias), layers(formula.down, formula.down_bias), strict=True)
        return [layout.NativeMlp([up], down, activation, formula.is_gated) for up, down in pairs]


def _require_same_formula(block: nn.Module, formula: formulas.Formula) -> None:
    """The branch's module may have been replaced by another of its class, which is not fused or has other settings."""
    module = member(block, formula.path)
    if not isinstance(module, Fused) or vars(module).get("formula") != formulas.relative_to(formula, formula.path):
        raise Unsupported(f"a {type(module).__name__} was replaced after fuse()")


def _refuse_dropout(block: nn.Module, *dropouts: formulas.Dropout | None) -> None:
    for dropout in filter(None, dropouts):
        # A rate applies if the last module on its path is training. The rest of the path may lead through a config.
        owner = block
        path = dropout.path.split(".")
        while len(path) > 1 and isinstance(inner := getattr(owner, path[0]), nn.Module):
            owner = inner
            path = path[1:]
        if dropout_rate(owner, formulas.Attribute(".".join(path))):
            raise Unsupported(DROPS_OUT)


def _member(block: nn.Module, path: str) -> Tensor:
    """`member`, for a tensor that is read without its module, which must then not have been wrapped."""
    owner, _, _ = path.rpartition(".")
    if owner and hasattr(module := member(block, owner), "base_layer"):
        raise Unsupported(f"{owner} is inside a {type(module).__name__}")
    return member(block, path)


def _tensor_at(block: nn.Module, path: str | None) -> Tensor | None:
    return None if path is None else _optional_tensor(_member(block, path))


def _is_row_parallel(block: nn.Module, path: str | None) -> bool:
    return path is not None and isinstance(base_layer(member(block, path)), RowParallel)


def _activation(owner: nn.Module, activation: str | int) -> int:
    if not isinstance(activation, str):
        return int(activation)
    module = member(owner, activation)
    kind = module.kind if isinstance(module, FusedActivation) else activation_kind(module)
    if kind is None:
        raise Unsupported(f"{type(module).__name__} has no kernel")
    return int(kind)


def _norm(block: nn.Module, path: str | None) -> layout.NativeNorm | None:
    return None if path is None else _read_norm(member(block, path))


def _read_norm(norm: nn.Module) -> layout.NativeNorm:
    if not isinstance(norm, FusedNorm):
        raise Unsupported(f"{type(norm).__name__} has no kernel")
    formula = norm.formula
    weight = _optional_tensor(getattr(norm, "weight", None))
    bias = _optional_tensor(getattr(norm, "bias", None)) if formula.is_centered else None
    return layout.NativeNorm(weight, bias, getattr(norm, formula.eps), formula.is_centered, formula.adds_one)


def _rotary(formula: Rotary) -> layout.NativeRotary:
    columns_for_pair = 1 if formula.angles is Angles.ONCE else 2
    angle_step = 2 if formula.angles is Angles.IN_PAIRS else 1
    return layout.NativeRotary(columns_for_pair, angle_step, formula.is_interleaved, formula.is_reversed)


def _places_of_heads(formula: AttentionFormula) -> list[int]:
    """Where each query head, key head and value head is, among the heads that the input layers give."""
    counts = formula.heads, formula.kv_heads
    in_turn = packed_heads(Packed(""), *counts)
    given = packed_heads(formula.qkv, *counts) if isinstance(formula.qkv, Packed) else in_turn
    return list(map(given.index, in_turn))
