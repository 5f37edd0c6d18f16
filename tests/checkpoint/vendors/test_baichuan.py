import copy
import json
import weakref

import pytest
import torch
import transformers
from torch.testing import assert_close

from oslo.checkpoint import vendors
from oslo.checkpoint.reader import Reader
from tests.checkpoint.vendors.formats import BAICHUAN2_7B, BAICHUAN2_13B, SIZES, random_model, token_ids

SLOPES = torch.tensor([2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3])  # ALiBi's, for six heads

both_sizes = pytest.mark.parametrize("stored", [BAICHUAN2_7B, BAICHUAN2_13B], ids=["7b", "13b"])
both_attentions = pytest.mark.parametrize("attention", ["sdpa", "eager"])


def baichuan(stored, attention="sdpa"):
    model = random_model(vendors.native_config(stored))
    model.set_attn_implementation(attention)
    return model


def reference(model, ids):
    """Logits from a plain Llama body that has the model's own parameters. At position 0 nothing is rotated."""
    body = transformers.LlamaModel(transformers.LlamaConfig(**SIZES))
    body.load_state_dict(model.model.state_dict(keep_vars=True), assign=True)
    inputs = {}
    if model.config.alibi:
        length = ids.shape[1]
        future = torch.full((length, length), -torch.inf).triu(1)
        mask = SLOPES.view(1, -1, 1, 1) * torch.arange(length) + future
        inputs = {"attention_mask": mask, "position_ids": torch.zeros_like(ids)}
    head = model.lm_head.weight
    return body(ids, **inputs).last_hidden_state @ head.T / head.norm(dim=1)


def masks_seen(model):
    seen = []
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda module, args, kwargs: seen.append(kwargs["attention_mask"]), with_kwargs=True
        )
    return seen


@both_sizes
@both_attentions
@pytest.mark.parametrize("checkpointing", [False, True])
def test_logits_and_gradients_follow_the_definition(stored, attention, checkpointing):
    model, ids = baichuan(stored, attention).train(), token_ids()
    if checkpointing:
        model.activation_checkpointing_enable()
    results = [model(ids, use_cache=False).logits, reference(model, ids)]
    gradients = [torch.autograd.grad(logits.logsumexp(-1).mean(), list(model.parameters())) for logits in results]
    assert_close(*results)
    assert_close(*gradients)


@both_attentions
def test_padding_on_either_side_changes_nothing(attention):
    model, ids = baichuan(BAICHUAN2_13B, attention), token_ids()
    mask = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, 0, 0]])
    logits = model(ids, attention_mask=mask).logits
    assert_close(logits[:1, 3:], reference(model, ids[:1, 3:]))
    assert_close(logits[1:, :7], reference(model, ids[1:, :7]))


@both_attentions
@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_with_a_cache_gives_the_logits_of_one_pass(attention, padding, cache):
    model, ids = baichuan(BAICHUAN2_13B, attention), token_ids()
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    options = {"max_new_tokens": 4, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(ids, attention_mask=mask, cache_implementation=cache, **options)
    assert_close(torch.stack(out.logits, 1)[:1], reference(model, out.sequences[:1, padding:-1])[:, -4:])


def test_a_block_needs_no_other_block_in_the_cache():
    model, ids = baichuan(BAICHUAN2_13B), token_ids()
    block, cache = model.model.layers[1], transformers.DynamicCache(config=model.config)

    def run(ids, cache):
        hidden = model.model.embed_tokens(ids)
        return block(hidden, position_embeddings=model.model.rotary_emb(hidden, ids), cache=cache)

    assert_close(torch.cat([run(part, cache) for part in ids.split([5, 3, 1], 1)], 1), run(ids, None))


def test_the_blocks_share_one_mask_of_all_heads_until_the_forward_is_over():
    model = baichuan(BAICHUAN2_13B)
    seen = masks_seen(model)
    with torch.no_grad():
        model(token_ids())
    assert (seen[0].shape, seen[0].dtype) == ((1, 6, 9, 9), torch.float32)
    assert seen[0] is seen[1]
    mask = weakref.ref(seen[0])
    seen.clear()
    assert mask() is None


@both_attentions
def test_long_padding_does_not_overflow_in_float16(attention):
    model, ids = baichuan(BAICHUAN2_13B, attention).half(), token_ids(1, 80)
    seen = masks_seen(model)
    model(ids, attention_mask=(torch.arange(80) >= 70)[None])
    assert seen[0].dtype == torch.float16
    assert seen[0].isfinite().all()


def test_attention_without_additive_masks_is_refused():
    model = baichuan(BAICHUAN2_13B)
    config = vendors.native_config(model.config.to_dict() | {"attn_implementation": "flex_attention"})
    with pytest.raises(ValueError, match="ALiBi needs an additive mask"):
        type(model)(config)


def test_the_head_works_on_some_of_its_rows():
    head, hidden = baichuan(BAICHUAN2_7B).lm_head, torch.randn(3, 48)
    part = copy.deepcopy(head)
    part.weight = torch.nn.Parameter(head.weight[20:31])
    assert_close(part(hidden), head(hidden)[:, 20:31])


def test_the_head_stays_normalised_when_the_vocabulary_grows():
    model, ids = baichuan(BAICHUAN2_7B), token_ids()
    before = model(ids).logits
    model.resize_token_embeddings(60, mean_resizing=False)
    assert_close(model(ids).logits[..., :53], before)


def test_the_13b_builds_on_the_meta_device_without_buffers():
    config = vendors.native_config(BAICHUAN2_13B)
    with torch.device("meta"):
        model = vendors.model_class(config)(config)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert not list(model.buffers())


def test_the_swapped_modules_are_initialised_by_the_config():
    config = vendors.native_config(BAICHUAN2_13B | {"initializer_range": 0.5})
    model = vendors.model_class(config)(config)
    for layer in (model.lm_head, model.model.layers[1].mlp.up_proj):
        assert layer.weight.std().item() == pytest.approx(0.5, rel=0.15)


@both_sizes
def test_a_saved_model_loads_here_and_not_as_a_plain_llama(stored, tmp_path):
    model = baichuan(stored)
    model.save_pretrained(tmp_path)
    stored, reader = json.loads((tmp_path / "config.json").read_text()), Reader([str(tmp_path / "model.safetensors")])

    config = vendors.native_config(stored)
    loaded = vendors.model_class(config).from_pretrained(tmp_path, config=config)
    assert vendors.native_reader(stored, reader) is reader
    assert_close(loaded(token_ids()).logits, model(token_ids()).logits)
    with pytest.raises(ValueError, match="oslo_baichuan2"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
