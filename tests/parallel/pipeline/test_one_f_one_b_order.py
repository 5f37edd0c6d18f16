import pytest

from oslo.parallel.pipeline.cuts import balance
from oslo.parallel.pipeline.orders import FORWARD, one_forward_one_backward


@pytest.mark.parametrize("micro_batches", [1, 2, 3, 9])
@pytest.mark.parametrize("stage", range(4))
def test_a_stage_does_each_pass_once_and_holds_few_micro_batches(stage, micro_batches):
    held, done = [], []
    for step in one_forward_one_backward(stage, 4, micro_batches):
        if step.kind == FORWARD:
            held.append(step.micro_batch)
        else:
            assert held.pop(0) == step.micro_batch
            done.append(step.micro_batch)
        assert len(held) <= 4 - stage
    assert not held and done == list(range(micro_batches))


@pytest.mark.parametrize(
    ("blocks", "stages", "head_cost", "expected"),
    [(12, 2, 0, [6, 6]), (12, 2, 5.4, [9, 3]), (4, 4, 9, [1, 1, 1, 1]), (5, 2, 0, [2, 3]), (12, 3, 100, [5, 6, 1])],
)
def test_the_last_stage_gets_fewer_blocks_for_its_head(blocks, stages, head_cost, expected):
    assert balance([1] * blocks, stages, head_cost) == expected


def test_blocks_of_different_sizes_are_balanced_by_cost():
    assert balance([1, 1, 1, 1, 4, 4], 3, 0) == [4, 1, 1]
