"""LoRA inside a fused block's products, against stock peft."""

from unittest import mock

import peft
import pytest
import torch

import oslo
from tests.adapters.test_adapters import lora
from tests.fusion import families
from tests.fusion.test_fuse import doubled
from tests.support.compare import assert_same


def pair(model_type, **options):
    adapted = []
    for model in families.pair(model_type):
        torch.manual_seed(0)
        adapted.append(oslo.get_peft_model(model, lora(**options)))
    return adapted


@pytest.mark.parametrize(
    ("model_type", "targets"), [("qwen3", ["q_proj", "v_proj", "up_proj", "down_proj"]), ("gpt_neox", "all-linear")]
)
def test_adapters_join_their_layers_products_without_a_call_of_pefts_wrapper(model_type, targets):
    ours, theirs = pair(model_type, target_modules=targets, rank_pattern={"v_proj|dense": 5})
    expected = families.step(theirs)
    never_called = mock.patch.object(peft.tuners.lora.Linear, "forward", side_effect=AssertionError)
    with never_called, mock.patch("oslo.modeling.mixin.refuse_late_patch"):
        assert_same([families.step(ours)], expected)


def test_an_adapters_dropout_applies_in_training_only():
    ours, theirs = pair("qwen3", lora_dropout=1.0)
    for is_training in (True, False):
        assert_same([families.step(ours.train(is_training))], families.step(theirs.train(is_training)))


def test_a_hook_on_an_adapters_matrix_takes_effect():
    ours, theirs = pair("qwen3")
    for model in (ours, theirs):
        model.get_base_model().model.layers[0].self_attn.k_proj.lora_B["default"].register_forward_hook(doubled)
    assert_same([families.step(ours)], families.step(theirs))


def test_fp32_adapters_of_a_bf16_model_get_gradients_about_as_close_to_the_truth_as_stock_pefts():
    def flat_gradient(model, dtype):
        for parameter in model.parameters():
            parameter.data = parameter.data if parameter.requires_grad else parameter.data.to(dtype)
        families.step(model)
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])

    ours, theirs = pair("qwen3")
    truth = flat_gradient(theirs, torch.float32)
    fused, stock = (flat_gradient(model, torch.bfloat16) for model in (ours, theirs))
    assert fused.dtype == torch.float32 and (fused - truth).norm() < 2 * (stock - truth).norm()
