"""Code that oslo does not know, or cannot read, gives plain transformers' answer or is refused on every rank."""

import contextlib
import functools
import inspect
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import parametrizations
from transformers.models.llama import modeling_llama as llama

import oslo
from oslo.compat import source
from tests.support import models
from tests.support.compare import assert_same, backward, check, error_from, gradients
from tests.support.models import Layout

NAME = "LlamaForCausalLM"
TENSOR, STAGES = Layout(2, 1), Layout(1, 2)
pytestmark = pytest.mark.filterwarnings("ignore:Fused modules are using PyTorch")


def step(model):
    return backward(model.train(), models.labelled(NAME)), gradients(model)


def wrapped(holder, name, change):
    """Patches as libraries do, so that the patch has the original's name, module and source."""
    original = getattr(holder, name)

    @functools.wraps(original)
    def patch(*args, **kwargs):
        return change(original(*args, **kwargs), *args)

    return mock.patch.object(holder, name, patch)


def doubled_loss(output, *_):
    output.loss = None if output.loss is None else 2 * output.loss
    return output


def mixed_features(self, x):
    return self.down_proj((self.act_fn(self.gate_proj(x)) * self.up_proj(x)).softmax(-1))


PATCHES = {
    "an MLP that adds its input": lambda: wrapped(llama.LlamaMLP, "forward", lambda y, self, x: y + x),
    "an MLP that mixes its features": lambda: mock.patch.object(llama.LlamaMLP, "forward", mixed_features),
    "attention": lambda: wrapped(llama.LlamaAttention, "forward", lambda y, *_: (y[0].tanh(), y[1])),
    "a helper function": lambda: wrapped(llama, "apply_rotary_pos_emb", lambda y, *_: (y[0].flip(1), y[1])),
    "a norm": lambda: wrapped(llama.LlamaRMSNorm, "forward", lambda y, *_: y + 0.1),
    "an activation": lambda: wrapped(transformers.activations.SiLUActivation, "forward", lambda y, *_: y.roll(1, -1)),
    "a block": lambda: wrapped(llama.LlamaDecoderLayer, "forward", lambda y, *_: 0.5 * y),
    "the head's loss": lambda: wrapped(llama.LlamaForCausalLM, "forward", doubled_loss),
}


def patched_step(name, layout, patch, fused=False):
    with PATCHES[patch](), warnings.catch_warnings(action="ignore"):
        model = models.sharded(name, layout, fused)
        tokens = model.eval().generate(**models.tokens(side="left"), max_new_tokens=2, do_sample=False)
        return step(model), tokens


@pytest.mark.parametrize("patch", [*PATCHES, "every linear layer"])
def test_a_patched_class_is_run_by_a_fused_model(patch):
    every_layer = wrapped(nn.Linear, "forward", lambda y, *_: y.tanh())
    with PATCHES[patch]() if patch in PATCHES else every_layer:
        ours, theirs = models.drop_in(NAME).fuse(), models.plain(NAME)
        assert_same([step(ours)], step(theirs))
        prompts = models.tokens(side="left") | {"max_new_tokens": 3, "output_logits": True}
        made = [model.eval().generate(**prompts, return_dict_in_generate=True).logits for model in (ours, theirs)]
        assert_same(made[:1], made[1])


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("patch", PATCHES)
def test_and_by_tensor_ranks(ranks, patch):
    check(ranks, TENSOR, patched_step, NAME, patch, fused=True)


def test_a_patch_after_fusing_is_refused_until_the_model_is_fused_again():
    model = models.drop_in(NAME).fuse()
    with PATCHES["an MLP that adds its input"]():
        with pytest.raises(RuntimeError, match=r"LlamaMLP\.forward was patched after the model was fused"):
            step(model)
        assert_same([step(model.unfuse().fuse())], step(models.plain(NAME)))


class OwnLayer(nn.Linear):
    def forward(self, x):
        return super().forward(x).flip(-1)


def with_own_layer(mlp):
    mlp.up_proj.__class__ = OwnLayer


def with_hook(mlp):
    mlp.up_proj.register_forward_hook(lambda layer, args, y: y - y.mean(-1, keepdim=True))


def with_own_forward(mlp):
    mlp.forward = functools.partial(mixed_features, mlp)


def with_weight_norm(mlp):
    parametrizations.weight_norm(mlp.down_proj)


def edited_step(name, layout, edit):
    model = models.plain(name)
    edit(model.model.layers[1].mlp)
    if layout:
        with pytest.warns(match="Tensor ranks do not divide the heads or features of mlp"):
            oslo.parallelize(model, **layout.arguments)
    return step(model)


@pytest.mark.parametrize("edit", [with_own_layer, with_hook, with_own_forward, with_weight_norm])
def test_an_edited_branch_is_not_divided_by_features(ranks, edit):
    check(ranks, TENSOR, edited_step, NAME, edit)


def patch_an_mlp(model):
    with PATCHES["an MLP that adds its input"]():
        step(model)


def patch_the_loss(model):
    with PATCHES["the head's loss"]():
        step(model)


def add_a_parameter_on_one_stage(model):
    if model.mpu.is_pipeline_last_stage():
        with_weight_norm(model.model.layers[-1].mlp)
    step(model)


def error_after_sharding(mistake, layout):
    return error_from(mistake, models.sharded(NAME, layout))


@pytest.mark.parametrize(
    ("mistake", "layout", "message"),
    [
        (patch_an_mlp, TENSOR, "LlamaMLP.forward was patched after the model was sharded"),
        (patch_the_loss, STAGES, "forward was patched after the model was sharded"),
        (add_a_parameter_on_one_stage, Layout(2, 2), "was added after the model was sharded"),
    ],
)
def test_a_change_after_sharding_is_refused(ranks, mistake, layout, message):
    errors = ranks.run(layout.size, error_after_sharding, mistake, layout)
    assert all(message in error for error in errors), errors


@pytest.mark.parametrize("patch", ["a block", "the head's loss"])
def test_stages_refuse_a_patch_around_their_boundaries(patch):
    with PATCHES[patch](), pytest.raises(ValueError, match="forward is patched"):
        oslo.parallelize(models.plain(NAME), pipeline_parallel_size=2)


@contextlib.contextmanager
def without_source():
    source._parsed.cache_clear()
    try:
        with mock.patch.object(inspect, "getsource", side_effect=OSError("could not get source code")):
            yield
    finally:
        source._parsed.cache_clear()


def sourceless_step(name, layout, fused=False):
    with without_source(), warnings.catch_warnings(action="ignore"):
        return step(models.sharded(name, layout, fused))


@pytest.mark.parametrize("name", [NAME, "GPTNeoForCausalLM"])
def test_without_source_tensor_ranks_and_kernels_give_the_reference(ranks, name):
    check(ranks, TENSOR, sourceless_step, name, fused=True)


def test_without_source_stages_are_refused(ranks):
    errors = ranks.run(2, error_from, sourceless_step, NAME, STAGES)
    assert all("need the source of LlamaForCausalLM.forward" in error for error in errors), errors


def loss_from_the_weight(model, input_ids, labels, **inputs):
    """As a fused loss does. Labels beyond this rank's tokens are clamped, as a kernel would not notice them."""
    logits = F.linear(model.model(input_ids, **inputs).last_hidden_state, model.lm_head.weight)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten().clamp(max=logits.shape[-1] - 1))


def with_trls_head(model):
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model)
    with torch.no_grad():
        model(**models.labelled(NAME), fused_lm_head=True)


def in_the_loop(model):
    loss_from_the_weight(model, **models.labelled(NAME)).backward()


def in_a_subclass(model):
    model.__class__ = type("Own", (type(model),), {"forward": loss_from_the_weight})
    with torch.no_grad():
        model(**models.labelled(NAME))


def with_other_batches(model):
    model.model(**models.tokens(seed=dist.get_rank()))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (with_trls_head, "such as lm_head.weight"),
        (in_the_loop, "such as lm_head.weight"),
        (in_a_subclass, "such as lm_head.weight"),
        (with_other_batches, "given different batches"),
    ],
)
def test_computing_with_a_slice_is_refused(ranks, mistake, message):
    errors = ranks.run(2, error_after_sharding, mistake, TENSOR)
    assert all(message in error for error in errors), errors


PRODUCTS = [
    lambda model, hidden, kept: hidden @ model.lm_head.weight.T,
    lambda model, hidden, kept: hidden @ kept.T,
    lambda model, hidden, kept: F.linear(hidden, model.get_output_embeddings().weight.data.float()),
    lambda model, hidden, kept: torch.einsum("blh,vh->blv", hidden, F.normalize(model.model.embed_tokens.weight)),
    lambda model, hidden, kept: model.model.embed_tokens.weight[torch.tensor([3, 4])],
    lambda model, hidden, kept: hidden.matmul(model.model.layers[0].mlp.up_proj.weight.t()),
    lambda model, hidden, kept: hidden @ model.get_parameter("model.layers.1.mlp.up_proj.weight").T,
    lambda model, hidden, kept: hidden @ model.state_dict()["lm_head.weight"].T,
]


def products_without_a_graph(name, layout, fused=False):
    """Then a step and some tokens, since a weight that has been looked at must go on working."""
    model = models.sharded(name, layout, fused)
    kept, errors = model.lm_head.weight, []
    with torch.no_grad():
        kept.mul_(0.5)
        for product in PRODUCTS:
            hidden = model(**models.tokens(2), output_hidden_states=True).hidden_states[-1]
            errors.append(error_from(product, model, hidden, kept))
    assert all(("holds only a slice" if layout else "no error") in error for error in errors), errors
    assert kept is dict(model.named_parameters())["lm_head.weight"]

    with warnings.catch_warnings(action="error"):  # as a kernel's fallback would give
        results = step(model)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return results, model.eval().generate(**models.tokens(2, side="left"), max_new_tokens=2, do_sample=False)


def test_a_product_with_a_slice_is_refused_without_a_graph_too(ranks):
    check(ranks, TENSOR, products_without_a_graph, NAME, fused=True)


def products_after_zero_3(name, layout, fused=False):
    """ZeRO 3 puts a function of its own in place of `F.linear`, for the rest of the process."""
    from deepspeed.runtime.zero.linear import zero3_linear_wrap

    with mock.patch.object(F, "linear", zero3_linear_wrap):
        return products_without_a_graph(name, layout, fused)


@pytest.mark.parametrize("fused", [False, True])
def test_so_it_is_through_deepspeeds_linear_function(ranks, fused):
    check(ranks, TENSOR, products_after_zero_3, NAME, fused=fused)


def calling_the_parts(name, layout):
    model = models.sharded(name, layout).train()
    logits = model.lm_head(model.model(**models.tokens(side="right")).last_hidden_state)
    logits.square().mean().backward()
    return logits.detach(), gradients(model)


def test_calling_the_base_model_and_then_the_head_is_right(ranks):
    check(ranks, TENSOR, calling_the_parts, NAME)


def gradient_penalty(model):
    embeds = torch.randn(2, 5, 36, generator=torch.Generator().manual_seed(0), requires_grad=True)
    loss = model.train()(inputs_embeds=embeds, labels=torch.ones(2, 5, dtype=torch.long)).loss
    torch.autograd.grad(loss, embeds, create_graph=True)


@pytest.mark.parametrize("classes", [None, [oslo.LlamaMLP], [oslo.LlamaRMSNorm], [oslo.LlamaAttention]])
def test_a_fused_model_refuses_a_second_derivative(classes):
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient_penalty(models.drop_in(NAME).fuse(classes))


def test_so_do_tensor_ranks(ranks):
    errors = ranks.run(2, error_after_sharding, gradient_penalty, TENSOR)
    assert all("no second derivative" in error for error in errors), errors


def trace(model):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(model.eval(), models.tokens()["input_ids"], strict=False)


@pytest.mark.parametrize("has_gradients", [True, False])
@pytest.mark.parametrize("classes", [None, [oslo.LlamaMLP]])
def test_tracing_a_fused_model_is_refused(classes, has_gradients):
    with torch.set_grad_enabled(has_gradients), pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        trace(models.drop_in(NAME).fuse(classes))


def test_so_is_tracing_a_sharded_one(ranks):
    errors = ranks.run(2, error_after_sharding, trace, TENSOR)
    assert all("torch.jit.trace cannot record" in error for error in errors), errors
