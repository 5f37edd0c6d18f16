"""LoRA on stacked experts (peft's `target_parameters`) against stock peft on plain transformers."""

from unittest import mock

import peft
import pytest
import torch

import oslo
from oslo.fusion import experts
from tests.adapters.test_adapters import answers, lora, train
from tests.fusion import families
from tests.support.compare import assert_same, error_from

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAME = "ForCausalLM"
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ALL = {"target_modules": ["q_proj"], "target_parameters": [*STACKS["target_parameters"], "mlp.gate.weight"]}


def base(model_type):
    """With three experts, so that one of two ranks holds a single one. gpt_oss stores them transposed."""
    model = families.plain(model_type, num_local_experts=3)
    model.config.output_router_logits = False
    return model


def stock_run(model_type, targets, folder):
    torch.manual_seed(0)
    model = peft.get_peft_model(base(model_type), lora(**targets))
    model.save_pretrained(folder)
    return model, [train(model, NAME, is_oslo=False), answers(model)]


def test_fused_experts_multiply_by_the_two_matrices_and_never_build_the_update(tmp_path):
    _, expected = stock_run("qwen3_moe", ALL, tmp_path)
    model = oslo.load_peft_model(families.twin(base("qwen3_moe")).fuse(), tmp_path, is_trainable=True)
    with mock.patch.object(experts, "grouped_linear", wraps=experts.grouped_linear) as product:
        figures = train(model, NAME, is_oslo=False)
    assert_same([[figures, answers(model)]], expected)
    assert product.call_count == 2 * 2 * 2 * 3  # steps, blocks and layers; and the base, A and B

    with model.disable_adapter():
        assert_same([answers(model)], answers(base("qwen3_moe")))
    model.get_base_model().unfuse()
    assert_same([answers(model)], expected[1])
    model.get_base_model().fuse()
    assert_same([answers(model.unload())], answers(base("qwen3_moe")))


def sharded_run(model_type, sizes, fused, folder):
    model = oslo.parallelize(base(model_type), micro_batch_size=7, timeout=120, **sizes)
    model = oslo.load_peft_model(model.fuse() if fused else model, folder, is_trainable=True)
    results = [train(model, NAME, is_oslo=True), answers(model)]
    model.save_pretrained(folder / "trained")
    return results, answers(model if sizes.get("fsdp") else model.merge_and_unload())


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize(
    ("model_type", "targets", "sizes"),
    [
        ("gpt_oss", STACKS, {"tensor_parallel_size": 2}),
        ("mixtral", ALL, {"expert_parallel_size": 2}),
        pytest.param("mixtral", ALL, {"tensor_parallel_size": 2, "sequence_parallel": True}, marks=pytest.mark.slow),
        pytest.param("mixtral", STACKS, {"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("mixtral", ALL, {"expert_parallel_size": 2, "fsdp": True}, marks=pytest.mark.slow),
        pytest.param("mixtral", {"target_modules": "all-linear"}, {"fsdp": True}, marks=pytest.mark.slow),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_a_sharded_adapter_trains_saves_and_merges_as_stock_peft(ranks, tmp_path, model_type, targets, sizes, fused):
    stock, expected = stock_run(model_type, targets, tmp_path)
    results, merged = zip(*ranks.run(2, sharded_run, model_type, sizes, fused, tmp_path), strict=True)
    assert_same(results, expected)
    assert_same(merged, expected[1])
    saved = peft.load_peft_weights(str(tmp_path / "trained"), "cpu")
    torch.testing.assert_close(saved, peft.get_peft_model_state_dict(stock), rtol=1e-5, atol=1e-5)


def fresh_adapter(sizes):
    model = oslo.parallelize(families.plain("mixtral", num_local_experts=4), timeout=120, **sizes)
    torch.manual_seed(0)
    return oslo.get_peft_model(model, lora(**STACKS)).gather_adapter()


def test_a_fresh_adapter_is_the_same_at_every_layout(ranks):
    both_axes, *_ = ranks.run(4, fresh_adapter, {"tensor_parallel_size": 2, "expert_parallel_size": 2})
    stages, *_ = ranks.run(2, fresh_adapter, {"pipeline_parallel_size": 2})
    assert len(stages) == 8
    torch.testing.assert_close(both_axes, stages, rtol=0, atol=0)


def adapt_a_layers_weight():
    model = oslo.parallelize(base("mixtral"), tensor_parallel_size=2, timeout=120)
    return error_from(oslo.get_peft_model, model, lora(target_modules=[], target_parameters=["q_proj.weight"]))


def test_the_weight_of_a_divided_layer_is_refused(ranks):
    assert all("target_parameters" in str(error) for error in ranks.run(2, adapt_a_layers_weight))
