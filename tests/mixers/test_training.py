"""Three clipped steps of each recurrent mixer, with every pair of options, against plain transformers."""

import functools
import itertools
from typing import NamedTuple

import pytest
import torch

import oslo
from oslo.parallel.data.choice import replicate
from tests.mixers import hybrids
from tests.quantization.support import load, lora, stock, with_rounded_experts, with_stock_adapter
from tests.support.compare import Slices, assert_same, gradients, weights
from tests.support.engines import sgd, start_deepspeed
from tests.support.kernels import ARE_BUILT, Recorder
from tests.support.models import Layout
from tests.support.tiers import covering

STEPS, CLIP = 3, 0.02


class Case(NamedTuple):
    tensor: str | None  # "heads", or "sequence" for those with sequence parallelism
    stages: bool
    context: bool
    experts: bool
    engine: str | None
    adapter: str | None
    fused: bool
    packed: bool
    checkpointing: bool

    @property
    def layout(self):
        tensor, stages, context, experts = (2 if is_on else 1 for is_on in self[:4])
        replicas = 2 if self.experts or (self.engine and not self.context) else 1
        return Layout(tensor, stages, replicas, sequence=self.tensor == "sequence", context=context, expert=experts)

    @property
    def has_zero(self):
        return self.engine in ("zero2", "zero3")

    @property
    def is_allowed(self):
        if self.engine == "zero3" and (self.stages or self.adapter == "qlora"):
            return False
        return 2 <= self.layout.size <= 4 and not (self.has_zero and self.experts)

    def __str__(self):
        return "-".join(name if value is True else value for name, value in self._asdict().items() if value)


def every_pair():
    flag = (False, True)
    engines, adapters = (None, "fsdp", "zero2", "zero3"), (None, "lora", "qlora")
    options = itertools.product((None, "heads", "sequence"), flag, flag, flag, engines, adapters, flag, flag, flag)
    cases = [case for case in itertools.starmap(Case, options) if case.is_allowed]
    return [cases[index] for index in sorted(covering([{"case": case} for case in cases]))]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        hybrids.plain(model_type).save_pretrained(folder)
        return folder

    return write


def adapter_config(model_type):
    """On all the mixers' layers. peft itself refuses Nemotron's last."""
    last = "" if model_type == "nemotron_h" else "|out_proj"
    return lora(target_modules=rf".*\.(in_proj\w*|[qkvobg]_proj|[fg]_[ab]_proj{last})")


def trained(model, read):
    names = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    return Slices({name: value for name, value in read(model).values.items() if name in names})


def on_ranks(folder, model_type, case):
    model = load(folder, case.layout, "nf4" if case.adapter == "qlora" else None, fsdp=case.engine == "fsdp").train()
    if case.checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    if case.fused:
        model.fuse()
    start = None
    if case.adapter:
        model = oslo.get_peft_model(model, adapter_config(model_type)).train()
        start = model.gather_adapter()
    if case.has_zero:
        zero = {"stage": int(case.engine[-1]), "reduce_bucket_size": 2000, "stage3_param_persistence_threshold": 0}
        wrapped = start_deepspeed(model, sgd, {"gradient_clipping": CLIP, "zero_optimization": zero})
    else:
        wrapped = replicate(model).module
        optimizer = sgd([parameter for parameter in model.parameters() if parameter.requires_grad])

    norms, first_gradients = [], None
    with Recorder() as recorder:
        for step in range(STEPS):
            oslo.forward_backward(wrapped, **hybrids.batch(case.packed, seed=10 * step + model.mpu.data.rank))
            if case.has_zero:
                wrapped.step()
                norms.append(float(wrapped.get_global_grad_norm()))
            else:
                first_gradients = first_gradients or trained(model, gradients)
                norms.append(float(model.clip_grad_norm_(CLIP)))
                optimizer.step()
                optimizer.zero_grad()
    return (
        start,
        recorder.counts["causal_conv_backward"],
        (torch.tensor(norms), trained(model, weights), first_gradients),
    )


def reference(folder, model_type, case, start):
    model = with_rounded_experts(folder, "nf4") if case.adapter == "qlora" else stock(folder, None)
    model = (with_stock_adapter(model, start, adapter_config(model_type)) if case.adapter else model).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, norms, first_gradients = sgd(parameters), [], None
    for step in range(STEPS):
        batches = [hybrids.batch(case.packed, seed=10 * step + replica) for replica in range(case.layout.data)]
        torch.stack([hybrids.reference_loss(model, batch) for batch in batches]).mean().backward()
        if step == 0 and not case.has_zero:  # which keeps its gradients in a form of its own
            first_gradients = trained(model, gradients)
        norms.append(torch.nn.utils.clip_grad_norm_(parameters, CLIP))
        assert norms[-1] > CLIP
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(norms), trained(model, weights), first_gradients


def check(ranks, folder, model_type, case):
    starts, launches, results = zip(*ranks.run(case.layout.size, on_ranks, folder, model_type, case), strict=True)
    assert_same(results, reference(folder, model_type, case, starts[0]))
    assert any(launches) == (case.fused and ARE_BUILT)


@pytest.mark.sampled(every=9)
@pytest.mark.parametrize("case", every_pair(), ids=str)
@pytest.mark.parametrize("model_type", hybrids.MAIN)
def test_every_pair_of_options(ranks, folder_of, model_type, case):
    check(ranks, folder_of(model_type), model_type, case)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("model_type", [name for name in hybrids.EVERY if name not in hybrids.MAIN])
def test_other_forms_of_the_same_mixers(ranks, folder_of, model_type, fused):
    case = Case("heads", False, True, False, None, None, fused, packed=fused, checkpointing=False)
    check(ranks, folder_of(model_type), model_type, case)
