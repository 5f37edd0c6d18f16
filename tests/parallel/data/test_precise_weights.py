"""What transformers keeps in fp32 in a 16-bit model stays in fp32 under every engine."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import oslo
from oslo.parallel.data.choice import engine_of
from oslo.training import TrainConfig
from tests.support import models
from tests.support.compare import error_from
from tests.support.engines import start_deepspeed
from tests.support.training import refusal_of, slow, write_records, zero

BIAS = "model.layers.1.mlp.gate.moe_statics.e_score_correction_bias"
ROUTER = "model.layers.1.mlp.gate.weight"
BIASES = 7 + torch.arange(16.0)[None] / 256  # bf16 has three values in that range
RATE = 1e-3


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 8, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 16, "num_experts_per_tok": 2}
    config = transformers.Ernie4_5_MoeConfig(vocab_size=models.VOCABULARY, **sizes)
    model = models.randomized(transformers.Ernie4_5_MoeForCausalLM(config))
    model.get_parameter(BIAS).data.copy_(BIASES)
    model.save_pretrained(folder := tmp_path_factory.mktemp("ernie"))
    return folder


def batch():
    return models.labelled("ForCausalLM", 2, side="right")


def stepped(source, settings, folder):
    """Returns the router's weight and bias at the start, after a step, and after a resumed one."""
    model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(source, dtype=torch.bfloat16).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    engine = start_deepspeed(model, torch.optim.SGD(trained, RATE), {**settings, "bf16": {"enabled": True}})

    def read():
        value = engine_of(model).gathered_value
        return [value(model.get_parameter(name)).clone() for name in (ROUTER, BIAS)]

    def step():
        oslo.forward_backward(engine, **batch())
        engine.step()
        return read()

    start = read()
    engine.save_checkpoint(folder)
    after = step()
    engine.load_checkpoint(folder)
    return start, after, step()


@pytest.mark.parametrize(
    "settings",
    [
        zero(2),
        slow(zero(0)),
        slow(zero(1)),
        slow(zero(1) | {"data_types": {"grad_accum_dtype": "fp32"}}),
        slow(zero(2, offload_optimizer={"device": "cpu"})),
        slow(zero(3)),
    ],
    ids=["2", "0", "1", "1 with fp32 gradients", "2 offloaded", "3"],
)
def test_a_router_trains_in_fp32_under_zero_in_bf16(ranks, source, tmp_path, settings):
    plain = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).train()
    plain(**batch()).loss.backward()
    router = plain.get_parameter(ROUTER)
    update = -RATE * router.grad
    assert router.dtype == torch.float32 and update.abs().max() < 1e-4  # which bf16 would mostly round away

    for start, after, resumed in ranks.run(2, stepped, source, settings, tmp_path):
        torch.testing.assert_close(start, [router.detach(), BIASES], rtol=0, atol=0)
        torch.testing.assert_close(after[1], BIASES, rtol=0, atol=0)
        assert (after[0] - start[0] - update).norm() < 0.02 * update.norm()  # the gradient travels in bf16
        torch.testing.assert_close(resumed, after, rtol=0, atol=0)


@pytest.mark.parametrize("stage", [2, slow(3)])
def test_oslo_train_saves_the_biases_as_they_were(ranks, source, tmp_path, stage):
    data = write_records(tmp_path / "data.jsonl")
    settings = {"max_steps": 2, "trainset_rate": 0, "report_to": [], "precision": "bf16", "ds_config": zero(stage)}
    TrainConfig(model=source, data=data, output_dir=tmp_path / "out", **settings).to_file(tmp_path / "run.yaml")
    assert ranks.run(2, refusal_of, ["train", tmp_path / "run.yaml"]) == ["no error"] * 2
    (saved,) = (value for name, value in load_file(tmp_path / "out/model.safetensors").items() if "e_score" in name)
    torch.testing.assert_close(saved, BIASES, rtol=0, atol=0)


@pytest.mark.slow
def test_offloaded_weights_which_deepspeed_would_round_are_refused(ranks, source, tmp_path):
    errors = ranks.run(2, error_from, stepped, source, zero(3, offload_param={"device": "cpu"}), tmp_path)
    assert all("Leave offload_param out" in error for error in errors), errors


def seen_by_the_router(source):
    options = {"fsdp": True, "fsdp_param_dtype": torch.bfloat16}
    model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(source, dtype=torch.float32, **options).train()
    seen = []

    def look(router, args):
        seen.extend([router.weight.dtype, args[0].dtype, router.moe_statics.e_score_correction_bias.clone()])

    model.model.layers[1].mlp.gate.register_forward_pre_hook(look)
    oslo.forward_backward(model, **batch())
    return seen


def test_fsdp_gathers_them_in_fp32(ranks, source):
    for weight_dtype, input_dtype, biases in ranks.run(2, seen_by_the_router, source):
        assert (weight_dtype, input_dtype) == (torch.float32, torch.bfloat16) and torch.equal(biases, BIASES)
