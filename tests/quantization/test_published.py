"""Checkpoints in the published low-precision forms, against what plain transformers loads from them."""

import json
import shutil
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.quantizers import AutoQuantizationConfig

import oslo
from oslo.checkpoint import load as loading
from oslo.checkpoint.reader import WeightFile
from oslo.distributed.shard import record_whole
from oslo.kernels import permutation
from oslo.modeling import build, low_precision
from oslo.parallel.data.choice import replicate
from oslo.planning.ledger import Ledger
from oslo.quantization import packing
from oslo.quantization.convert import Quantization, dense_parameters, quantized_weights
from tests.quantization.published import held_bytes, written
from tests.quantization.support import answers, batch, load, lora, stock, with_stock_adapter
from tests.quantization.test_qlora import adapter_gradients
from tests.support.compare import assert_same, backward, error_from, gradients, weights
from tests.support.kernels import Recorder
from tests.support.models import Layout
from tests.support.training import slow

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
READ_BY_TRANSFORMERS = [
    ("gpt_oss", "mxfp4"),
    *(("qwen3_moe", form) for form in ("fp8", "fp8-ue8m0", "fp8-tensor", "fp8-qscale", "mxfp8", "compressed-fp8")),
    ("deepseek_v3", "int4"),
    *(("llama", form) for form in ("nvfp4", "asymmetric", "three-bits", "int8", "compressed-mxfp4")),
    *(("llama", form) for form in ("compressed-blocks", "compressed-tensor")),
]
OTHERS = [("qwen3_moe", form) for form in ("nvfp4", "modelopt-nvfp4", "modelopt-fp8", "fbgemm-fp8", "mixed")]


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize(("model_type", "form"), READ_BY_TRANSFORMERS)
def test_the_widened_folder_has_what_transformers_loads_from_the_published_one(model_type, form):
    published, widened = written(model_type, form)
    fields = json.loads((published / "config.json").read_text())["quantization_config"]
    dequantizing = AutoQuantizationConfig.from_dict(fields | {"dequantize": True})
    found = stock(published, None, dtype=torch.bfloat16, quantization_config=dequantizing).state_dict()
    torch.testing.assert_close(found, stock(widened, None, dtype=torch.bfloat16).state_dict(), rtol=0, atol=0)


def widened_and_as_stored(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "_MOST_AT_ONCE", 3000)
        patch.setattr(packing, "_MOST_AT_ONCE", 3000)
        wide, kept = (load(folder, Layout(2, 1), None, dtype=torch.bfloat16, dequantize=one) for one in (None, False))
        held = {shard.name: read() for _, shard, read in dense_parameters(kept, torch.Tensor.detach)}
    assert quantized_weights(kept) and not quantized_weights(wide)
    torch.testing.assert_close(held, {name: one.detach() for name, one in wide.named_parameters()}, rtol=0, atol=0)
    return weights(wide)


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize(
    ("model_type", "form", "block"),
    [*((*case, (32, 32)) for case in READ_BY_TRANSFORMERS + OTHERS), ("deepseek_v3", "fp8", (20, 28))],
    ids=str,
)
def test_tensor_ranks_hold_exactly_those_values_widened_or_as_stored(ranks, model_type, form, block):
    published, widened = written(model_type, form, block)
    expected = stock(widened, None, dtype=torch.bfloat16)
    assert_same(ranks.run(2, widened_and_as_stored, published), weights(expected), tolerance=0)


def trained_in_full(folder, saved, options):
    model = load(folder, Layout(1, 2), None, **options)
    loss = backward(model.train(), batch())
    model.save_pretrained(saved)
    return [loss, gradients(model)]


@pytest.mark.parametrize("options", [{}, {"quantization_config": transformers.Mxfp4Config(dequantize=True)}], ids=len)
@pytest.mark.sampled(every=2)
def test_a_widened_model_trains_in_full_and_is_saved_as_a_plain_one(ranks, tmp_path, options):
    published, widened = written("gpt_oss", "mxfp4")
    reference = stock(widened, None).train()
    expected = [backward(reference, batch()), gradients(reference)]
    assert_same(ranks.run(2, trained_in_full, published, tmp_path, options), expected)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    tensors = [load_file(folder / "model.safetensors") for folder in (tmp_path, widened)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@dataclass(frozen=True)
class Case:
    model_type: str
    form: str
    layout: Layout
    flags: str = ""  # of fused, fsdp, recomputes, tiled, experts (LoRA on them too) and stored (never widened)

    def __str__(self):
        return f"{self.model_type} {self.form} {self.layout} {self.flags}"

    @property
    def adapter(self):
        targets = r".*(self_attn|mlp|shared_experts?)\.\w+_proj"
        return lora(target_modules=targets, target_parameters=EXPERTS if "experts" in self.flags else None)


def with_lora(folder, case, saved, kind=None):
    options = {"dequantize": False} if "stored" in case.flags else {}
    options |= {"mlp_tile_size": 16} if "tiled" in case.flags else {}
    model = load(folder, case.layout, kind, fsdp="fsdp" in case.flags, **options)
    if "recomputes" in case.flags:
        model.activation_checkpointing_enable({"use_reentrant": False})
    model = oslo.get_peft_model(model.fuse() if "fused" in case.flags else model, case.adapter)
    start = model.gather_adapter()
    loss = oslo.forward_backward(replicate(model.train()).module, **batch(model.mpu.data.rank))
    model.save_pretrained(saved)
    size = sum(held_bytes(block) for block in model.get_base_model().model.layers)
    return start, model.mpu.data.rank, loss, size, [adapter_gradients(model), answers(model)]


def check_lora(ranks, folder, case, saved, plain, kind=None):
    """Returns the bytes of the blocks on all the ranks."""
    results = ranks.run(case.layout.size, with_lora, folder, case, saved, kind)
    starts, replicas, losses, sizes, found = zip(*results, strict=True)
    reference = with_stock_adapter(plain, starts[0], case.adapter).train()
    expected = [reference(**batch(replica)).loss for replica in range(case.layout.data)]
    torch.stack(expected).mean().backward()
    for replica, loss in zip(replicas, losses, strict=True):
        assert_same([loss], expected[replica].detach())
    assert_same(found, [adapter_gradients(reference), answers(reference)])
    return sum(sizes)


@pytest.mark.parametrize(
    "case",
    [
        Case("gpt_oss", "mxfp4", Layout(2, 1), "fused experts"),
        Case("qwen3_moe", "fp8", Layout(1, 1, 2), "fsdp recomputes experts"),
        slow(Case("deepseek_v3", "int4", Layout(1, 2), "fused stored")),
        slow(Case("gpt_oss", "mxfp4", Layout(1, 1), "experts stored")),
        slow(Case("gpt_oss", "mxfp4", Layout(1, 1, 2, expert=2), "fused recomputes")),
        slow(Case("qwen3_moe", "fp8-ue8m0", Layout(2, 1, sequence=True), "fused")),
        slow(Case("qwen3_moe", "modelopt-nvfp4", Layout(1, 1, 2, expert=2), "fused fsdp experts stored")),
        slow(Case("qwen3_moe", "fp8-tensor", Layout(1, 2), "recomputes tiled")),
        slow(Case("deepseek_v3", "fp8", Layout(2, 1, 2), "fused fsdp")),
        slow(Case("llama", "nvfp4", Layout(1, 1, context=2), "fused")),
    ],
    ids=str,
)
def test_lora_gives_the_loss_gradients_and_tokens_of_the_widened_model(ranks, tmp_path, case):
    published, widened = written(case.model_type, case.form)
    size = check_lora(ranks, published, case, tmp_path, stock(widened, None))
    stored = sum(one.nbytes for name, one in load_file(published / "model.safetensors").items() if ".layers." in name)
    layout = case.layout
    copies = 1 if "fsdp" in case.flags else layout.data * layout.context
    # Tensor ranks each have the norms, the router and the blocks that a cut goes through.
    assert size <= copies * stored * (1.03 if layout.tensor == 1 and "nvfp4" not in case.form else 1.25)
    assert "quantization_config" not in (tmp_path / "oslo_adapter.json").read_text()


def bytes_kept_by_experts(folder, is_fused):
    model = load(folder, Layout(1, 1), None, dequantize=False)
    experts = (model.fuse() if is_fused else model).model.layers[0].mlp.experts
    x = torch.ones(2, 64, requires_grad=True)
    with Recorder() as kernels, Ledger() as ledger:
        y = experts(x, torch.tensor([[0, 1], [1, 4]]), torch.ones(2, 2))
    assert y.requires_grad
    return ledger.level, kernels.counts["widen_four_bits"]


@pytest.mark.parametrize(("is_fused", "widenings"), [(False, 2), (True, 6)])
def test_experts_are_widened_by_the_kernel_and_not_kept_for_the_backward_pass(ranks, is_fused, widenings):
    ((kept, count),) = ranks.run(1, bytes_kept_by_experts, written("gpt_oss", "mxfp4")[0], is_fused)
    assert kept < 64 * 96 * 4  # the smallest matrix of one expert
    assert count == widenings


def in_16_bits(folder, dequantize, as_on_a_device):
    model = load(folder, Layout(2, 1), None, dequantize=dequantize).fuse()
    model = oslo.get_peft_model(model, Case("gpt_oss", "mxfp4", Layout(2, 1), "experts").adapter).train()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(permutation, "has_counts_on_host", lambda _: not as_on_a_device)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch()).loss
        loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]


@pytest.mark.slow
@pytest.mark.parametrize("as_on_a_device", [False, True])
def test_under_autocast_stored_experts_compute_as_widened_ones(ranks, as_on_a_device):
    published = written("gpt_oss", "mxfp4")[0]
    wide, kept = (ranks.run(2, in_16_bits, published, dequantize, as_on_a_device) for dequantize in (True, False))
    for found, expected in zip(chain(*kept), chain(*wide), strict=True):
        assert (found - expected).norm() <= 0.03 * expected.norm()  # a few roundings in bf16


class Counted:
    def __init__(self, stored, name, counts):
        self.stored, self.name, self.counts = stored, name, counts

    def __getitem__(self, index):
        value = self.stored[index]
        self.counts[self.name] += value.nbytes
        return value


def bytes_read(folder, layout, options):
    counts, opener = Counter(), WeightFile.open

    @contextmanager
    def counting(file, name):
        with opener(file, name) as stored:
            yield Counted(stored, name, counts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WeightFile, "open", counting)
        load(folder, layout, None, **options)
    return counts


@pytest.mark.parametrize(
    ("model_type", "form", "layout", "options"),
    [
        ("deepseek_v3", "int4", Layout(1, 1, 2, expert=2), {}),
        ("gpt_oss", "mxfp4", Layout(1, 1, 2), {"fsdp": True, "dequantize": False}),
    ],
    ids=str,
)
@pytest.mark.sampled(every=2)
def test_each_expert_is_read_once_between_the_ranks(ranks, model_type, form, layout, options):
    published = written(model_type, form)[0]
    read = sum(ranks.run(2, bytes_read, published, layout, options), Counter())
    stored = load_file(published / "model.safetensors")
    sizes = {name: one.nbytes for name, one in stored.items() if ".experts." in name and not name.endswith("_shape")}
    assert {name: read[name] for name in sizes} == sizes


def forms_under_adapters(folder, saved):
    def quantized(config, change=None, **options):
        model = load(folder, Layout(1, 2), None, **options)
        if change and change in dict(model.named_parameters()):
            model.get_parameter(change).data[0, 0] += 1
        return oslo.get_peft_model(model, config)

    targets = {"target_modules": ["q_proj"]}
    adapted = quantized(lora(**targets))
    before = answers(adapted)
    adapted.save_pretrained(saved / "adapter")
    models = [
        adapted,
        load(saved / "adapter", Layout(1, 2), None),
        quantized(lora(**targets), change="model.layers.1.mlp.up_proj.weight"),
        quantized(lora(**targets, modules_to_save=["layers.0.mlp"])),
        quantized(lora(**targets), dequantize=True),
    ]
    counts = [len(quantized_weights(model.get_base_model())) for model in models]
    adapted.merge_and_unload().save_pretrained(saved / "merged")
    return counts, [before, answers(models[1])]


@pytest.mark.slow
def test_an_adapter_leaves_wide_what_has_changed_or_is_trained_and_merges_into_a_plain_model(ranks, tmp_path):
    published, widened = written("llama", "fp8-tensor")
    counts, results = zip(*ranks.run(2, forms_under_adapters, published, tmp_path), strict=True)
    assert counts == ([14, 14, 13, 11, 0],) * 2
    expected = answers(peft.PeftModel.from_pretrained(stock(widened, None), tmp_path / "adapter"))
    assert_same([*results, [answers(stock(tmp_path / "merged", None))] * 2], [expected] * 2)
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
    assert load_file(tmp_path / "merged/model.safetensors").keys() == load_file(widened / "model.safetensors").keys()


def on_a_small_device(folder):
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="would not fit if it were widened"):
        patch.setattr(low_precision, "_memory_of", lambda device: 100_000)
        model = load(folder, Layout(1, 1), None)
    return len(quantized_weights(model)), answers(model)


def test_a_model_that_would_not_fit_widened_stays_as_stored(ranks):
    published, widened = written("gpt_oss", "mxfp4")
    assert_same(ranks.run(1, on_a_small_device, published), (4, answers(stock(widened, None))))


def planned_and_held_bytes(folder):
    outline = build.outline(oslo.AutoModelForCausalLM._class_for, str(folder), {"dequantize": False})
    quantization = Quantization(outline)
    record_whole(outline)
    quantization.replace_weights(outline)
    return held_bytes(outline), held_bytes(load(folder, Layout(1, 1), None, dequantize=False))


@pytest.mark.parametrize(
    "case",
    [("gpt_oss", "mxfp4"), ("qwen3_moe", "fp8"), ("deepseek_v3", "int4"), ("qwen3_moe", "modelopt-fp8")],
    ids=str,
)
@pytest.mark.sampled(every=4)
def test_the_config_alone_gives_the_bytes_that_a_plan_counts(ranks, case):
    ((planned, held),) = ranks.run(1, planned_and_held_bytes, written(*case)[0])
    assert planned == pytest.approx(held, rel=0.005)


def changed_copy(source, folder, fields=None, tensors=None):
    """A tensor that is None is removed."""
    shutil.copytree(source, folder)
    stored = load_file(source / "model.safetensors") | (tensors or {})
    save_file({name: one for name, one in stored.items() if one is not None}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | (fields or {})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def loading_errors(cases):
    return [error_from(load, folder, Layout(1, 2), None, **options) for folder, options in cases]


def test_forms_that_oslo_does_not_know_are_refused_by_name_on_every_rank(ranks, tmp_path):
    layer = "model.layers.1.self_attn.q_proj"
    fp8, nvfp4, modelopt = (written("qwen3_moe", form)[0] for form in ("fp8", "nvfp4", "modelopt-nvfp4"))
    changes = {
        "ModelOpt's W4A16_AWQ": (modelopt, {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}),
        "pre_quant_scale": (modelopt, None, {f"{layer}.pre_quant_scale": torch.ones(64)}),
        f"quantized form of {layer}.weight": (modelopt, None, {f"{layer}.weight_scale_2": None}),
        "marlin-24": (nvfp4, {"format": "marlin-24"}),
        "compressed-tensors and transform_config": (nvfp4, {"transform_config": {"config_groups": {"v": {}}}}),
        f"it has no {layer}.weight_global_scale": (nvfp4, None, {f"{layer}.weight_global_scale": None}),
        "Check weight_block_size": (fp8, None, {f"{layer}.weight_scale_inv": torch.ones(5, 2)}),
    }
    cases = {
        cause: (changed_copy(one[0], tmp_path / str(n), *one[1:]), {}) for n, (cause, one) in enumerate(changes.items())
    }
    cases["quantized with fp8 already"] = fp8, {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    cases["does not quantize to mxfp4"] = (
        written("qwen3_moe", "fp8")[1],
        {"quantization_config": transformers.Mxfp4Config()},
    )
    cases["dequantize must be"] = fp8, {"dequantize": "false"}
    for errors in ranks.run(2, loading_errors, list(cases.values())):
        assert not {cause: error for cause, error in zip(cases, errors, strict=True) if cause not in error}
