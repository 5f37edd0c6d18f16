"""Puts oslo's trainers and configs in the place of transformers' and TRL's, for as long as a script runs."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import transformers

from oslo.compat.fields import overriding
from oslo.imports import importing_libraries
from oslo.integrations.mixin import ParallelTrainerMixin, Seq2SeqTrainer, Trainer
from oslo.integrations.placing import LayoutArguments, Placer
from oslo.settings import parse_mapping


@contextmanager
def in_place(layout: LayoutArguments, device: torch.device) -> Iterator[None]:
    """In the body, any import of a stock trainer gives its drop-in, and every drop-in has the layout."""
    with importing_libraries():
        drop_ins = _drop_ins()
    trainers = [drop_in for drop_in in drop_ins.values() if issubclass(drop_in, transformers.Trainer)]
    with ExitStack() as stack:
        stack.enter_context(Placer.for_every_trainer(layout))
        stack.enter_context(_wrapping(transformers.Trainer, "__init__", _refusing_others, trainers))
        stack.enter_context(_wrapping(transformers.TrainingArguments, "__post_init__", _without_deepspeed))
        if device.type == "cpu":
            stack.enter_context(_wrapping(transformers.TrainingArguments, "__post_init__", _on_cpu))
        for stock, drop_in in drop_ins.items():
            for module in _modules_with(stock):
                stack.enter_context(overriding(module, **{stock.__name__: drop_in}))
        yield


def _drop_ins() -> dict[type, type]:
    """By the stock class. TRL is imported here, so that its classes derive from the stock Trainer."""
    found: dict[type, type] = {transformers.Trainer: Trainer, transformers.Seq2SeqTrainer: Seq2SeqTrainer}
    if importlib.util.find_spec("trl") is not None:
        own, trl = importlib.import_module("oslo.trl"), importlib.import_module("trl")
        found |= {getattr(trl, name): getattr(own, name) for name in own.__all__ if hasattr(trl, name)}
    return {stock: drop_in for stock, drop_in in found.items() if stock is not drop_in}


def _modules_with(stock: type) -> list[object]:
    """Its library's modules that have it. The packages above it are lazy, and may not have fetched it yet."""
    library = stock.__module__.partition(".")[0]
    found: list[object] = []
    for name, module in list(sys.modules.items()):
        if module is None or name.partition(".")[0] != library:
            continue
        is_above = stock.__module__.startswith(f"{name}.")
        if (getattr(module, stock.__name__, None) if is_above else vars(module).get(stock.__name__)) is stock:
            found.append(module)
    return found


def _wrapping(cls: type, name: str, wrapper: Callable[..., None], *first: Any) -> AbstractContextManager[None]:
    """In the body, the method's calls go to `wrapper(*first, method, ...)`, and so do those of every subclass."""
    method = vars(cls)[name]

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> None:
        wrapper(*first, method, *args, **kwargs)

    return overriding(cls, **{name: wrapped})


def _refusing_others(
    drop_ins: Collection[type], init: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any
) -> None:
    """Such a trainer would take each rank for a replica. One of TRL's that extends a drop-in has not been checked."""
    known = {base for drop_in in drop_ins for base in drop_in.__mro__}
    of_trl = [base for base in type(trainer).__mro__ if base.__module__.startswith("trl.") and base not in known]
    is_adapted = isinstance(trainer, ParallelTrainerMixin)
    if not is_adapted or any(issubclass(base, ParallelTrainerMixin) for base in of_trl):
        cls = of_trl[0] if of_trl else type(trainer)
        raise ValueError(
            f"oslo run has no drop-in for {cls.__module__}.{cls.__name__}. It runs "
            f"{', '.join(drop_in.__name__ for drop_in in drop_ins)}, and a script's own subclasses of those. "
            "docs/trainers.md says how to adapt another trainer."
        )
    init(trainer, *args, **kwargs)


def _on_cpu(set_up: Callable[..., None], args: transformers.TrainingArguments) -> None:
    """A script that was written for GPUs does not say `use_cpu`, without which TRL's default of bf16 is refused."""
    args.use_cpu = True
    set_up(args)


def _without_deepspeed(set_up: Callable[..., None], args: transformers.TrainingArguments) -> None:
    """The trainer follows the config. The arguments would hand it to accelerate, and ZeRO 3 to `from_pretrained`."""
    config = args.deepspeed
    with overriding(args, deepspeed=None):
        set_up(args)
    if isinstance(config, str) and config.startswith("{"):
        args.deepspeed = parse_mapping(config, "deepspeed")
