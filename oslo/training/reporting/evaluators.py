"""Runs a model over a dataset, and adds up the results in metrics.

The replicas share the records. On every rank, a metric is given each record once, in the dataset's order.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from oslo.compat.wrapped import model_in
from oslo.data.blender import Items
from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.random import derive_seed
from oslo.families.vision import PIXELS
from oslo.runtime.losses import router_loss
from oslo.runtime.losses.tasks import IGNORED
from oslo.training.building import length_limit
from oslo.training.config import TrainConfig
from oslo.training.data.dataset import DatasetForTraining
from oslo.training.data.loader import Collate, ParallelDataLoader, pad, pad_token_of
from oslo.training.data.parts import truncated_and_dropped
from oslo.training.data.tokenizing import ExampleTokenizer
from oslo.training.data.vocabulary import VocabularyCheck
from oslo.training.loss import Targets
from oslo.training.reporting.prompting import evaluating, generation_settings, prompt_room, prompts_and_answers
from oslo.training.state import TrainedModel

# What did not fit. Each is in an evaluator's result unless it is zero.
COUNTS = ("truncated_records", "dropped_records", "shortened_prompts", "targets_over_max_new_tokens")


class BaseMetric:
    """Adds up what an evaluator makes of each batch. Subclass it with `reset`, `update` and `get_metric`."""

    greater_is_better = True

    def reset(self) -> None:
        """Called before each evaluation."""

    def update(self, result: dict[str, Any]) -> None:
        """Adds one batch to the metric.

        Args:
            result: what the evaluator's `eval_fn` made of it.
        """
        raise NotImplementedError

    def get_metric(self) -> Any:
        raise NotImplementedError


class LossMetric(BaseMetric):
    """The mean over all targets, so that a long record counts for more."""

    greater_is_better = False
    _total, _targets = 0.0, 0

    def reset(self) -> None:
        self._total = 0.0
        self._targets = 0

    def update(self, result: dict[str, Any]) -> None:
        self._total += result["loss"] * result["targets"]
        self._targets += result["targets"]

    def get_metric(self) -> float:
        return self._total / self._targets if self._targets else math.nan


class PPLMetric(LossMetric):
    """Perplexity: e to the power of the mean loss over all targets."""

    def get_metric(self) -> float:
        return math.inf if (loss := super().get_metric()) > 700 else math.exp(loss)


class AccuracyMetric(BaseMetric):
    """The share of predictions that equal their target. Space around a text does not count."""

    _right = _all = 0

    def reset(self) -> None:
        self._right = self._all = 0

    def update(self, result: dict[str, Any]) -> None:
        for pair in zip(result["pred"], result["target"], strict=True):
            predicted, target = (one.strip() if isinstance(one, str) else one for one in pair)
            self._right += bool(predicted == target)
            self._all += 1

    def get_metric(self) -> float:
        return self._right / self._all if self._all else math.nan


class DecodeMetric(BaseMetric):
    """The generated texts, one for each record."""

    _texts: tuple[str, ...] = ()

    def reset(self) -> None:
        self._texts = ()

    def update(self, result: dict[str, Any]) -> None:
        self._texts += tuple(result["pred"])

    def get_metric(self) -> list[str]:
        return list(self._texts)


class Evaluator:
    """Scores a model on a dataset. Subclass it with `eval_fn`, whose results go to the metrics.

    Call `eval` on every rank. Beside the metrics, its result counts any records that did not fit, as
    `truncated_records` and `dropped_records`.

    Args:
        model: from oslo, with or without an adapter.
        config: the run's `TrainConfig`.
        dataset: the records to score.
        metrics: by the names that their results get. By default, the class's own.
        tokenizer: by default, the dataset's.
        collate_fn: makes a batch from a list of items, in place of padding them.
    """

    _scores_labels = False  # whether the model gets the labels, which must then be among its classes
    _prompts = False  # whether it asks for each record's last answer

    def __init__(
        self,
        model: TrainedModel,
        config: TrainConfig,
        dataset: Items,
        metrics: Mapping[str, BaseMetric] | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        collate_fn: Collate | None = None,
    ) -> None:
        self.model = model
        self.config = config
        self.collate_fn = collate_fn
        self.tokenizer: Any = getattr(dataset, "tokenizer", None) if tokenizer is None else tokenizer
        self.metrics = dict(self.default_metrics() if metrics is None else metrics)
        if isinstance(dataset, DatasetForTraining):
            dataset = (dataset.last_sequences() if self._prompts else dataset).within(length_limit(config, model))
        self.dataset = dataset
        if not len(self.dataset):
            raise ValueError(f"The dataset of {type(self).__name__} has no record with a target within max_seq_len.")

    def default_metrics(self) -> dict[str, BaseMetric]:
        return {}

    def eval_fn(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Runs the model on one batch.

        Args:
            batch: padded on the right.

        Returns:
            What the metrics get: plain values, or tensors on the CPU.
        """
        raise NotImplementedError

    def _prompts_and_answers(self, batch: dict[str, Any]) -> tuple[list[list[int]], list[list[int]]]:
        if PIXELS in batch:
            raise ValueError(f"{type(self).__name__} prompts with text alone, and a record has images. Use perplexity.")
        pairs = list(prompts_and_answers(batch, self.tokenizer, getattr(self.dataset, "stop_tokens", ())))
        return [prompt for prompt, _ in pairs], [answer for _, answer in pairs]

    def eval(self) -> dict[str, Any]:
        model, config = self.model, self.config
        if (mesh := getattr(model, "mpu", None)) is None:
            raise ValueError("An evaluator needs a parallel model. Use config.build_model(), or oslo.parallelize.")
        rows = config.eval_batch_size or config.train_micro_batch_size
        token = pad_token_of(model.config)
        loader = ParallelDataLoader(self.dataset, rows, pad_token_id=token, collate_fn=self.collate_fn, mpu=mesh)
        VocabularyCheck(model_in(model), checks_labels=self._scores_labels).guard(loader)
        results = []
        with evaluating(model, config, derive_seed(config.seed, "evaluation", mesh.data.rank)):
            for step in range(len(loader)):
                ((batch, counts),) = loader.step(0, step)
                result = self.eval_fn(batch)  # even if it does not count, since ZeRO 3 needs every replica
                results.append(result if counts else None)
        in_order = [result for turn in zip(*all_gather_objects(results, mesh.data), strict=True) for result in turn]
        counted = list(filter(None, in_order))
        for metric in self.metrics.values():
            metric.reset()
            for result in counted:
                metric.update(result)
        return {name: metric.get_metric() for name, metric in self.metrics.items()} | self._counts(counted)

    def _counts(self, results: list[dict[str, Any]]) -> dict[str, int]:
        counts = {name: sum(result.get(name, 0) for result in results) for name in COUNTS}
        counts["truncated_records"], counts["dropped_records"] = truncated_and_dropped(self.dataset)
        return {name: count for name, count in counts.items() if count}


class EvaluatorForPerplexity(Evaluator):
    """Gives its metrics each batch's mean `loss`, and the number of its `targets`."""

    _scores_labels = True

    def default_metrics(self) -> dict[str, BaseMetric]:
        return {"loss": LossMetric(), "ppl": PPLMetric()}

    def eval_fn(self, batch: dict[str, Any]) -> dict[str, Any]:
        base = model_in(self.model)
        batch, count = Targets(self.model, base).prepare(batch)
        if router_loss.is_wanted(base, batch):
            batch[router_loss.SWITCH] = False
        return {"loss": self.model(**batch, output_logits=False).loss.item(), "targets": count}


class EvaluatorForGeneration(Evaluator):
    """Continues each record's prompt. Gives its metrics lists of text: `prompt`, `pred` and `target`.

    Args:
        *args, **kwargs: `Evaluator`'s.
        generation_config: transformers', or a mapping of `generate`'s arguments.
    """

    _prompts = True

    def __init__(
        self, *args: Any, generation_config: GenerationConfig | Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.tokenizer is None:
            raise ValueError("EvaluatorForGeneration needs a tokenizer.")
        stop_tokens = getattr(self.dataset, "stop_tokens", ())
        self._settings = generation_settings(self.model, self.tokenizer, generation_config, stop_tokens)
        self._room = prompt_room(self.model, self._settings["max_new_tokens"])

    def default_metrics(self) -> dict[str, BaseMetric]:
        return {"decode": DecodeMetric()}

    def eval_fn(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self.model.config.is_encoder_decoder:
            inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
            start = shortened = 0
            prompts = batch["input_ids"].tolist()
            answers = [row[row != IGNORED].tolist() for row in batch["labels"]]
        else:
            prompts, answers = self._prompts_and_answers(batch)
            inputs = pad([{"input_ids": one[-self._room :]} for one in prompts], self._settings["pad_token_id"], "left")
            start = inputs["input_ids"].shape[1]
            shortened = sum(len(prompt) > self._room for prompt in prompts)
        generated = self.model.generate(**inputs, **self._settings)  # type: ignore[operator]  # only some have it
        texts = {"prompt": prompts, "pred": generated[:, start:].tolist(), "target": answers}
        decoded = {
            name: [self.tokenizer.decode(row, skip_special_tokens=True) for row in rows] for name, rows in texts.items()
        }
        # No prediction could equal these answers. It would not need the token that ends one.
        too_long = sum(len(answer) - 1 > self._settings["max_new_tokens"] for answer in answers)
        return decoded | {"shortened_prompts": shortened, "targets_over_max_new_tokens": too_long}


class EvaluatorForClassification(Evaluator):
    """Gives its metrics the lists `pred` and `target`. For a model with a classification head, those are class numbers.

    Args:
        *args, **kwargs: `Evaluator`'s.
        choices: for a language model, which predicts the one that is likeliest after each record's prompt. The record's
            output is the target.
    """

    _prompts = True

    def __init__(self, *args: Any, choices: Sequence[str] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.choices = list(choices or ())
        if self.model.can_generate() and (len(self.choices) < 2 or self.tokenizer is None):
            raise ValueError('To classify with a language model, give a tokenizer and choices=[" yes", " no"].')

    def default_metrics(self) -> dict[str, BaseMetric]:
        return {"accuracy": AccuracyMetric()}

    def eval_fn(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self.choices:
            return self._choose(batch)
        labels = batch.pop("labels")
        predicted = self.model(**batch).logits.argmax(-1).cpu()
        return {"pred": predicted[labels != IGNORED].tolist(), "target": labels[labels != IGNORED].tolist()}

    def _choose(self, batch: dict[str, Any]) -> dict[str, Any]:
        tokenizer, continuation = self.tokenizer, ExampleTokenizer(self.tokenizer).continuation
        prompts, answers = self._prompts_and_answers(batch)
        scores = []
        shortened = set()
        for choice in self.choices:
            rows = []
            for index, prompt in enumerate(prompts):
                before = tokenizer.decode(prompt[-8:])
                ids = continuation(before, tokenizer(before, add_special_tokens=False)["input_ids"], choice)
                kept = prompt[-prompt_room(self.model, len(ids)) :]
                if len(kept) < len(prompt):
                    shortened.add(index)
                rows.append({"input_ids": kept + ids, "labels": [IGNORED] * len(kept) + ids})
            inputs = pad(rows, pad_token_of(self.model.config))
            labels = inputs.pop("labels")[:, 1:]
            logits = self.model(**inputs, use_cache=False).logits[:, -labels.shape[1] - 1 : -1]
            scored = labels != IGNORED
            chosen = logits[scored.to(logits.device)].float().log_softmax(-1).cpu().gather(1, labels[scored, None])
            scores.append(torch.zeros(scored.shape).masked_scatter(scored, chosen).sum(1))
        targets = [tokenizer.decode(answer, skip_special_tokens=True) for answer in answers]
        predicted = [self.choices[index] for index in torch.stack(scores).argmax(0)]
        return {"pred": predicted, "target": targets, "shortened_prompts": len(shortened)}
