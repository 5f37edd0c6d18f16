import math

import pytest
import torch
import transformers
from torch.utils.data import ConcatDataset, Subset

import oslo
from oslo.training import (
    AccuracyMetric,
    BaseMetric,
    DatasetForTraining,
    DecodeMetric,
    EvaluatorForClassification,
    EvaluatorForGeneration,
    EvaluatorForPerplexity,
    PPLMetric,
    TrainConfig,
    Trainer,
)
from oslo.training.checkpoints.output_folder import Retention
from oslo.training.state import TrainerState
from tests.support import models
from tests.support.models import Layout
from tests.support.training import GPT2, records, zero


class Targets(BaseMetric):
    def reset(self):
        self.seen = []

    def update(self, result):
        self.seen += result["target"] if "target" in result else [result["targets"]]

    def get_metric(self):
        return self.seen


def perplexity(layout, rows, values):
    model, config = models.sharded(GPT2, layout, True).train(), TrainConfig(eval_batch_size=rows, **values)
    evaluator = EvaluatorForPerplexity(model, config, records(9), {"ppl": PPLMetric(), "targets": Targets()})
    trainer = Trainer(model, config, evaluators=[evaluator])
    results = trainer.eval()
    assert results == trainer.eval() and all(module.training for module in model.modules())
    return results


@pytest.mark.parametrize(
    ("layout", "rows", "values"),
    [(Layout(1, 1, 2), 5, {}), (Layout(1, 2, 2), 5, {}), (Layout(2, 1, 2), 4, {"ds_config": zero(3)})],
    ids=["replicas", "stages", "ZeRO 3, with a replica that runs out"],
)
def test_perplexity_counts_each_of_nine_records_once_by_its_tokens(ranks, layout, rows, values):
    model = models.plain(GPT2).eval()
    counts = [int((row["labels"][1:] != -100).sum()) for row in records(9)]
    losses = [model(**{key: value[None] for key, value in row.items()}).loss.item() for row in records(9)]
    expected = math.exp(sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts))
    for results in ranks.run(layout.size, perplexity, layout, rows, values):
        assert results["ppl"] == pytest.approx(expected, rel=1e-5) and sum(results["targets"]) == sum(counts)


PAIRS = [
    {"input": "Is it " + "very " * count + "cold?", "output": " yes" if count % 2 else " no way"} for count in range(5)
]
CHOICES = [" yes", " no way"]


def lively(folder):
    return models.randomized(transformers.AutoModelForCausalLM.from_pretrained(folder))


def language_results(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, config = oslo.parallelize(lively(folder), pipeline_parallel_size=2), TrainConfig(eval_batch_size=2)
    data = DatasetForTraining([*PAIRS, {"text": "Once upon"}], tokenizer)
    metrics = {"decode": DecodeMetric(), "targets": Targets()}
    generated = EvaluatorForGeneration(model, config, data, metrics, generation_config={"max_new_tokens": 4}).eval()
    metrics = {"accuracy": AccuracyMetric(), "chosen": DecodeMetric()}
    return generated | EvaluatorForClassification(model, config, data[:5], metrics, choices=CHOICES).eval()


def test_generation_and_choices_are_those_of_each_prompt_alone(ranks, small_gpt2):
    model, tokenizer = lively(small_gpt2), transformers.AutoTokenizer.from_pretrained(small_gpt2)

    def continued(text):
        prompt = tokenizer(text, return_tensors="pt")
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=4)[0, -4:])

    def score(prompt, choice):
        ids, count = torch.tensor([tokenizer(prompt + choice)["input_ids"]]), len(tokenizer(choice)["input_ids"])
        return model(ids).logits[0, -count - 1 : -1].log_softmax(-1).gather(1, ids[0, -count:, None]).sum()

    chosen = [max(CHOICES, key=lambda choice: score(pair["input"], choice)) for pair in PAIRS]
    expected = {
        "decode": [*(continued(pair["input"]) for pair in PAIRS), continued("Once upon")],
        "targets": [*(pair["output"] for pair in PAIRS), ""],
        "chosen": chosen,
        "accuracy": sum(choice == pair["output"] for choice, pair in zip(chosen, PAIRS, strict=True)) / 5,
    }
    assert ranks.run(4, language_results, small_gpt2) == [expected] * 4


CLASSIFIER = "GPT2ForSequenceClassification"
LABELLED = [{"tokens": row["input_ids"], "labels": index % 3} for index, row in enumerate(records(9))]


def accuracy():
    model = models.sharded(CLASSIFIER, Layout(2, 1, 2))
    return EvaluatorForClassification(model, TrainConfig(eval_batch_size=5), DatasetForTraining(LABELLED)).eval()


def test_a_classifiers_accuracy(ranks):
    model = models.plain(CLASSIFIER).eval()
    right = sum(model(row["tokens"][None]).logits.argmax().item() == row["labels"] for row in LABELLED)
    assert 0 < right < 9 and ranks.run(4, accuracy) == [{"accuracy": right / 9}] * 4


def results_over_the_limit(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, config = oslo.parallelize(lively(folder)), TrainConfig(max_seq_len=62, report_to=[], save_per_n_steps=1)
    fits, long_prompt = PAIRS[0], {"input": " a" * 100, "output": " yes"}
    data = DatasetForTraining([fits, long_prompt, {"input": " a" * 55, "output": " no" * 20}], tokenizer)
    generation = EvaluatorForGeneration(model, config, data, generation_config={"max_new_tokens": 10})
    evaluators = [EvaluatorForPerplexity(model, config, data), generation]
    wrapped = ConcatDataset([Subset(data.within(62), [1]), data.within(62)])
    return [
        *(evaluator.eval() for evaluator in evaluators),
        EvaluatorForClassification(model, config, data, choices=[" yes", " no" * 12]).eval(),
        EvaluatorForGeneration(model, config, data[:1], generation_config={"max_new_tokens": 1}).eval(),
        EvaluatorForPerplexity(model, config, wrapped).eval(),
        Trainer(model, config, evaluators=evaluators).eval(),
    ]


def test_what_does_not_fit_is_counted_in_the_result(ranks, small_gpt2):
    (results,) = ranks.run(1, results_over_the_limit, small_gpt2)
    counts = [{name: value for name, value in result.items() if type(value) is int} for result in results]
    cut = {"truncated_records": 1, "dropped_records": 1}
    prompted = cut | {"shortened_prompts": 1}
    assert counts[:4] == [cut, prompted, prompted, {"targets_over_max_new_tokens": 1}]
    assert counts[4] == {"truncated_records": 2, "dropped_records": 1}
    assert counts[5] == {f"{name}_{n}": 1 for n, names in enumerate([cut, prompted], 1) for name in names}


def test_a_count_never_decides_which_checkpoint_is_best():
    retention = Retention(TrainConfig(save_per_n_steps=1), TrainerState(step=1), [])
    assert retention.score({"decode": ["a"], "truncated_records_1": 2, "loss": 0.5}) == 0.5
