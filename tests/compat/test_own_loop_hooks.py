"""The private names by which oslo follows a user's loop through torch and DeepSpeed."""

import copy
import pickle

import deepspeed
import pytest
import torch
from torch import nn

from oslo.compat import call_stack, tags, torch_private
from oslo.parallel.data.deepspeed_steps import FaithfulSteps


class Noting(tags.Tag):
    def __init__(self):
        self.functions, self.norms = [], []

    def run(self, tensor, function, args, kwargs):
        self.functions.append(function)
        self.norms.append(call_stack.total_norm_being_taken())
        return function(*args, **kwargs)


def with_a_tagged_gradient():
    parameter = nn.Parameter(torch.ones(4))
    parameter.grad = tags.add_tag(torch.ones(4), tag := Noting())
    return parameter, tag


def test_torchs_clipping_measures_tagged_gradients_together_and_shows_its_arguments():
    parameter, tag = with_a_tagged_gradient()
    assert nn.utils.clip_grad_norm_([parameter], 1.0, norm_type=1) == 4
    names = list(map(tags.name_of, tag.functions))
    norm = tag.norms[names.index("_foreach_norm")]
    assert norm.order == 1 and norm.tensors[0] is parameter.grad and "_foreach_mul_" in names


def test_torchs_scaler_looks_for_overflows_with_the_known_function():
    parameter, tag = with_a_tagged_gradient()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.unscale_(torch.optim.SGD([parameter]))
    assert torch_private.OVERFLOW_CHECK in tag.functions


def test_a_tagged_parameter_is_itself_and_copies_as_a_plain_one():
    parameter = nn.Parameter(torch.ones(2))
    assert tags.add_tag(parameter, Noting()) is parameter and isinstance(parameter, nn.Parameter)
    for copied in (copy.deepcopy(parameter), pickle.loads(pickle.dumps(parameter))):
        assert type(copied) is nn.Parameter and not vars(copied) and copied.tolist() == [1, 1]
    tags.remove_tag(parameter)
    assert type(parameter) is nn.Parameter


def test_own_parameters_are_torchs():
    layer = nn.Linear(1, 1, bias=False)
    layer.alias, layer.child = layer.weight, nn.Linear(1, 1)
    assert torch_private.own_parameters(layer) == list(layer.named_parameters(recurse=False))


def test_an_assertion_on_the_device_carries_its_message():
    torch_private.assert_on_device(torch.tensor(True), "planted")
    with pytest.raises(RuntimeError, match="planted"):
        torch_private.assert_on_device(torch.tensor(False), "planted")


def test_deepspeeds_engine_has_the_methods_that_the_mixin_extends():
    extended = {"_configure_distributed_model", "_configure_optimizer", "_do_optimizer_sanity_check"}
    extended |= {"_warn_listed_params_not_kept", "_take_model_step", "save_checkpoint", "load_checkpoint", "forward"}
    methods = {name for name, value in vars(FaithfulSteps).items() if callable(value)}
    assert {name for name in methods if hasattr(deepspeed.DeepSpeedEngine, name)} == extended
    assert hasattr(deepspeed.DeepSpeedEngine, "_keeps_params_in_fp32")
