"""`modules_to_save` on the embedding and the head, which is how an adapter trains added tokens."""

import itertools

import pytest

from tests.adapters.test_adapters import LLAMA, check, lora
from tests.support.models import Layout

ENDS = {"both": ["embed_tokens", "lm_head"], "embedding": ["embed_tokens"], "head": ["lm_head"]}
LAYOUTS = [
    Layout(1, 1),
    Layout(2, 1, sequence=True),
    Layout(1, 2),
    Layout(1, 2, schedule="interleaved"),
    Layout(2, 2, schedule="zero_bubble"),
]
QUICK = [(LAYOUTS[1], "both", False), (LAYOUTS[2], "head", True), (LAYOUTS[3], "embedding", True)]


@pytest.mark.parametrize(
    ("layout", "ends", "is_tied"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
        for case in itertools.product(LAYOUTS, ENDS, (False, True))
    ],
    ids=str,
)
def test_copies_of_the_ends_train_as_in_stock_peft(ranks, tmp_path, layout, ends, is_tied):
    config = lora(target_modules=["q_proj"], modules_to_save=ENDS[ends])
    check(ranks, tmp_path, (LLAMA, {"tie_word_embeddings": is_tied}), config, layout, fused=True)
