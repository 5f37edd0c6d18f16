"""Quantizing while loading, and checkpoints that are stored quantized."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import oslo
from oslo.quantization import convert
from oslo.quantization.layer import quantized_layers
from tests.quantization.support import answers, load, settings, stock
from tests.support import models
from tests.support.compare import assert_same, error_from
from tests.support.models import Layout


def loaded(folder, layout, kind, **options):
    model = load(folder, layout, kind, **options)
    return len(quantized_layers(model)), answers(model)


@pytest.mark.parametrize(
    ("checkpoint", "kind", "storage"),
    [
        ("blocks", "nf4-double", "uint8"),
        pytest.param("odd", "fp4", "uint8", marks=pytest.mark.slow),
        ("conv1d", "nf4", "bfloat16"),
        pytest.param("conv1d", "int8", "uint8", marks=pytest.mark.slow),
        pytest.param("odd", "nf4-double", "uint8", marks=pytest.mark.slow),
    ],
)
def test_a_bitsandbytes_checkpoint_loads_by_slices(ranks, checkpoints, tmp_path, checkpoint, kind, storage):
    config = settings(kind, bnb_4bit_quant_storage=storage)
    stock(checkpoints[checkpoint], None, quantization_config=config).save_pretrained(tmp_path)
    counts, results = zip(*ranks.run(4, loaded, tmp_path, Layout(2, 1, 2), None, fsdp=True), strict=True)
    assert all(counts)
    assert_same(results, answers(stock(checkpoints[checkpoint], kind)))


def weights_in_chunks(folder, kind, dtype):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convert, "_CHUNK", 1)
        model = load(folder, Layout(2, 1), kind, dtype=dtype)
    return [(layer.packing.shard, layer.weight + 0, layer.weight_codes.nbytes) for layer in quantized_layers(model)]


def test_slices_of_a_16_bit_model_have_exactly_bitsandbytes_values(ranks, checkpoints):
    from bitsandbytes.functional import dequantize_4bit

    reference = stock(checkpoints["blocks"], "nf4-double", dtype=torch.bfloat16)
    for layers in ranks.run(2, weights_in_chunks, checkpoints["blocks"], "nf4-double", torch.bfloat16):
        assert len(layers) == 14
        for shard, value, size in layers:
            packed = reference.get_parameter(shard.name)
            whole = dequantize_4bit(packed.data, packed.quant_state)
            assert torch.equal(value, shard.take(whole, torch.empty_like(value)))
            # Only the cut through down_proj's middle block costs more than half a byte a value.
            assert size == (128 * 128 if "down_proj" in shard.name else value.numel()) // 2


def by_other_routes(folder, layout):
    in_memory = stock(folder, None)
    oslo.parallelize(in_memory, quantization_config=settings(), **layout.arguments)
    config = transformers.AutoConfig.from_pretrained(folder)
    new = oslo.AutoModelForCausalLM.from_config_with_parallel(
        config, quantization_config=settings(), seed=0, **layout.arguments
    )
    return len(quantized_layers(new)), answers(in_memory), answers(new)


def test_a_model_in_memory_or_from_a_config_is_quantized_alike(ranks, checkpoints):
    ((count, _, alone),) = ranks.run(1, by_other_routes, checkpoints["odd"], Layout(1, 1))
    _, in_memory, new = zip(*ranks.run(4, by_other_routes, checkpoints["odd"], Layout(2, 2)), strict=True)
    assert count == 28
    assert_same(in_memory, answers(stock(checkpoints["odd"])))
    assert_same(new, alone)


def write_fp8(source, folder, block):
    """As DeepSeek publishes them: a block at the edge is smaller. Writes the values that it stands for too."""
    for name in ("fp8", "widened"):
        shutil.copytree(source, folder / name)
    stored, widened = load_file(source / "model.safetensors"), {}
    for name, weight in list(stored.items()):
        widened[name] = weight
        if name.endswith("_proj.weight"):
            tiles = [row.split(block[1], 1) for row in weight.split(block[0])]
            factors = torch.tensor([[tile.abs().max() / 448 for tile in row] for row in tiles])
            spread = torch.kron(factors, torch.ones(block))[: weight.shape[0], : weight.shape[1]]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = factors
            widened[name] = stored[name].float() * spread
    save_file(stored, folder / "fp8/model.safetensors", {"format": "pt"})
    save_file(widened, folder / "widened/model.safetensors", {"format": "pt"})
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    set_quantization(folder / "fp8", quantization)


def set_quantization(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def test_block_scaled_fp8_is_widened_and_may_then_be_quantized(ranks, checkpoints, tmp_path):
    write_fp8(checkpoints["odd"], tmp_path, [16, 8])
    for kind in (None, "nf4"):
        counts, results = zip(*ranks.run(4, loaded, tmp_path / "fp8", Layout(2, 2), kind), strict=True)
        assert all(counts) == bool(kind)
        assert_same(results, answers(stock(tmp_path / "widened", kind)))


def saved_in_bf16(folder, target):
    load(folder, Layout(2, 1), None, dtype=torch.bfloat16).save_pretrained(target)


def test_fp8_experts_are_what_transformers_dequantizes(ranks, tmp_path):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(vocab_size=101, num_hidden_layers=1, num_experts=8, dtype="bfloat16", **sizes)
    models.randomized(transformers.Qwen3MoeForCausalLM(config)).save_pretrained(tmp_path / "source")
    write_fp8(tmp_path / "source", tmp_path, [8, 8])
    ranks.run(2, saved_in_bf16, tmp_path / "fp8", tmp_path / "saved")
    dequantizing = transformers.FineGrainedFP8Config(dequantize=True)
    expected = stock(tmp_path / "fp8", None, dtype=torch.bfloat16, quantization_config=dequantizing).state_dict()
    saved = stock(tmp_path / "saved", None)
    assert not hasattr(saved.config, "quantization_config")
    torch.testing.assert_close(saved.state_dict(), expected, rtol=0, atol=0)


def loading_error(folder, layout, **options):
    return error_from(load, folder, layout, None, **options)


def test_damaged_quantized_checkpoints_are_refused_by_the_missing_entry(ranks, checkpoints, tmp_path):
    write_fp8(checkpoints["odd"], tmp_path, [16, 8])
    stock(checkpoints["odd"]).save_pretrained(tmp_path / "nf4")
    for name, suffix in (("fp8", "_scale_inv"), ("nf4", ".absmax")):
        key = f"model.layers.3.mlp.up_proj.weight{suffix}"
        tensors = {own: value.clone() for own, value in load_file(tmp_path / name / "model.safetensors").items()}
        del tensors[key]
        save_file(tensors, tmp_path / name / "model.safetensors", {"format": "pt"})
        assert all(f"it has no {key}" in error for error in ranks.run(2, loading_error, tmp_path / name, Layout(1, 2)))
    (error,) = ranks.run(1, loading_error, tmp_path / "nf4", Layout(1, 1), quantization_config=settings("int8"))
    assert "quantized with nf4 already" in error


def test_settings_that_cannot_be_honoured_are_refused(ranks, checkpoints):
    for config, cause in [
        (settings(llm_int8_skip_modules=["q_proj"]), "Add 'lm_head' to llm_int8_skip_modules"),
        (settings("nf3"), 'must be "nf4" or "fp4"'),
        (settings("int8", llm_int8_has_fp16_weight=True), "llm_int8_has_fp16_weight"),
        (transformers.BitsAndBytesConfig(), "needs load_in_4bit=True"),
        ({"load_in_4bit": True, "bnb_4bit_type": "nf4"}, "'bnb_4bit_type', which is no setting"),
        ("nf4", "must be a BitsAndBytesConfig"),
    ]:
        errors = ranks.run(2, loading_error, checkpoints["odd"], Layout(1, 2), quantization_config=config)
        assert all(cause in error for error in errors), errors


def register_rounding():
    """A method of another library's, which rounds the blocks' matrices to sixteenths."""

    @register_quantization_config("sixteenths")
    class Config(QuantizationConfigMixin):
        def __init__(self, **_):
            self.quant_method = "sixteenths"

    @register_quantizer("sixteenths")
    class Quantizer(HfQuantizer):
        is_trainable = True

        def is_serializable(self):
            return True

        def _process_model_after_weight_loading(self, model, **_):
            for parameter in model.model.layers.parameters():
                parameter.data = (parameter.data * 16).round() / 16
            return model


def with_another_method(folder):
    register_rounding()
    return (
        answers(load(folder, Layout(1, 1, 2), None).fuse()),
        answers(stock(folder, None)),
        [loading_error(folder, Layout(2, 1)), loading_error(folder, Layout(1, 1, 2), fsdp=True)],
    )


def test_another_method_works_on_replicas_and_is_refused_by_name_when_sharded(ranks, checkpoints, tmp_path):
    shutil.copytree(checkpoints["odd"], tmp_path, dirs_exist_ok=True)
    set_quantization(tmp_path, {"quant_method": "sixteenths"})
    for result, expected, errors in ranks.run(2, with_another_method, tmp_path):
        assert_same([result], expected)
        assert not torch.allclose(result[0], answers(stock(checkpoints["odd"], None))[0], atol=1e-2)
        assert all("cannot shard a model that is quantized with sixteenths" in error for error in errors)
