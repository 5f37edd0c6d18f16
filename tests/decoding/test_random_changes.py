"""Seeded random changes to a fused model and its cache, each followed by tokens that a plain twin must agree with."""

import copy
import io
import pickle
import random

import peft
import pytest
import safetensors.torch
import torch
from torch import nn

from tests.decoding.support import fused, native_calls, plain, relative_error
from tests.decoding.test_int8 import round_weights
from tests.support import models

pytestmark = pytest.mark.filterwarnings("ignore:Fused modules are using PyTorch", "ignore:.*(merged|adapter)")

ROUNDS = 24


class Side:
    """A model in the middle of an answer. Each change draws from `draw`, so both sides make the same one."""

    def __init__(self, model, seed):
        self.draw = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        torch.manual_seed(seed)
        config = {"target_modules": ["q_proj", "o_proj"], "init_lora_weights": False, "r": 3}
        self.adapted = peft.get_peft_model(model, peft.LoraConfig(**config))
        self.adapted.add_adapter("other", peft.LoraConfig(**config))
        self.model = model.eval()
        self.is_merged = False
        self.new_prompt()

    def new_prompt(self):
        batch = models.tokens(self.draw.randint(1, 3), self.draw.randint(4, 9), self.draw.randrange(99), side="left")
        self.mask = batch["attention_mask"]
        self.cache = self.model(**batch).cache

    def token(self, model, **options):
        ids = torch.randint(3, models.VOCABULARY, (len(self.mask), 1), generator=self.generator)
        self.mask = torch.cat([self.mask, torch.ones_like(ids)], dim=1)
        return model(ids, attention_mask=self.mask, cache=self.cache, **options).logits

    def like(self, tensor):
        return tensor.detach() + 0.05 * torch.randn(tensor.shape, generator=self.generator)

    def weighted(self):
        """A module, and the name of one of its weights."""
        names = ("weight", "gate_up_proj", "down_proj")
        found = [(one, name) for one in self.model.modules() for name in names if not hasattr(one, "base_layer")]
        return self.draw.choice([pair for pair in found if isinstance(getattr(*pair, None), torch.Tensor)])

    def having(self, name):
        return self.draw.choice([one for one in self.model.modules() if name in vars(one)] or [None])


def write_in_place(side):
    weight = getattr(*side.weighted())
    weight.copy_(side.like(weight))


def write_through_data(side):
    values = getattr(*side.weighted()).data.view(-1)
    values[side.draw.randrange(len(values))] += 2


def replace_data(side):
    weight = getattr(*side.weighted())
    weight.data = side.like(weight)


def replace_weight(side):
    module, name = side.weighted()
    new = side.like(getattr(module, name))
    delattr(module, name)
    is_linear = isinstance(module, nn.Linear)
    setattr(module, name, new if is_linear and side.draw.random() < 0.5 else nn.Parameter(new))


def step_fused_optimizer(side):
    weights = list({getattr(*side.weighted()): None for _ in range(5)})
    for weight in weights:
        weight.grad = (torch.rand(weight.shape, generator=side.generator) < 0.02).float()
    torch.optim.AdamW(weights, lr=0.2, weight_decay=0, fused=True).step()


def move_to_flat_buffer(side):
    """As DeepSpeed does, which then writes to the buffer."""
    weights = list(side.draw.choice(side.model.model.layers).parameters())
    flat = nn.utils.parameters_to_vector(weights)
    nn.utils.vector_to_parameters(flat, weights)
    flat.mul_(0.9)


def replace_module(side):
    block = side.draw.choice(side.model.model.layers)
    name = side.draw.choice(["mlp", "input_layernorm", "post_attention_layernorm"])
    setattr(block, name, copy.deepcopy(getattr(side.draw.choice(side.model.model.layers), name)))


def replace_buffer(side):
    rope = side.model.model.rotary_emb
    name = side.draw.choice([name for name, _ in rope.named_buffers()])
    setattr(rope, name, 0.7 * getattr(rope, name))


def set_attribute(side):
    values = {
        "top_k": side.draw.randint(1, 4),
        "norm_topk_prob": side.draw.random() < 0.5,
        "variance_epsilon": side.draw.random(),
        "eps": side.draw.random(),
        "residual_multiplier": side.draw.random(),
        "embedding_multiplier": 1 + side.draw.random(),
        "attention_scaling": 0.5 + side.draw.random(),
    }
    for name, value in values.items():
        if (module := side.having(name)) is not None and side.draw.random() < 0.5:
            setattr(module, name, value)
    side.draw.choice(side.model.model.layers).self_attn.scaling = side.draw.random()


def set_config(side):
    for name in ("logits_scaling", "final_logit_softcapping"):
        if hasattr(side.model.config, name):
            setattr(side.model.config, name, 1 + side.draw.random())


def switch_adapter(side):
    if not side.is_merged:
        side.adapted.base_model.set_adapter(side.draw.choice(["default", "other", ["default", "other"]]))


def scale_adapter(side):
    side.draw.choice(side.model.model.layers).self_attn.q_proj.scale_layer(0.5 + side.draw.random())


def merge_or_unmerge(side):
    side.adapted.unmerge_adapter() if side.is_merged else side.adapted.merge_adapter()
    side.is_merged = not side.is_merged


def rearrange_blocks(side):
    config, blocks = side.model.config, side.model.model.layers
    order = side.draw.choices(range(len(blocks)), k=side.draw.randint(2, 4))
    chosen = [copy.deepcopy(blocks[old]) if old in order[:new] else blocks[old] for new, old in enumerate(order)]
    side.model.model.layers = nn.ModuleList(chosen)
    config.num_hidden_layers = len(order)
    if getattr(config, "layer_types", None):
        config.layer_types = [config.layer_types[old] for old in order]
    for index, block in enumerate(chosen):
        block.self_attn.layer_idx = index
    side.new_prompt()


def crop_cache(side):
    if not any(side.cache.is_sliding) and side.mask.shape[1] > 6:
        side.cache.crop(-2)
        side.mask = side.mask[:, :-2]


def select_rows(side):
    rows = torch.tensor(side.draw.choices(range(len(side.mask)), k=side.draw.randint(1, 4)))
    side.draw.choice([side.cache.reorder_cache, side.cache.batch_select_indices])(rows)
    side.mask = side.mask[rows]


def write_to_cache(side):
    layer = side.draw.choice(side.cache.layers)
    layer.keys.mul_(0.5)
    layer.values.data = side.like(layer.values)


def copy_cache(side):
    def through_file(cache):
        torch.save(cache, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    side.cache = side.draw.choice([copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one)), through_file])(
        side.cache
    )


def save_cache_with_safetensors(side):
    for layer in side.cache.layers:
        if not layer.is_sliding:  # whose tensors are not contiguous in transformers either
            stored = safetensors.torch.load(safetensors.torch.save({"keys": layer.keys, "values": layer.values}))
            layer.keys, layer.values = stored["keys"], stored["values"]


CHANGES = [
    *(write_in_place, write_through_data, replace_data, replace_weight, step_fused_optimizer, move_to_flat_buffer),
    *(replace_module, replace_buffer, set_attribute, set_config, switch_adapter, scale_adapter, merge_or_unmerge),
    *(rearrange_blocks, Side.new_prompt, crop_cache, select_rows, write_to_cache, copy_cache),
    save_cache_with_safetensors,
]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
@pytest.mark.parametrize(
    ("model_type", "weights"), [("granite", None), ("gemma3_text", None), ("qwen3_moe", None), ("llama", "int8")]
)
@torch.no_grad()
def test_a_fused_model_follows_its_plain_twin(model_type, weights, seed):
    ours, theirs = Side(fused(model_type, weights=weights), seed), Side(plain(model_type), seed)
    draw, history = random.Random(f"{model_type} {seed}"), []
    for change in draw.sample(CHANGES, len(CHANGES)) + draw.choices(CHANGES, k=ROUNDS - len(CHANGES)):
        history.append(change.__name__)
        change(ours)
        change(theirs)
        reference = theirs.model
        if weights is not None:
            round_weights(reference := copy.deepcopy(reference))
        by_blocks = weights is None and draw.random() < 0.25  # the head is then no part of the step
        for _ in range(draw.randint(2, 3)):
            with native_calls() as calls:
                found = ours.token(ours.model, output_hidden_states=by_blocks)
            assert relative_error(found, theirs.token(reference)) < (1e-3 if weights else 2e-5), history
            assert calls == (["hidden"] * len(ours.model.model.layers) if by_blocks else ["logits"]), history
