"""One rank on a simulated GPU: the meta device, with a record of what would make the host wait for it."""

import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch

import oslo
from oslo.compat.torch_private import WatchesOperators
from oslo.distributed.layout import Layout
from oslo.families import verified
from oslo.modeling import passes
from oslo.modeling.mixin import drop_in
from oslo.nested import tensors_in
from oslo.planning.simulation import as_rank, on_shapes
from oslo.transfer import upload
from tests.support import models

aten = torch.ops.aten


def asking_frame():
    """The innermost one that is neither torch's nor an observer's."""
    frames = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
    observing = max(index for index, frame in enumerate(frames) if frame.name == "__torch_dispatch__")
    while frames[observing].name in ("run", "__torch_dispatch__", "__torch_function__"):
        observing -= 1
    return frames[observing]


class Waits(WatchesOperators):
    """Notes each read of a device's values, and each blocking copy to it, with the line that asked for it."""

    def __init__(self):
        super().__init__()
        self.places = []
        self.own = []  # those of the places that are in oslo

    def run(self, operator, args, kwargs):
        on_device = [tensor.is_meta for tensor in tensors_in((args, kwargs))]
        if operator is aten._to_copy.default and "device" in kwargs:
            is_upload = kwargs["device"].type == "meta"
            waits = is_upload != args[0].is_meta and not (is_upload and kwargs.get("non_blocking"))
        elif operator is aten.copy_.default:
            waits = len(set(on_device)) > 1 and not (args[0].is_meta and args[2:] == (True,))
        elif operator in (aten.index.Tensor, aten.index_put_.default):
            waits = any(index.dtype == torch.bool and index.is_meta for index in tensors_in(args[1]))
        else:
            reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
            waits = bool(reads) and any(on_device)
        if waits:
            frame = asking_frame()
            self.places.append(f"{Path(frame.filename).name}: {frame.line}")
            if Path(frame.filename).is_relative_to(Path(oslo.__file__).parent):
                self.own.append(f"{Path(frame.filename).name}: {frame.name}")
        return operator(*args, **kwargs)


def generate(model, prompts, tokens):
    """The meta device has no logits, so a processor supplies some, and `generate` can tell when to stop."""

    def choose_token_5(ids, scores):
        assert ids.shape[1] < prompts["input_ids"].shape[1] + tokens
        return upload(torch.nn.functional.one_hot(torch.full((len(ids),), 5), scores.shape[1]).float(), scores.device)

    output = model.eval().generate(**prompts, max_new_tokens=tokens, logits_processor=[choose_token_5])
    assert output.shape[1] == prompts["input_ids"].shape[1] + tokens


@contextmanager
def simulated(name, layout, rank=0, dtype=torch.bfloat16, options=None, **overrides):
    """Yields a rank's part of a fused model, and the `Waits` of the body. It needs a process with no group."""
    with as_rank(rank, layout.size), warnings.catch_warnings(action="ignore"):
        with torch.device("meta"):
            model = drop_in(type(models.plain(name, **overrides)))(models.config_for(name, **overrides)).to(dtype)
        chosen = Layout(micro_batch_size=2, **layout.arguments, **options or {})
        passes.shard(model, chosen, chosen.mesh())
        model.fuse().train()
        with verified.checking(), on_shapes(), Waits() as waits:  # no probe can run on shapes
            yield model, waits
