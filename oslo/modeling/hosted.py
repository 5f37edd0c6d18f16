"""A worker's side of `deployment=True`: the model that it holds, and the calls on it."""

import os
import pickle
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor
from transformers import Cache, GenerationConfig, PreTrainedConfig, StoppingCriteria, StoppingCriteriaList
from transformers.generation import BaseStreamer
from transformers.utils import ModelOutput

from oslo import families
from oslo.distributed.random import draw_seed
from oslo.workers.rank import ask

if TYPE_CHECKING:
    from oslo.modeling.mixin import GeneratingMixin

PUT, END, SHOULD_STOP = "put", "end", "should stop"  # what the first rank asks of the caller

ModelSource = str | os.PathLike[str] | PreTrainedConfig

_held: list["GeneratingMixin"] = []


def model() -> "GeneratingMixin":
    """This worker's part of the model, once `load` has run."""
    return _held[0]


def load(
    cls: bytes, method: str, source: ModelSource, kwargs: dict[str, Any], registered: dict[str, families.Family]
) -> dict[str, Any]:
    """Loads the model with `method` of the pickled class. Returns the attributes that `DeployedModel` shows."""
    transformers.logging.disable_progress_bar()
    families.registered.update(registered)
    loader = getattr(pickle.loads(cls), method)
    loaded = loader(source, **kwargs)
    _held[:] = [loaded.eval().requires_grad_(False)]
    generation_config = model().generation_config if model().can_generate() else None
    return {"config": model().config, "generation_config": generation_config, "dtype": model().dtype}


def change(method: str, args: tuple[Any, ...]) -> None:
    getattr(model(), method)(*args)


def save(settings: GenerationConfig | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if settings is not None:
        model().generation_config = settings
    model().save_pretrained_with_parallel(*args, **kwargs)


@torch.no_grad()
def forward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _reply(model()(*args, **kwargs))


def generate(kwargs: dict[str, Any], settings: GenerationConfig, streams: bool, sends_tokens: bool) -> Any:
    """Generates from the caller's random state. Returns the output, and the random state afterwards."""
    is_first = model()._placed().mesh.world.rank == 0
    model().generation_config = settings
    if is_first:  # whose generator the others follow
        torch.set_rng_state(ask(None))
        if model().device.type == "cuda":
            torch.cuda.manual_seed(draw_seed())
    kwargs["stopping_criteria"] = StoppingCriteriaList(kwargs.get("stopping_criteria") or ())
    if is_first:
        kwargs["stopping_criteria"].append(_CallersCriteria(sends_tokens))
    if streams:  # on every rank, so that all refuse it where one would
        kwargs["streamer"] = _CallersStreamer(is_first)
    return _reply(model().generate(**kwargs)), torch.get_rng_state()


class _CallersStreamer(BaseStreamer):
    def __init__(self, is_first: bool) -> None:
        self._is_first = is_first

    def put(self, value: Tensor) -> None:
        if self._is_first:
            ask((PUT, _portable(value)))

    def end(self) -> None:
        if self._is_first:
            ask((END, None))


class _CallersCriteria(StoppingCriteria):
    """Asks the caller's process whether to stop. The caller's own criteria run there, and Ctrl-C arrives there."""

    def __init__(self, sends_tokens: bool) -> None:
        self._sends_tokens = sends_tokens

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        latest = scores[-1:] if isinstance(scores, tuple) else scores
        ended = ask((SHOULD_STOP, _portable((input_ids, latest)) if self._sends_tokens else None))
        return torch.as_tensor(ended, device=input_ids.device).expand(len(input_ids))


def _reply(result: Any) -> Any:
    return _portable(result) if model()._placed().mesh.world.rank == 0 else None


def _portable(value: Any) -> Any:
    """The value with its tensors on the CPU, and without any cache, of which a rank has only its own part."""
    if isinstance(value, Tensor):
        # Pickling a view would send the whole of its storage.
        is_view = value.untyped_storage().nbytes() != value.nbytes
        return value.to("cpu", copy=is_view)
    if isinstance(value, Mapping):
        fields = {name: _portable(part) for name, part in value.items()}
        return type(value)(**fields) if isinstance(value, ModelOutput) else fields
    if isinstance(value, list | tuple):
        return type(value)(_portable(part) for part in value if not isinstance(part, Cache))
    return None if isinstance(value, Cache) else value
