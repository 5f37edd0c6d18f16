import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import oslo
from oslo.kernels import native
from tests.support import models
from tests.support.compare import assert_same, backward, gradients
from tests.support.kernels import forget_kernels
from tests.support.models import LANGUAGE_MODELS, drop_in

NAME = "GPT2LMHeadModel"
families = pytest.mark.parametrize("name", LANGUAGE_MODELS)


def step(model, name=NAME):
    model.zero_grad()
    return backward(model, models.labelled(name)), gradients(model)


@families
def test_fusing_keeps_the_parameters_and_unfusing_restores_the_model(launches, name):
    model = drop_in(name)
    parameters, keys, classes = list(model.parameters()), list(model.state_dict()), list(map(type, model.modules()))

    assert model.fuse().fuse() is model
    assert list(map(id, model.parameters())) == list(map(id, parameters)) and list(model.state_dict()) == keys
    assert_same([step(model, name)], step(models.plain(name), name))
    assert launches

    launches.clear()
    assert model.unfuse() is model and list(map(type, model.modules())) == classes
    assert_same([step(model, name)], step(models.plain(name), name), tolerance=0)
    assert not launches


@pytest.mark.parametrize(
    ("cls", "kernels"),
    [
        (oslo.GPT2MLP, {"activation", "dropout"}),
        (oslo.GPT2Attention, {"attention", "dropout"}),
        (nn.LayerNorm, {"norm"}),
        (oslo.GPT2Block, {"activation", "attention", "dropout", "norm"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_list_of_classes_fuses_only_those(launches, cls, kernels):
    assert_same([step(drop_in(NAME).fuse([cls]))], step(models.plain(NAME)))
    assert {kernel.rpartition("_")[0] for kernel in launches if kernel != "matmul"} == kernels


def test_a_class_that_the_model_lacks_is_refused():
    with pytest.raises(ValueError, match=r"no LlamaMLP to fuse.*GPT2MLP"):
        drop_in(NAME).fuse([oslo.LlamaMLP])


def test_training_builds_no_logits_unless_asked():
    model, batch = drop_in(NAME).fuse(), models.labelled(NAME)
    expected = models.plain(NAME)(**batch).logits
    assert model(**batch).logits is None
    torch.testing.assert_close(model(**batch, output_logits=True).logits, expected)
    torch.testing.assert_close(model.eval()(**batch).logits, expected)


def doubled(module, inputs, output):
    return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output


@pytest.mark.sampled(every=2)
@pytest.mark.filterwarnings("ignore:Fused modules are using PyTorch")
@pytest.mark.parametrize("name", [NAME, "LlamaForCausalLM"])
def test_a_hook_on_any_module_takes_effect(name):
    paths = [path for path, _ in models.plain(name).named_modules() if ".1." in f"{path}." or path == "lm_head"]
    for path in paths:
        ours, theirs = drop_in(name).fuse(), models.plain(name)
        for model in (ours, theirs):
            model.get_submodule(path).register_forward_hook(doubled)
        assert_same([step(ours, name)], step(theirs, name), where=path)


class Adapted(nn.Module):
    """Wraps a layer as an adapter library does, and shows its weight."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    weight = property(lambda self: self.layer.weight)
    bias = property(lambda self: self.layer.bias)

    def forward(self, x):
        return self.layer(x).tanh()


@pytest.mark.filterwarnings("ignore:Fused modules are using PyTorch")
@pytest.mark.parametrize("name", [NAME, "LlamaForCausalLM"])
def test_a_layer_wrapped_after_fusing_is_called(name):
    for path, layer in models.plain(name).named_modules():
        if (".1." in path or path == "lm_head") and getattr(layer, "weight", torch.empty(0)).ndim == 2:
            ours, theirs = drop_in(name).fuse(), models.plain(name)
            for model in (ours, theirs):
                model.set_submodule(path, Adapted(model.get_submodule(path)))
            assert_same([step(ours, name)], step(theirs, name), where=path)


@families
def test_without_native_code_fusing_warns_once_and_gives_the_same_answer(name):
    forget_kernels()
    with mock.patch.object(native, "library", lambda device: None), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = step(drop_in(name).fuse(), name)
    forget_kernels()
    assert ["CPP_AVAILABLE=1" in str(warning.message) for warning in caught] == [True]
    assert_same([result], step(models.plain(name), name))
