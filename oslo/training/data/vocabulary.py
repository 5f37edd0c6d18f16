"""Names the record that has a token or a label which the model lacks, before any layer meets it."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import ConcatDataset, Subset
from transformers import PreTrainedModel

from oslo.data.blender import Items
from oslo.data.packed import DatasetForCausalLM
from oslo.families import anatomy_of
from oslo.runtime.losses.tasks import IGNORED, Task, task_of
from oslo.training.data.dataset import DatasetForTraining
from oslo.training.data.loader import ParallelDataLoader, pad
from oslo.training.loss import GPTLMLoss

_UNLIMITED = 2**31 - 1


class VocabularyCheck:
    """For a transformers model, which may be sharded or have no weights.

    Args:
        loss_fn: the trainer's. One of the user's own may give labels any meaning, so they are then not checked.
    """

    def __init__(
        self, model: PreTrainedModel, loss_fn: Callable[..., Tensor] | None = None, checks_labels: bool = True
    ) -> None:
        placement = getattr(model, "_placement", None)
        if placement is not None:
            self._tokens = placement.vocab_size
        else:
            self._tokens = getattr(anatomy_of(model).token_embedding, "num_embeddings", None)
        knows_labels = checks_labels and (loss_fn is None or isinstance(loss_fn, GPTLMLoss))
        self._task = (task_of(model) if knows_labels else None) or Task()
        self._ignored = getattr(loss_fn, "ignore_index", IGNORED)
        self._config = model.config

    def check_all(self, dataset: object) -> None:
        """Checks every record of a DatasetForTraining, which knows its largest tokens. Others are too dear to read."""
        if not isinstance(dataset, DatasetForTraining) or not len(dataset):
            return
        classes = self._classes(pad([dataset[0]])).get("labels", _UNLIMITED)
        has_classes = dataset[0]["labels"].ndim == 0
        tokens = min(self._tokens or _UNLIMITED, _UNLIMITED if has_classes else classes)
        for index in dataset.suspects(tokens, classes):
            self.check_batch(pad([dataset[index]]), dataset, [index])

    def guard(self, loader: ParallelDataLoader) -> None:
        """Checks the loader's dataset now if that is cheap, and otherwise each batch as it is made."""
        self.check_all(loader.dataset)
        if loader.collate_fn or not isinstance(loader.dataset, DatasetForTraining):
            loader.check = self.check_batch

    def check_batch(self, batch: Mapping[str, Any], dataset: Items, indices: Sequence[int]) -> None:
        """`batch` was made of the dataset's items at `indices`."""
        inputs = dict.fromkeys(("input_ids", "decoder_input_ids"), self._tokens) if self._tokens else {}
        for name, count in (inputs | self._classes(batch)).items():
            if not isinstance(values := batch.get(name), Tensor) or values.is_floating_point():
                continue
            is_wrong = (values < 0) | (values >= count)
            if name not in inputs:
                is_wrong &= (values != IGNORED) & (values != self._ignored)
            if not is_wrong.any():
                continue
            place = tuple(is_wrong.nonzero()[0].tolist())
            candidates = [indices[place[0]]] if place and len(values) == len(indices) else indices
            where = " or ".join(origin(dataset, index) for index in candidates)
            raise ValueError(f"{where}: {_cause(name in inputs, int(values[place]), count, self._tokens)}")

    def _classes(self, batch: Mapping[str, Any]) -> dict[str, int]:
        if not isinstance(batch.get("labels"), Tensor):
            return {}
        self._task.infer_problem_type(batch, self._config)
        return self._task.classes(batch, self._config)


def _cause(is_input: bool, value: int, count: int, tokens: int | None) -> str:
    kind = "token" if is_input else "label"
    if count != tokens:
        return f"it has the {kind} {value}, but the model's classes are 0 to {count - 1}."
    fault = f"it has the {kind} {value}, but the model's vocabulary is 0 to {count - 1}."
    if value < 0:
        return f"{fault} No label is {IGNORED}."
    return f"{fault} Use the model's own tokenizer, or grow the vocabulary with add_tokens or resize_token_embeddings."


def origin(dataset: object, index: int) -> str:
    """The record that an item came from, as its owner would look it up."""
    if isinstance(dataset, DatasetForTraining):
        return dataset.origin(index)
    if isinstance(dataset, Subset):
        return origin(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, DatasetForCausalLM):
        return f"{dataset.data_name}, item {index} of the {dataset.split_type} split"
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        inner = dataset.datasets[part]
        if isinstance(inner, DatasetForTraining | DatasetForCausalLM):
            return origin(inner, index - (dataset.cumulative_sizes[part - 1] if part else 0))
    return f"Record {index}"
