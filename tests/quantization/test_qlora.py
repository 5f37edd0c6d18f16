"""LoRA on quantized slices, against bitsandbytes and peft in one process."""

from dataclasses import dataclass
from unittest import mock

import peft
import pytest
import torch

import oslo
from oslo.parallel.data.choice import replicate
from oslo.planning.ledger import Ledger
from oslo.quantization.layer import quantized_layers
from tests.quantization.support import answers, batch, load, lora, stock, with_stock_adapter
from tests.support.compare import Slices, assert_same, error_from, gradients
from tests.support.kernels import Recorder
from tests.support.models import Layout


@dataclass(frozen=True)
class Case:
    layout: Layout
    checkpoint: str = "blocks"
    kind: str = "nf4"
    fused: bool = False
    fsdp: bool = False
    recomputes: bool = False
    offloads: bool = False  # and tiles the MLPs

    def __str__(self):
        flags = [name for name in ("fused", "fsdp", "recomputes", "offloads") if getattr(self, name)]
        return " ".join([str(self.layout), self.checkpoint, self.kind, *flags])


def adapter_gradients(model):
    return Slices({name: value for name, value in gradients(model).values.items() if "lora_" in name})


def on_ranks(folder, case, saved):
    saving_memory = {"offload_activations": True, "mlp_tile_size": 16} if case.offloads else {}
    model = load(folder, case.layout, case.kind, fsdp=case.fsdp, **saving_memory)
    assert quantized_layers(model)
    if case.recomputes:
        model.activation_checkpointing_enable({"use_reentrant": False})
    model = oslo.get_peft_model(model.fuse() if case.fused else model, lora())
    start = model.gather_adapter()
    loss = oslo.forward_backward(replicate(model.train()).module, **batch(model.mpu.data.rank))
    model.save_pretrained(saved)
    return start, model.mpu.data.rank, loss, [adapter_gradients(model), answers(model)]


def check(ranks, folder, case, saved):
    starts, replicas, losses, results = zip(*ranks.run(case.layout.size, on_ranks, folder, case, saved), strict=True)
    reference = with_stock_adapter(stock(folder, case.kind), starts[0]).train()
    expected = [reference(**batch(replica)).loss for replica in range(case.layout.data)]
    torch.stack(expected).mean().backward()
    for replica, loss in zip(replicas, losses, strict=True):
        assert_same([loss], expected[replica].detach())
    assert_same(results, [adapter_gradients(reference), answers(reference)])
    assert_same([answers(peft.PeftModel.from_pretrained(stock(folder, case.kind), saved))], answers(reference))


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    "case",
    [
        Case(Layout(2, 1), fused=True),
        Case(Layout(1, 2), recomputes=True),
        Case(Layout(2, 2), fused=True),
        Case(Layout(1, 1, 2), fused=True, fsdp=True, recomputes=True),
        Case(Layout(2, 1, 2), "odd", "nf4-double", fsdp=True),
        Case(Layout(2, 1), "conv1d", "int8"),
        Case(Layout(2, 1, context=2), fused=True),
    ],
    ids=str,
)
def test_qlora_gives_the_loss_gradients_and_tokens_of_one_process(ranks, checkpoints, tmp_path, case):
    check(ranks, checkpoints[case.checkpoint], case, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Case(Layout(1, 1), fused=True),
        Case(Layout(2, 1), kind="fp4"),
        Case(Layout(2, 1, sequence=True), kind="nf4-double", fused=True),
        Case(Layout(2, 1, sequence=True), kind="nf4-double", fused=True, offloads=True),  # as planned for a 70B
        Case(Layout(4, 1)),  # ranks share a KV head
        Case(Layout(1, 2, 2), fsdp=True),
        Case(Layout(2, 1, 2), kind="int8", fused=True),  # DDP
        Case(Layout(2, 2, schedule="zero_bubble"), "odd", fused=True),
        Case(Layout(2, 2), "conv1d", fused=True),
        Case(Layout(1, 1, 2), "conv1d", "fp4-double", fsdp=True),
    ],
    ids=str,
)
def test_so_it_does_with_other_formats_and_layouts(ranks, checkpoints, tmp_path, case):
    check(ranks, checkpoints[case.checkpoint], case, tmp_path)


def kernels_without_pefts_forward(folder):
    model = oslo.get_peft_model(load(folder, Layout(1, 1)).fuse(), lora()).train()
    called = mock.patch.object(peft.tuners.lora.Linear, "forward", autospec=True, side_effect=AssertionError)
    with Recorder() as kernels, called:
        model(**batch()).loss.backward()
    return set(kernels.counts)


def test_a_fused_model_widens_its_weights_and_adds_the_adapter_by_itself(ranks, checkpoints):
    assert "widen_four_bits" in ranks.run(1, kernels_without_pefts_forward, checkpoints["blocks"])[0]


def merged(folder, layout, saved):
    model = oslo.get_peft_model(load(folder, layout).fuse(), lora())
    before = answers(model)
    refusals = [error_from(model.merge_adapter), error_from(model.get_base_model().save_pretrained, saved)]
    model = model.merge_and_unload()
    model.save_pretrained(saved)
    return refusals, before, answers(model)


@pytest.mark.parametrize("layout", [Layout(1, 1), pytest.param(Layout(2, 2), marks=pytest.mark.slow)], ids=str)
def test_merging_gives_a_plain_model_with_the_adapted_ones_answers(ranks, checkpoints, tmp_path, layout):
    refusals, before, after = ranks.run(layout.size, merged, checkpoints["blocks"], layout, tmp_path)[0]
    assert "This weight is quantized" in refusals[0] and "model.dequantize() first" in refusals[1]
    plain = stock(tmp_path, None)
    assert not hasattr(plain.config, "quantization_config")
    assert_same([after, answers(plain)], before)


def bytes_kept_for_backward(folder):
    layer = load(folder, Layout(1, 1)).model.layers[0].mlp.up_proj
    x = torch.ones(64, 128, requires_grad=True)
    with Ledger() as ledger:
        y = layer(x * 2)
    return ledger.level - y.nbytes


def test_a_layer_keeps_neither_its_input_nor_its_widened_weight(ranks, checkpoints):
    assert ranks.run(1, bytes_kept_for_backward, checkpoints["blocks"]) == [0]


def adapter_error(folder, config):
    return error_from(oslo.get_peft_model, load(folder, Layout(1, 2)), config)


def test_an_adapter_that_would_replace_a_quantized_weight_is_refused_on_every_rank(ranks, checkpoints):
    config = lora(target_modules=["q_proj"], modules_to_save=["layers.1.mlp"])
    for error in ranks.run(2, adapter_error, checkpoints["blocks"], config):
        assert "replaces model.layers.1.mlp.gate_proj.weight, which is quantized" in error
