"""On a GPU, a step of prompts and answers is one pass, copies no context, and waits only to read the tokens."""

import warnings
from collections import Counter
from unittest import mock

import pytest
import torch

from oslo.compat.torch_private import WatchesOperators
from oslo.distributed.layout import Layout
from oslo.families import verified
from oslo.inference.cache_size import CacheNeeds, CacheSize
from oslo.inference.engine import InferenceEngine
from oslo.inference.flat_probe import prepare_for_flat_batches
from oslo.inference.flat_runner import FlatRunner
from oslo.inference.lora import Adapters
from oslo.inference.probes import RunnerChoice
from oslo.inference.request import Request
from oslo.inference.scheduler import Scheduler
from oslo.kernels import native
from oslo.kernels.recurrent import backends
from oslo.mixers.flat.storage import STATES, WHOLE_CONTEXT
from oslo.modeling import passes
from oslo.modeling.mixin import drop_in
from oslo.nested import tensors_in
from oslo.planning.simulation import as_rank, on_shapes
from tests.inference.test_graphs import HYBRID, LLAMA, plain
from tests.support.device import Waits
from tests.support.ranks import in_new_process


class Operators(WatchesOperators):
    """Notes the shapes of each operator's tensors."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def run(self, operator, args, kwargs):
        result = operator(*args, **kwargs)
        self.shapes += [tuple(x.shape) for x in tensors_in((args, kwargs, result)) if x.is_floating_point()]
        return result


def mixed_step(model, pools, context):
    """Two answers with this context go on, while two prompts are read and sampled."""
    engine = InferenceEngine(model, Adapters(model, {}), choice=RunnerChoice(FlatRunner, needs=CacheNeeds(pools)))
    scheduler = Scheduler(engine.allocate(CacheSize(97, 512, 4, prefill_tokens=1024)), 4)

    def step():
        scheduled = scheduler.schedule()
        for output in engine.step(scheduled):
            scheduler.update(output)
        return [len(chunk.tokens) for chunk in scheduled.chunks]

    for key in (0, 1):
        scheduler.add(Request(key, [3 + key] * context, 9, group=key))
    step()
    scheduler.add(Request(2, [5] * 21, 9, group=2, temperature=0.7, top_p=0.9))
    scheduler.add(Request(3, [6] * 3, 9, group=3))
    passes = []
    with (
        model.model.norm.register_forward_hook(lambda *_: passes.append(None)),
        mock.patch.object(native, "launch", wraps=native.launch) as launch,
        Operators() as seen,
        Waits() as waits,
    ):
        counts = step()
    assert sorted(counts) == [1, 1, 3, 21]
    pages = [tuple(keys.shape) for keys, _ in engine.runner.storage.all_pages()]
    attentions = Counter(call.args[0] for call in launch.call_args_list)["paged_attention"]
    return len(passes), waits.places, seen.shapes, pages, attentions


def on_a_simulated_gpu(name):
    whole = plain(name)
    with as_rank(0, 1), warnings.catch_warnings(action="ignore"):
        with torch.device("meta"):
            model = drop_in(type(whole))(whole.config).to(torch.bfloat16)
        passes.shard(model, Layout(), Layout().mesh())
        model.fuse().eval()
        with mock.patch.object(native, "_is_simulating", False):  # its probe computes on the CPU
            prepare_for_flat_batches(model)
        pools = {WHOLE_CONTEXT: 1} | ({STATES: 1} if name == HYBRID else {})
        # Recurrences take a GPU's way: flash-linear-attention cannot run on shapes, so they get PyTorch's operations.
        as_gpu = mock.patch.multiple(backends, _is_on_gpu=lambda x: x.is_meta, _why_not_fla=lambda *_: "no GPU")
        with verified.checking(), on_shapes(), as_gpu:
            mixed_step(model, pools, 3)
            # In inference mode an observer gets operators whole, and cannot see the waits inside them.
            with mock.patch.object(torch, "inference_mode", torch.no_grad):
                return [mixed_step(model, pools, context) for context in (35, 403)]


@pytest.mark.parametrize("name", [LLAMA, HYBRID])
def test_a_mixed_step(name):
    short, long = in_new_process(on_a_simulated_gpu, name)
    passes, waits, shapes, pages, attentions = long
    assert passes == 1 and attentions == len(pages) > 0
    assert len(waits) == 1 and waits[0].startswith("sampling"), waits
    assert shapes == short[2]  # no tensor of PyTorch's grows with the context,
    assert not set(shapes) & set(pages)  # and none of its operators is given the pages
