from contextlib import contextmanager

import pytest
import torch

from oslo.checkpoint import vendors
from oslo.checkpoint.reader import Reader
from tests.checkpoint.vendors import formats
from tests.checkpoint.vendors.formats import BAICHUAN2_7B, BAICHUAN2_13B, CHATGLM2, FORMATS, INTERNLM, INTERNLM2, MOSS


@pytest.mark.parametrize("name", FORMATS)
def test_a_packed_model_comes_back_with_the_same_logits(name, tmp_path):
    stored = FORMATS[name].stored
    original = formats.random_model(FORMATS[name].native or vendors.native_config(stored))
    reader = formats.saved(FORMATS[name].pack(original.state_dict()), tmp_path / "model.safetensors")

    config, reader = vendors.native_config(stored), vendors.native_reader(stored, reader)
    loaded = type(original)(config).eval()
    loaded.load_state_dict(formats.read_all(reader))

    assert config.architectures == [type(original).__name__]
    assert "auto_map" not in config.to_dict()
    assert reader.shapes == {name: value.shape for name, value in original.state_dict().items()}
    assert torch.equal(loaded(formats.token_ids()).logits, original(formats.token_ids()).logits)


@pytest.fixture(scope="module")
def internlm2_state():
    return formats.random_model(FORMATS["internlm2"].native).state_dict()


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_any_slice_of_a_packed_layer_is_that_of_the_native_layer(file, internlm2_state, tmp_path):
    reader = vendors.native_reader(INTERNLM2, formats.saved(formats.as_internlm2(internlm2_state), tmp_path / file))
    rows = [slice(None), slice(5, 13), slice(20, 30), slice(7, 7), slice(-3, None), slice(1, 99, 3)]
    for name in (f"model.layers.1.self_attn.{layer}_proj.{kind}" for layer in "qkv" for kind in ("weight", "bias")):
        whole = internlm2_state[name]
        blocks = [(span, slice(3, 11))[: whole.ndim] for span in rows]
        with reader.open(name) as tensor:
            for index in (..., (), *rows, *blocks):
                assert torch.equal(tensor[index], whole[index]), (name, index)
        assert torch.equal(torch.cat(list(reader.blocks_of_rows(name))), whole)


def test_only_the_rows_asked_for_are_read():
    asked = []

    class Watched(Reader):
        @contextmanager
        def open(self, name):
            yield self

        def __getitem__(self, index):
            asked.append(index)
            return torch.zeros(80, 48)[index]

    inner = Watched([])
    inner.shapes["model.layers.0.attention.wqkv.weight"] = (80, 48)
    inner.dtypes = dict.fromkeys(inner.shapes, torch.float32)
    with vendors.native_reader(INTERNLM2, inner).open("model.layers.0.self_attn.k_proj.weight") as tensor:
        tensor[6:10]
    assert asked == [(slice(30, 32),), (slice(64, 66),)]


def test_the_dtype_is_that_of_the_weights_and_not_of_a_buffer(tmp_path):
    state = formats.as_chatglm2(formats.random_model(FORMATS["chatglm2"].native).half().state_dict())
    reader = formats.saved(state, tmp_path / "pytorch_model.bin")
    assert (reader.dtype(), vendors.native_reader(CHATGLM2, reader).dtype()) == (torch.float32, torch.float16)
    assert vendors.native_config(CHATGLM2 | {"torch_dtype": "float16"}).dtype == torch.float16


def test_an_unknown_tensor_stays_visible(internlm2_state, tmp_path):
    state = formats.as_internlm2(internlm2_state) | {"v_head.weight": torch.ones(1, 48)}
    reader = vendors.native_reader(INTERNLM2, formats.saved(state, tmp_path / "model.safetensors"))
    assert reader.shapes.keys() - internlm2_state.keys() == {"v_head.weight"}


def test_a_packed_layer_that_contradicts_the_config_is_refused(internlm2_state, tmp_path):
    reader = formats.saved(formats.as_internlm2(internlm2_state), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"wqkv.* need 64 rows"):
        vendors.native_reader(INTERNLM2 | {"num_key_value_heads": 1}, reader)


def test_what_needs_no_translation_is_left_alone(internlm2_state, tmp_path):
    reader = formats.saved(internlm2_state, tmp_path / "model.safetensors")
    for stored in ({"model_type": "llama"}, {}):
        assert vendors.native_config(stored) is None
        assert vendors.native_reader(stored, reader) is reader
    assert vendors.native_reader(INTERNLM, reader) is reader
    assert vendors.model_class(vendors.native_config(INTERNLM)) is None


def test_chatglm2_does_not_get_the_special_tokens_of_glm_4():
    config = vendors.native_config({"model_type": "chatglm"})
    assert (config.vocab_size, config.eos_token_id, config.pad_token_id) == (65024, None, None)


def test_a_baichuan2_config_needs_no_z_loss_weight_at_its_published_vocabulary():
    stored = {name: value for name, value in BAICHUAN2_13B.items() if name != "z_loss_weight"}
    assert vendors.native_config(stored | {"vocab_size": 125696}).alibi
    with pytest.raises(ValueError, match="first Baichuan"):
        vendors.native_config(stored | {"vocab_size": 64000})


@pytest.mark.parametrize(
    ("stored", "change", "cause"),
    [
        (MOSS, {"wbits": 4}, "quantized"),
        (INTERNLM, {"rotary": {"base": 10000, "type": "yarn"}}, "rotary="),
        (INTERNLM, {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_scaling="),
        (INTERNLM2, {"rope_scaling": {"type": "yarn", "factor": 2.0}}, "rope_scaling="),
        (INTERNLM2, {"rope_scaling": {"type": "linear"}}, "rope_scaling="),
        (INTERNLM2, {"architectures": ["InternLM2ForRewardModel"]}, "InternLM2ForRewardModel"),
        (BAICHUAN2_7B, {"quantization_config": {"load_in_4bit": True}}, "quantized"),
        (BAICHUAN2_7B, {"z_loss_weight": 2e-4}, "z_loss_weight=0.0002"),
        (BAICHUAN2_7B, {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_scaling="),
        (BAICHUAN2_7B, {"hidden_size": 5120}, "max_position_embeddings=32"),
        (BAICHUAN2_13B, {"hidden_size": 4096}, "max_position_embeddings=None"),
        (BAICHUAN2_13B, {"num_hidden_layers": None}, "num_hidden_layers="),
        (CHATGLM2, {"position_encoding_2d": True}, "first ChatGLM-6B"),
        (CHATGLM2, {"quantization_bit": 4}, "quantized"),
        (CHATGLM2, {"pre_seq_len": 128}, "P-tuning"),
        (CHATGLM2, {"rope_ratio": 16}, "rope_ratio=16"),
        (CHATGLM2, {"vision_config": {"patch_size": 14}}, "vision_config="),
        (CHATGLM2, {"rmsnorm": False}, "rmsnorm="),
        (CHATGLM2, {"post_layer_norm": False}, "post_layer_norm="),
        (CHATGLM2, {"apply_residual_connection_post_layernorm": True}, "residuals before the norm"),
        (CHATGLM2, {"fp32_residual_connection": True}, "fp32_residual_connection="),
        (CHATGLM2, {"add_bias_linear": True}, "add_bias_linear="),
        (CHATGLM2, {"hidden_dropout": 0.1}, "hidden_dropout="),
    ],
)
def test_a_variant_without_an_exact_translation_is_refused(stored, change, cause):
    with pytest.raises(ValueError, match=cause):
        vendors.native_config(stored | change)
