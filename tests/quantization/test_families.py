"""The families' own layers and stored names, in the forms in which they are published."""

import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file

import oslo
from oslo.compat.transformers_private import auto_model_class
from oslo.families import tiny
from oslo.quantization.convert import quantized_weights
from oslo.verification.low_precision import write_low_precision
from oslo.verification.published import CHECKPOINTS
from tests.quantization.support import lora, with_stock_adapter
from tests.quantization.test_qlora import adapter_gradients
from tests.support.compare import assert_same, backward


def auto_class(library, config):
    has_tower = auto_model_class(transformers.AutoModelForImageTextToText, config) is not None
    return library.AutoModelForImageTextToText if has_tower else library.AutoModelForCausalLM


def adapter():
    return lora(target_modules=r".*(model|backbone)\.layers\.\d+\.(self_attn|mixer)\.(q|q_a|q_b|o|o_b|in)_proj")


def with_lora(folder, batch, saved):
    auto = auto_class(oslo, transformers.AutoConfig.from_pretrained(folder))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(are widened|start at random|are not used)")
        model = auto.from_pretrained_with_parallel(folder, tensor_parallel_size=2)
        model.save_pretrained(saved)
        model = oslo.get_peft_model(model.fuse(), adapter())
    names = quantized_weights(model.get_base_model())
    return model.gather_adapter(), names, [backward(model.train(), batch), adapter_gradients(model)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("deepseek-ai/DeepSeek-V4-Flash", "fp8-ue8m0"),
        ("moonshotai/Kimi-K2.5", "int4"),
        ("mistralai/Mistral-Small-4-119B-2603", "fp8-tensor"),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "modelopt-nvfp4"),
        ("Qwen/Qwen3.5-35B-A3B", "fp8"),
        ("Qwen/Qwen3-VL-30B-A3B-Instruct", "fp8"),
        ("zai-org/GLM-5", "fp8"),
    ],
)
def test_a_family_is_saved_widened_and_takes_lora_as_stored(ranks, tmp_path, name, form):
    config = CHECKPOINTS[name].config()
    auto = auto_class(transformers, config)
    cls = auto_model_class(auto, config)
    model = tiny.random_model(cls, tiny.tiny_config(cls, config))
    write_low_precision(model, tmp_path / "published", form, tmp_path / "widened", block=(16, 16))
    batch = tiny.labelled_batch(model)
    starts, names, results = zip(
        *ranks.run(2, with_lora, tmp_path / "published", batch, tmp_path / "saved"), strict=True
    )

    assert any(".experts." in name for name in names[0])
    saved, widened = (load_file(tmp_path / one / "model.safetensors") for one in ("saved", "widened"))
    torch.testing.assert_close(saved, widened, rtol=0, atol=0)
    assert "quantization_config" not in (tmp_path / "saved/config.json").read_text()
    reference = with_stock_adapter(auto.from_pretrained(tmp_path / "widened"), starts[0], adapter()).train()
    assert_same(results, [backward(reference, batch), adapter_gradients(reference)])
