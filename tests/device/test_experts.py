"""What a block of Qwen3-30B-A3B does on one of eight expert ranks."""

from collections import Counter
from unittest import mock

import peft
import torch
import transformers

import oslo
from oslo.compat.torch_private import WatchesOperators
from oslo.kernels import native
from oslo.nested import tensors_in
from tests.support.device import simulated
from tests.support.models import Layout
from tests.support.ranks import in_new_process

QWEN3 = "Qwen3MoeForCausalLM"
TOKENS = 8192
SIZES = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
_PRODUCTS = ("mm", "_grouped_mm")
_MOVE_NOTHING = ("empty", "empty_like", "new_empty", "empty_strided", "detach", "_unsafe_view")


class BytesMoved(WatchesOperators):
    """Counts, by operator or kernel, each byte that is read or written outside the products, or sent."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def run(self, operator, args, kwargs):
        result = operator(*args, **kwargs)
        name = operator.__name__.partition(".")[0]
        if not operator.is_view and name not in (*_PRODUCTS, *_MOVE_NOTHING):
            self.note(name, args, result)
        return result

    def note(self, name, *tensors):
        self.counts[name] += sum(tensor.nbytes for tensor in tensors_in(tensors))


def moved_by_a_mixture():
    with simulated(QWEN3, Layout(1, 1, 8, expert=8), num_hidden_layers=1, **SIZES) as (model, waits):
        x = torch.empty(1, TOKENS, SIZES["hidden_size"], dtype=torch.bfloat16, device="meta", requires_grad=True)
        with BytesMoved() as moved, mock.patch.object(native, "launch", lambda *given: moved.note(*given[:3])):
            model.model.layers[0].mlp(x).backward(torch.empty_like(x))
        return moved.counts, waits.places


def test_it_moves_under_9_gb_outside_its_products_and_waits_once():
    counts, waits = in_new_process(moved_by_a_mixture)
    assert sum(counts.values()) < 9e9, counts.most_common(8)
    assert len(waits) == 1


def widths_of_grouped_products(rank):
    config = {"num_hidden_layers": 1, "hidden_size": 48, "moe_intermediate_size": 16, "head_dim": 8}
    lora = peft.LoraConfig(r=rank, target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
    ids = torch.ones(1, 16, dtype=torch.long)
    with simulated(QWEN3, Layout(1, 1), **config) as (model, _):
        adapted = oslo.get_peft_model(model, lora)
        product = transformers.integrations.moe._grouped_mm
        with mock.patch.object(transformers.integrations.moe, "_grouped_mm", wraps=product) as calls:
            adapted(input_ids=ids, labels=ids).loss.backward()
    return {size for call in calls.call_args_list for size in call.args[1].shape[1:]}


def test_lora_of_any_rank_gives_the_grouped_product_rows_of_whole_16_bytes():
    assert in_new_process(widths_of_grouped_products, 3) == {8, 16, 32, 48}
