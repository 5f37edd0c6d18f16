"""The order in which a stage works through micro-batches."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Slot:
    """A pass over one micro-batch. It receives from one neighbour, computes, and sends to the other."""

    is_forward: bool
    micro_batch: int
    # The send goes out together with the next slot's receive, which is from the same neighbour. Sent alone, it could
    # wait for a neighbour that is itself waiting to send.
    holds_send: bool


def one_forward_one_backward(stage: int, stages: int, micro_batches: int) -> list[Slot]:
    """1F1B: after filling the pipeline a stage alternates, so it holds at most `stages - stage` micro-batches."""
    ahead = min(stages - stage - 1, micro_batches)
    # (is_forward, micro-batch): `ahead` forward passes to warm up, then one of each, then the last backward passes.
    order = [(True, index) for index in range(ahead)]
    for index in range(micro_batches):
        if index + ahead < micro_batches:
            order.append((True, index + ahead))
        order.append((False, index))
    following = [is_forward for is_forward, _ in order[1:]] + [False]
    return [
        Slot(is_forward, index, holds_send=is_forward != next_is_forward)
        for (is_forward, index), next_is_forward in zip(order, following, strict=True)
    ]
