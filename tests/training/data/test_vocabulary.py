"""A token or a label that the model lacks is named with its record, on every rank. Added tokens need their rows."""

import pytest
import torch
import transformers

import oslo
from oslo.training import DatasetForTraining, GPTLMLoss, TrainConfig, Trainer
from oslo.training.data.feeding import make_feed
from oslo.training.data.loader import pad
from tests.support import models
from tests.support.models import Layout
from tests.support.training import GPT2, config_for, records


def message_for(layout, folder, case):
    name, data, arguments, settings = GPT2, records(), {}, {}
    field, value = {"label": ("labels", 101), "negative": ("labels", -1)}.get(case, ("input_ids", 101))
    data[13][field][-1] = value
    if case == "tokenised":
        data = DatasetForTraining({"tokens": item["input_ids"], "labels": item["labels"]} for item in data)[5:]
    elif case == "class":
        name = "GPT2ForSequenceClassification"
        data = DatasetForTraining({"tokens": [5, 6], "labels": 3 if index == 13 else 0} for index in range(20))
    elif case == "evaluation":
        data, arguments = records(), {"eval_dataset": data}
    elif case == "collated":
        arguments = {"collate_fn": pad}
    settings = {"held out": {"trainset_rate": 50}, "packed": {"packing": True}}.get(case, {})
    with pytest.raises(ValueError) as caught:
        Trainer(models.sharded(name, layout), config_for(layout, folder, **settings), data, **arguments).train()
    return str(caught.value)


TOKEN = "Record 13: it has the token 101, but the model's vocabulary is 0 to 100"


@pytest.mark.parametrize(
    ("layout", "case", "words"),
    [
        *((Layout(1, 1), case, TOKEN) for case in ("list", "tokenised", "held out", "packed", "collated")),
        (Layout(1, 1), "label", "Record 13: it has the label 101, but the model's vocabulary is 0 to 100"),
        (Layout(1, 1), "negative", "Record 13: it has the label -1"),
        (Layout(1, 1), "class", "Record 13: it has the label 3, but the model's classes are 0 to 2"),
        (Layout(2, 1, 2), "list", TOKEN),
        (Layout(1, 2, 2), "evaluation", TOKEN),
    ],
    ids=lambda value: str(value)[:12],
)
def test_the_record_is_named_on_every_rank(ranks, tmp_path, layout, case, words):
    assert all(words in message for message in ranks.run(layout.size, message_for, layout, tmp_path, case))


def labels_under_another_ignore_index():
    data = [{"input_ids": [5, 6, 7], "labels": [-1, -1, 7]}]
    feed = make_feed(oslo.parallelize(models.plain(GPT2)), TrainConfig(), data, None, False, None, None, GPTLMLoss(-1))
    return feed.loader.step(0, 0)[0][0]["labels"]


def test_a_loss_may_ignore_another_label(ranks):
    assert torch.equal(ranks.run(1, labels_under_another_ignore_index)[0], torch.tensor([[-1, -1, 7]]))


def with_added_tokens(folder):
    config = TrainConfig.from_pretrained(folder, add_tokens=["<a>"], trainset_rate=0)
    model, plain_tokenizer = config.build_model(), transformers.AutoTokenizer.from_pretrained(folder)
    with pytest.raises(ValueError, match=r"has add_tokens, but the dataset was tokenised without.*build_tokenizer"):
        Trainer(model, config, DatasetForTraining(["<a>"], plain_tokenizer))
    data = DatasetForTraining(["<a>"], config.build_tokenizer())
    with pytest.raises(ValueError, match="there are 50258 tokens, and the model has 50257"):
        Trainer(TrainConfig.from_pretrained(folder).build_model(), config, data)
    with pytest.raises(ValueError, match="ignore_fields has 'weight', but the dataset was made without"):
        Trainer(model, config.model_copy(update={"ignore_fields": ["weight"]}), data)
    given = make_feed(model, config, records(), None, False, None, plain_tokenizer).tokenizer
    return len(Trainer(model, config, data).tokenizer), len(given), len(plain_tokenizer), model.config.vocab_size


def test_from_python_the_tokenizer_and_the_model_must_both_have_the_added_tokens(ranks, small_gpt2):
    assert ranks.run(1, with_added_tokens, small_gpt2) == [(50258, 50258, 50257, 50258)]
