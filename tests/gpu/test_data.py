"""DDP, FSDP2 and ZeRO, alone and over tensor ranks or stages."""

import torch

from tests.gpu.support import LLAMA, MARKS, cases, check_mixed_precision, check_training
from tests.support.engines import Recipe
from tests.support.models import Layout

pytestmark = MARKS
REPLICAS, TENSOR, STAGES = Layout(1, 1, 2), Layout(2, 1, 2), Layout(1, 2, 2)


@cases(
    (REPLICAS, Recipe("ddp")),
    (REPLICAS, Recipe("fsdp")),
    (REPLICAS, Recipe("fsdp", LLAMA, offload=True)),
    (TENSOR, Recipe("ddp", LLAMA)),
    (STAGES, Recipe("ddp")),
    (TENSOR._replace(sequence=True), Recipe("fsdp", LLAMA)),
    (STAGES, Recipe("fsdp")),
    (STAGES._replace(schedule="zero_bubble"), Recipe("fsdp", LLAMA)),
    (Layout(1, 1, 4), Recipe("hsdp")),
    (STAGES, Recipe("zero1")),
    (REPLICAS, Recipe("zero2")),
    (REPLICAS, Recipe("zero3", LLAMA)),
)
def test_training_gives_the_reference_weights(ranks, layout, recipe):
    check_training(ranks, recipe, layout)


@cases((REPLICAS, Recipe("ddp", autocast=True)), (STAGES, Recipe("fsdp", LLAMA, dtype=torch.bfloat16)))
def test_training_in_bf16_stays_near_fp32(ranks, layout, recipe):
    check_mixed_precision(ranks, recipe, layout)
