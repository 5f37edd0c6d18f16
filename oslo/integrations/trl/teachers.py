"""Gets each rank of a student what it needs from a teacher, which may be at any other layout.

That is the input of the teacher's head, and that head's weights for the tokens that the student's head has on this
rank. Neither model's logits travel.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.call_context import Batch
from oslo.compat.wrapped import model_in
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects, send_and_receive
from oslo.distributed.mesh import Mesh
from oslo.parallel.data.choice import engine_of
from oslo.parallel.data.engine import mesh_of
from oslo.parallel.tensor.layers import VocabParallelHead
from oslo.runtime.batch import to_device
from oslo.runtime.losses.distillation import Lesson, TeacherHead, call_with_head
from oslo.runtime.losses.lm_loss import HeadArguments
from oslo.runtime.losses.tasks import IGNORED, CausalLm
from oslo.transfer import upload


def head_tokens(model: PreTrainedModel) -> range:
    """The tokens whose logits the model computes on this rank. A stage without the head has none."""
    placement = getattr(model, "_placement", None)
    if placement is not None and placement.stage is not None and not placement.stage.is_last:
        return range(0)
    head = model.get_output_embeddings()
    return head.tokens if isinstance(head, VocabParallelHead) else range(head.out_features)


class Teacher:
    """A frozen model that is whole on every rank, or parallel.

    Attributes:
        model: the transformers model inside any adapter or wrapper.
    """

    def __init__(self, module: nn.Module, student: PreTrainedModel) -> None:
        """Call it on every rank."""
        self._module = module
        self._student = student
        models = (part for part in module.modules() if isinstance(part, PreTrainedModel))
        self.model: PreTrainedModel = model_in(module) or next(models)
        self._mesh: Mesh | None = getattr(self.model, "mpu", None)
        self._turns = 1  # the most replicas of the student that one replica of the teacher serves
        if self._mesh is None:
            return
        if getattr(student, "mpu", None) is None:
            raise ValueError("A parallel teacher needs a parallel student. Give the trainer a layout.")
        served = set(all_gather_objects(mesh_of(student).data.rank, self._mesh.replica))
        self._turns = max(all_gather_objects(len(served), self._mesh.world))

    @torch.no_grad()
    def lesson(self, batch: Batch, rows: Sequence[int], temperature: float, builds_logits: bool) -> Lesson | None:
        """For some rows of the student's batch, which has labels. None if there are no rows. Call it on every rank."""
        if not rows and not self._needs_every_rank():
            return None
        self._module.eval()
        run_rows = list(rows) or [0]
        is_whole_batch = len(run_rows) == len(batch["labels"])  # the images of a batch have no rows to choose by
        own = batch if is_whole_batch else {name: value[run_rows] for name, value in batch.items()}
        head = TeacherHead(self.model, temperature, builds_logits)
        states = self._states(head, own)
        weights = (None,) if builds_logits else self._head_for_student(head.arguments)
        if not rows:
            return None

        is_scored = CausalLm().targets(own).cpu() != IGNORED
        positions = is_scored.flatten().nonzero()[:, 0]
        places = torch.full(batch["labels"].shape, -1, device="cpu")
        places[run_rows] = torch.where(is_scored, is_scored.flatten().cumsum(0).view_as(is_scored) - 1, -1)
        device = batch["input_ids"].device
        return Lesson(places, states.flatten(0, 1)[upload(positions, states.device)].to(device), *weights)

    def _needs_every_rank(self) -> bool:
        if self._mesh is None:
            return False
        return self._turns > 1 or self._mesh.expert.size > 1 or engine_of(self.model).partitions_weights

    def _states(self, head: TeacherHead, batch: Batch) -> Tensor:
        """A replica of the teacher that spans several of the student's takes their batches in turn."""
        if self._mesh is None or self._turns == 1:
            return call_with_head(self._module, self.model, head, batch)["states"]
        own_replica = mesh_of(self._student).data.rank
        on_host = {name: value.cpu() for name, value in batch.items()}
        batches = dict(all_gather_objects((own_replica, on_host), self._mesh.replica))
        order = sorted(batches)
        for replica in order + order[-1:] * (self._turns - len(order)):  # under FSDP2 all must call equally often
            output = call_with_head(self._module, self.model, head, to_device(batches[replica], self._mesh.device))
            if replica == own_replica:
                states = output["states"]
        return states

    def _head_for_student(self, held: HeadArguments | None) -> tuple[Tensor, Tensor | None, float | None]:
        """The weight, the bias and the soft cap. They are read afresh, since a callback may change the teacher."""
        wanted = head_tokens(self._student)
        if self._mesh is not None and self._mesh.model.size > 1:
            return _exchanged(held, head_tokens(self.model), wanted, self._mesh.model, self._mesh.device)
        assert held is not None
        rows = slice(wanted.start, wanted.stop)
        return held["weight"][rows], None if held["bias"] is None else held["bias"][rows], held["soft_cap"]


class _HeadPart(NamedTuple):
    """What a rank tells the others of the teacher's head."""

    held: range
    wanted: range
    outlines: list[Tensor] | None  # on the meta device: its weight and any bias
    soft_cap: float | None


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _rows_of(tensor: Tensor, has: range, tokens: range) -> Tensor:
    return tensor[tokens.start - has.start : tokens.stop - has.start]


def _exchanged(
    head: HeadArguments | None, held: range, wanted: range, axis: Axis, device: torch.device
) -> tuple[Tensor, Tensor | None, float | None]:
    """Sends each rank the rows that it wants and does not hold. At the student's own layout nothing is sent."""
    own = [] if head is None else [one.detach() for one in (head["weight"], head["bias"]) if one is not None]
    outlines = [one.to("meta") for one in own] or None
    own_part = _HeadPart(held, wanted, outlines, None if head is None else head["soft_cap"])
    parts: list[_HeadPart] = all_gather_objects(own_part, axis)
    holder = next(part for part in parts if part.outlines is not None)

    def is_served(part: _HeadPart) -> bool:
        return part.outlines is not None and _overlap(part.held, part.wanted) == part.wanted

    def sent(source: _HeadPart, target: _HeadPart) -> range:
        """Of the ranks that hold the same tokens, the first sends them."""
        is_first = source is next(part for part in parts if part.held == source.held)
        return _overlap(source.held, target.wanted) if is_first and not is_served(target) else range(0)

    own_part = parts[axis.rank]
    if is_served(own_part):
        results = [_rows_of(one, held, wanted) for one in own]
    else:
        likes = cast(list[Tensor], holder.outlines)
        results = [like.new_empty(len(wanted), *like.shape[1:], device=device) for like in likes]
    transfers = []
    for rank, part in zip(axis.ranks, parts, strict=True):
        outgoing = [_rows_of(one, held, sent(own_part, part)) for one in own] if sent(own_part, part) else []
        incoming = [_rows_of(one, wanted, sent(part, own_part)) for one in results] if sent(part, own_part) else []
        if part is own_part:
            for place, values in zip(incoming, outgoing, strict=True):
                place.copy_(values)
        else:
            transfers += [dist.P2POp(dist.isend, one.contiguous(), rank, axis.group) for one in outgoing]
            transfers += [dist.P2POp(dist.irecv, one, rank, axis.group) for one in incoming]
    send_and_receive(transfers)
    return results[0], results[1] if len(results) > 1 else None, holder.soft_cap
