"""A fused model makes no copy of its weights, but for one in 16 bits under autocast."""

from collections import Counter

import pytest
import torch

import oslo
from oslo.compat.torch_private import WatchesOperators
from oslo.families.shrink import shrink
from oslo.nested import tensors_in
from oslo.training import Trainer
from oslo.verification.defaults import default_config
from tests.support import models
from tests.support.models import Layout
from tests.support.training import config_for, records

aten = torch.ops.aten


class WeightCopies(WatchesOperators):
    """Counts, by name, the casts and concatenations of a model's matrices."""

    def __init__(self, model):
        super().__init__()
        self._names = {p.untyped_storage().data_ptr(): name for name, p in model.named_parameters() if p.ndim == 2}
        self.casts = Counter()
        self.concatenations = Counter()

    def run(self, operator, args, kwargs):
        kinds = {aten._to_copy: self.casts, aten.copy_: self.casts, aten.cat: self.concatenations}
        counts = kinds.get(operator.overloadpacket)
        read = args[1:] if operator.overloadpacket is aten.copy_ else args
        for tensor in tensors_in(read) if counts is not None else ():
            if name := self._names.get(tensor.untyped_storage().data_ptr()):
                counts[name] += 1
        return operator(*args, **kwargs)


def copies_in_a_step(name, layout, autocast):
    """Of eight micro-batches, with more than 512 tokens in the batch."""
    model = models.sharded(name, layout, fused=True, micro_batch_size=8).train()
    with WeightCopies(model) as copies, torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        oslo.forward_backward(model, **models.labelled(name, rows=64))
    return copies.casts, copies.concatenations


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
@pytest.mark.parametrize("layout", [Layout(1, 2), Layout(2, 2), Layout(1, 2, schedule="zero_bubble")], ids=str)
def test_all_micro_batches_share_one_16_bit_copy_of_each_weight(ranks, layout, name):
    for casts, _ in ranks.run(layout.size, copies_in_a_step, name, layout, True):
        assert len(casts) >= 4 and set(casts.values()) == {1}, casts


def test_calls_under_one_autocast_share_them_too_until_it_ends_or_a_backward_pass_runs():
    model, batch = models.drop_in("LlamaForCausalLM").fuse(), models.labelled("LlamaForCausalLM")
    name = "model.layers.0.mlp.up_proj.weight"
    with WeightCopies(model) as copies:
        with torch.autocast("cpu", torch.bfloat16):
            losses = [model(**batch).loss for _ in range(4)]
        assert copies.casts[name] == 1 and max(copies.casts.values()) == 1
        with torch.autocast("cpu", torch.bfloat16):
            model(**batch).loss.backward()
            assert copies.casts[name] == 2
            model.get_parameter(name).data.zero_()  # as an optimizer may, with no count of the write
            assert model(**batch).loss != losses[0]


def test_queries_keys_and_values_are_multiplied_where_they_lie(ranks):
    assert ranks.run(1, copies_in_a_step, "LlamaForCausalLM", Layout(1, 1), False) == [({}, {})]


def casts_in_an_accumulated_step(folder):
    model = models.sharded("LlamaForCausalLM", Layout(1, 1), fused=True)
    trainer = Trainer(model, config_for(Layout(1, 1), folder, accumulated=4, max_steps=2, precision="bf16"), records())
    with WeightCopies(model) as copies:
        trainer.train()
    return copies.casts


def test_the_trainer_casts_once_for_each_step_however_many_batches_it_has(ranks, tmp_path):
    (casts,) = ranks.run(1, casts_in_an_accumulated_step, tmp_path)
    assert len(casts) > 28 and set(casts.values()) == {2}, casts


@pytest.mark.parametrize("num_beams", [1, 2])
@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "deepseek_v3"])
def test_generate_casts_once_also_for_layers_that_get_flattened_or_cached_tokens(model_type, num_beams):
    model = oslo.AutoModelForCausalLM.from_config(shrink(default_config(model_type))).fuse().eval()
    with WeightCopies(model) as copies, torch.autocast("cpu", torch.bfloat16):
        model.generate(torch.arange(3, 11).view(2, 4), min_new_tokens=6, max_new_tokens=6, num_beams=num_beams)
    assert len(copies.casts) > 20 and set(copies.casts.values()) == {1}, copies.casts
