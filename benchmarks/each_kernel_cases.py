"""For each_kernel.py: each kernel's inputs, and the same work in PyTorch's operations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import oslo
from oslo.distributed.vocabulary import VocabularySplit
from oslo.kernels import (
    activation,
    attention,
    cross_entropy,
    divergence,
    dropout,
    four_bits,
    linear,
    ngram,
    norm,
    paged_attention,
    permutation,
    rotary,
)
from oslo.kernels.activation import Activation
from oslo.kernels.attention_mask import AttentionMask
from oslo.kernels.int8 import Int8Weight
from oslo.kernels.recurrent.causal_conv import causal_conv
from oslo.kernels.recurrent.delta_rule import delta_rule
from oslo.kernels.recurrent.gated_norm import gated_norm
from oslo.kernels.recurrent.selective_scan import selective_scan
from oslo.kernels.softmax import masked_softmax, masked_softmax_reference
from oslo.kernels.torch_attention import attention_in_torch


@dataclass
class Case:
    name: str
    ours: Callable[..., Any]
    eager: Callable[..., Any]
    inputs: list[Tensor]  # those that require gradients get a row for the backward pass
    liger: Callable[..., Any] | None = None  # takes liger_kernel.transformers.functional first


def both(name: str, ours: Any, eager: Any, *inputs: Tensor, liger: Any = None, **settings: Any) -> Case:
    return Case(name, partial(ours, **settings), partial(eager, **settings), list(inputs), liger)


def element_wise(new: Callable[..., Tensor], rows: int, width: int) -> Iterator[Case]:
    for name, is_centered in (("LayerNorm", True), ("RMSNorm", False)):
        settings = norm.Norm(new(width), new(width) if is_centered else None, 1e-5, is_centered)

        def liger_norm(liger: Any, x: Tensor, settings: norm.Norm = settings) -> Tensor:
            if settings.is_centered:
                return liger.liger_layer_norm(x, settings.weight, settings.bias, settings.eps)
            return liger.liger_rms_norm(x, settings.weight, settings.eps)

        yield both(name, norm.normalize, norm.normalize_reference, new(rows, width), liger=liger_norm, norm=settings)
        inputs = new(rows, width), new(width), new(rows, width)
        yield both(
            f"residual + {name}",
            norm.add_and_normalize,
            norm.add_and_normalize_reference,
            *inputs,
            p=0.0,
            norm=settings,
        )

    pair = activation.bias_activation, activation.bias_activation_reference
    for name, kind in (("bias + GELU", Activation.GELU), ("bias + tanh GELU", Activation.GELU_TANH)):
        yield both(name, *pair, new(rows, width), new(width), kind=kind)
    for name, kind in (("SwiGLU", Activation.SILU), ("GeGLU", Activation.GELU_TANH)):

        def liger_gated(liger: Any, x: Tensor, name: str = name) -> Tensor:
            return getattr(liger, f"liger_{name.lower()}")(*x.chunk(2, dim=-1))

        yield both(name, *pair, new(rows, 2 * width), liger=liger_gated, bias=None, kind=kind, is_gated=True)
    pair = dropout.bias_dropout_add, dropout.bias_dropout_add_reference
    yield both("bias + dropout + residual", *pair, new(rows, width), new(width), new(rows, width), p=0.1)
    for name, pairs in (("half", 32), ("interleaved", 32), ("interleaved, partial", 16)):
        inputs = new(1, rows, width // 64, 64), *new(2, 1, rows, pairs).detach()
        settings = {"heads": width // 64, "is_interleaved": name != "half"}
        yield both(f"rotary, {name}", rotary.apply_rope, rotary.apply_rope_reference, *inputs, **settings)
    scores = new(1, rows // 64, 64, width)
    mask = AttentionMask(new(1, 1, 64, width).detach())
    yield both("scale + mask + softmax", masked_softmax, masked_softmax_reference, scores, scale=0.1, mask=mask)


def others(new: Callable[..., Tensor], rows: int, width: int) -> Iterator[Case]:
    length, vocabulary = min(rows // 16, 4096), 8 * width
    integers = partial(torch.randint, device=new(1).device)
    targets = integers(vocabulary, (length,))
    pair = cross_entropy.head_cross_entropy, cross_entropy.head_cross_entropy_reference
    inputs = new(length, width // 4), new(vocabulary, width // 4)
    case = both("head + cross entropy", *pair, *inputs, bias=None, targets=targets)
    case.liger = lambda liger, x, weight: liger.liger_fused_linear_cross_entropy(x, weight, targets)
    yield case
    yield two_heads(*inputs, targets)
    for p in (0.0, 0.1):
        settings = {"scale": 0.125, "mask": AttentionMask(None, True), "p": p}
        heads = [new(1, 12, length, 64) for _ in range(3)]
        yield both(f"attention, dropout {p}", attention.attention, attention_in_torch, *heads, **settings)
    yield from paged(new, length)
    yield sorted_by_expert(new, rows // 8, width // 2)
    if targets.is_cpu:  # the only device with these kernels
        yield decoding_step(new(1).dtype, width)
        yield from experts(new, rows, width)
        yield four_bit_weight(new(1).dtype, rows, width)
        yield from int8_weight(new, rows, width)
        yield sampling(new, vocabulary)
    inputs = integers(100, (16, length)), new(16, vocabulary).detach()
    yield both("n-gram blocking", ngram.block_ngrams, ngram.block_ngrams_reference, *inputs, size=3)
    for name, count, outputs in (("matrix product", length, width), ("matrix-vector product", 1, rows)):
        inputs = new(count, width).detach(), new(outputs, width).detach()
        ours = torch.no_grad()(lambda x, weight: linear.linear(x, [weight]))
        yield Case(name, ours, torch.nn.functional.linear, list(inputs))


def two_heads(hidden: Tensor, weight: Tensor, targets: Tensor) -> Case:
    teacher = divergence.FrozenHead(hidden.detach().flip(0), weight.detach().flip(0))

    def chunked(hidden: Tensor, weight: Tensor) -> Tensor:
        return divergence.head_divergences(hidden, weight, None, targets, teacher, beta=0.5).divergence

    def whole(hidden: Tensor, weight: Tensor) -> Tensor:
        return divergence.divergences_of_logits(
            hidden @ weight.t(), teacher.hidden @ teacher.weight.t(), 0.5
        ).divergence

    return Case("two heads + divergence", chunked, whole, [hidden, weight])


def paged(new: Callable[..., Tensor], length: int) -> Iterator[Case]:
    """Requests of `length` tokens in scattered pages: the next token of 32, and the whole prompt of one."""
    width = -(-length // paged_attention.PAGE_TOKENS)
    keys, values = (new(32 * width, 4, paged_attention.PAGE_TOKENS, 64).detach() for _ in range(2))
    tables = torch.randperm(32 * width, device=keys.device).view(32, width)
    for name, rows, count in (("paged attention, decoding", 32, 1), ("paged attention, a prompt", 1, length)):
        token = torch.arange(rows * count, device=keys.device)
        offsets = count * torch.arange(rows + 1, device=keys.device)
        tokens = paged_attention.FlatTokens(offsets, token // count, length - count + token % count)
        pages = paged_attention.Pages(keys, values, tables[:rows], 0)
        heads = [new(rows * count, heads, 64).detach() for heads in (12, 4, 4)]
        pair = paged_attention.paged_attention, paged_attention.paged_attention_reference
        yield both(name, *pair, *heads, pages=pages, tokens=tokens, scale=0.125)


def sorted_by_expert(new: Callable[..., Tensor], tokens: int, width: int) -> Case:
    x, weights = new(tokens, width), new(tokens, 8)
    routes = permutation.route(torch.randint(128, weights.shape, device=x.device), 128)

    def there_and_back(use_native: bool, x: Tensor, weights: Tensor) -> Tensor:
        return permutation.combine(permutation.dispatch(x, routes, use_native), weights, routes, use_native)

    return Case("experts' permutation", partial(there_and_back, True), partial(there_and_back, False), [x, weights])


def experts(new: Callable[..., Tensor], rows: int, width: int) -> Iterator[Case]:
    """Against a product for each of 32 experts, which have equally many rows."""
    from oslo.kernels.experts import _grouped_matmul, _grouped_outer  # and with it, transformers

    count = 32
    ends = [rows * (expert + 1) // count for expert in range(count)]
    x = new(rows, width // 4).detach()
    dy = new(rows, width // 8).detach()
    stack = new(count, width // 8, width // 4).detach()

    def products(x: Tensor, stack: Tensor) -> Tensor:
        return torch.cat([part @ matrix.t() for part, matrix in zip(x.chunk(count), stack, strict=True)])

    def gradients(dy: Tensor, x: Tensor) -> Tensor:
        return torch.stack([left.t() @ right for left, right in zip(dy.chunk(count), x.chunk(count), strict=True)])

    yield Case("experts' products", partial(_grouped_matmul, biases=None, ends=ends), products, [x, stack])
    yield Case("experts' weight gradients", partial(_grouped_outer, ends=ends), gradients, [dy, x])


def four_bit_weight(dtype: torch.dtype, rows: int, width: int) -> Case:
    def looked_up(codes: Tensor, scales: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
        values = table[torch.stack([codes >> 4, codes & 15], -1).int()]
        return (values.view(rows, -1, 64) * scales[..., None]).flatten(1).to(dtype)

    codes = torch.randint(256, (rows, width // 2), dtype=torch.uint8)
    inputs = codes, torch.rand(rows, width // 64), torch.randn(16)
    return both("widening 4-bit weights", four_bits.widen, looked_up, *inputs, dtype=dtype)


def int8_weight(new: Callable[..., Tensor], rows: int, width: int) -> Iterator[Case]:
    """Against the weight that it was made from."""
    weight = new(rows, width).detach()
    weights = Int8Weight.of(weight, is_transposed=False), weight
    for name, operation, x in (
        ("int8 matrix-vector product", torch.nn.functional.linear, new(1, width).detach()),
        ("int8 embedding", torch.nn.functional.embedding, torch.randint(rows, (rows // 16,))),
    ):
        yield Case(name, *(partial(operation, weight=one) for one in weights), [x])


def sampling(new: Callable[..., Tensor], vocabulary: int) -> Case:
    """The tokens that `generate` draws for 32 rows, against transformers' warpers."""
    from oslo.kernels.sampling import sample  # and with it, transformers
    from oslo.kernels.sampling_row import SamplingRow, Warping

    row = SamplingRow(Warping(top_p=0.9), generator=torch.Generator().manual_seed(0))

    def by_warpers(logits: Tensor) -> Tensor:
        scores = logits.float()
        for warper in row.warping.warpers(scores.device):
            scores = warper(None, scores)
        return torch.multinomial(scores.softmax(-1), 1, generator=row.generator)

    ours = partial(sample, rows=[row] * 32, split=VocabularySplit.whole(vocabulary))
    return Case("top-p sampling", ours, by_warpers, [new(32, vocabulary).detach()])


def decoding_step(dtype: torch.dtype, width: int) -> Case:
    """One token through a Llama of one block, over a cache that grows from run to run."""
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": width // 64}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=1024)
    token = torch.ones(1, 1, dtype=torch.long)

    def step_of(model: Any) -> Callable[..., Any]:
        forward = torch.no_grad()(model.eval())
        return partial(forward, cache=forward(token).cache)

    ours, eager = (library.AutoModelForCausalLM.from_config(config, dtype=dtype) for library in (oslo, transformers))
    return Case("decoding step", step_of(ours.fuse()), step_of(eager), [token])


def recurrent(new: Callable[..., Tensor], rows: int, width: int) -> Iterator[Case]:
    """With the heads of Qwen3.5, Kimi Linear and Nemotron-H, against their chunked forms in PyTorch's operations."""
    if not new(1).is_cpu:  # the only device with these kernels
        return
    length, features = min(rows // 16, 4096), max(width // 4, 128) // 128 * 128

    def case(name: str, operation: Callable[..., Any], *inputs: Tensor, **settings: Any) -> Case:
        def output(*inputs: Tensor, is_native: bool) -> Tensor:
            result = operation(*inputs, **settings, is_native=is_native)
            return result[0] if isinstance(result, tuple) else result

        return Case(name, partial(output, is_native=True), partial(output, is_native=False), list(inputs))

    def fractions(*shape: int, sign: int = 1) -> Tensor:
        return (sign * new(*shape).detach().float().sigmoid()).requires_grad_()

    by_head = 1, length, features // 128
    for name, channels in (("delta rule", ()), ("delta rule, decay by channel", (128,))):
        vectors = [new(*by_head, 128) for _ in range(3)]
        yield case(name, delta_rule, *vectors, fractions(*by_head, *channels, sign=-1), fractions(*by_head))
    heads = features // 64
    steps, shared = (fractions(1, length, heads), fractions(heads, sign=-1)), [new(1, length, 1, 128) for _ in range(2)]
    yield case("selective scan", selective_scan, new(1, length, heads, 64), *steps, *shared, new(heads))
    yield case("causal convolution", causal_conv, new(1, length, width), new(width, 4), new(width), activation="silu")
    settings = {"eps": 1e-6, "group_size": 128, "gates_first": False, "activation": "silu"}
    yield case("gated norm", gated_norm, new(length, features), new(length, features), new(128), **settings)


GROUPS = {"element-wise": element_wise, "others": others, "recurrent": recurrent}
