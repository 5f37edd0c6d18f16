import itertools
import os
import pickle
import tempfile

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate

import oslo
from oslo.data.token_file import READING_MODES
from tests.data.files import write
from tests.runtime.losses.test_heads import tiny
from tests.support import models
from tests.support.compare import assert_same, error_from, gradients
from tests.support.models import LANGUAGE_MODELS, Layout

seeded = settings(derandomize=True, deadline=None, database=None)


def numbered(lengths):
    """Documents in which every token is another number."""
    tokens = itertools.count(3)
    return [list(itertools.islice(tokens, length)) for length in lengths]


def tokens_of(dataset):
    return [token for item in dataset for token in item["input_ids"].tolist()]


@seeded
@given(
    lengths=st.lists(st.integers(0, 12), min_size=1, max_size=20),
    length=st.integers(1, 9),
    seed=st.none() | st.integers(),
    mode=st.sampled_from(READING_MODES),
)
def test_each_token_is_served_once_in_whole_documents(lengths, length, seed, mode):
    assume(sum(lengths) >= length)
    documents = {document[0]: document for document in numbered(lengths) if document}
    with tempfile.TemporaryDirectory() as folder:
        dataset = oslo.DatasetForCausalLM(write(f"{folder}/a", numbered(lengths)), length, mode, seed=seed)
        served = tokens_of(dataset)
        assert served == tokens_of(pickle.loads(pickle.dumps(dataset)))
    assert len(served) == len(set(served)) == sum(lengths) // length * length
    assert served == [token for first in served for token in documents.get(first, ())][: len(served)]
    assert seed is not None or served == sorted(served)


def test_seeds_and_splits(tmp_path):
    prefix = write(tmp_path / "a", numbered([2] * 10))
    first, again, other = (tokens_of(oslo.DatasetForCausalLM(prefix, 2, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other and first[:6] == [7, 8, 19, 20, 11, 12]
    train = oslo.DatasetForCausalLM(prefix, 2, end_weight=0.8, seed=0)
    assert sorted(tokens_of(train)) + tokens_of(oslo.DatasetForCausalLM(prefix, 2, start_weight=0.8)) == sorted(first)
    assert {name: value.tolist() for name, value in train[-1].items()}.keys() == {
        "input_ids",
        "attention_mask",
        "labels",
    }
    with pytest.raises(ValueError, match=r"The test split of .* has 2 tokens in 1 documents, which is less than one"):
        oslo.DatasetForCausalLM(prefix, 3, split_type="test", start_weight=0.9)


def open_own_copy(root):
    folder = write(root / str(dist.get_rank()) / "a", numbered([5, 3, 9, 4])).parent
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}
    served = tokens_of(oslo.DatasetForCausalLM(folder / "a", 4, seed=1))
    assert {path: os.stat(path).st_mtime_ns for path in (folder, *folder.iterdir())} == before
    return served


def test_ranks_that_share_no_disk_agree_and_write_nothing(ranks, tmp_path):
    first, *others = ranks.run(3, open_own_copy, tmp_path)
    assert len(first) == 20 and others == [first] * 2


def model_of(name, key, layout, fused):
    return tiny(name, key, layout, output_router_logits=False) if key else models.sharded(name, layout, fused).train()


def packed_step(name, key, layout, fused, batch):
    model = model_of(name, key, layout, fused)
    return oslo.forward_backward(model, **batch), gradients(model)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("name", "key", "layout", "fused"),
    [
        *((name, None, Layout(2, 2), fused) for name in LANGUAGE_MODELS for fused in (False, True)),
        ("GPT2LMHeadModel", None, Layout(1, 1), False),
        ("LlamaForCausalLM", None, Layout(2, 2, schedule="zero_bubble", sequence=True), True),
        ("Qwen3ForCausalLM", "qwen3", Layout(2, 2), True),
        ("MistralForCausalLM", "mistral", Layout(2, 2), True),
    ],
    ids=str,
)
def test_isolated_documents_give_the_loss_and_gradients_that_they_have_alone(ranks, tmp_path, name, key, layout, fused):
    dataset = oslo.DatasetForCausalLM(write(tmp_path / "a", numbered([5, 1, 9, 3, 14, 4])), 9, isolate_documents=True)
    batch, model = default_collate(list(dataset)), model_of(name, key, None, False)
    pieces = batch["input_ids"].flatten().tensor_split((batch["position_ids"].flatten() == 0).nonzero()[1:, 0])
    targets = sum(len(piece) - 1 for piece in pieces)
    loss = sum(model(piece[None], labels=piece[None], num_items_in_batch=targets).loss for piece in pieces)
    loss.backward()
    assert_same(ranks.run(layout.size, packed_step, name, key, layout, fused, batch), (loss.detach(), gradients(model)))


def test_a_model_that_ignores_position_ids_refuses_isolated_documents(ranks):
    batch = {"input_ids": torch.ones(1, 4).long(), "labels": torch.ones(1, 4).long()}
    batch["position_ids"] = torch.tensor([[0, 1, 0, 1]])
    errors = ranks.run(2, error_from, packed_step, "BloomForCausalLM", "bloom", Layout(1, 2), True, batch)
    assert all("not known to keep packed documents apart" in error for error in errors), errors


@seeded
@given(data=st.data(), sizes=st.lists(st.integers(1, 40), min_size=1, max_size=8))
def test_a_blend_keeps_to_its_weights_over_every_prefix(data, sizes):
    weights = data.draw(st.none() | st.tuples(*[st.just(0) | st.floats(0.01, 10)] * len(sizes)).filter(any))
    parts = [[(which, index) for index in range(size)] for which, size in enumerate(sizes)]
    blend = list(oslo.DatasetBlender(parts, weights))
    shares = np.array(weights or sizes) / sum(weights or sizes)
    counts = np.eye(len(sizes))[[which for which, _ in blend]].cumsum(0)
    bound = 1 if len(sizes) <= 3 else (1 + shares * len(sizes)) / 2
    assert len(blend) == sum(sizes) and (abs(counts - np.arange(1, len(blend) + 1)[:, None] * shares) <= bound).all()
    for which, part in enumerate(parts):
        served = [item for item in blend if item[0] == which]
        assert served == (list(itertools.islice(itertools.cycle(part), len(served))) if weights else part)


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")], [1, 1]])
def test_weights_that_cannot_be_kept_are_refused(weights):
    with pytest.raises(ValueError, match=r"Give a weight of 0 or more|Dataset 1 is empty"):
        oslo.DatasetBlender([[1], []], weights)
