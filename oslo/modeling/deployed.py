"""`deployment=True`: an object that behaves like the model, whose weights are in background workers."""

import copy
import os
import pickle
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn, Self

import torch
from transformers import Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel, StoppingCriteriaList

from oslo import families
from oslo.compat.transformers_private import build_on_meta
from oslo.distributed import startup
from oslo.distributed.random import draw_seed
from oslo.modeling import build, hosted
from oslo.modeling.layout import Layout
from oslo.runtime.batch import by_name
from oslo.workers.dispatcher import Dispatcher, Errand
from oslo.workers.group import Group, packed


def loading_call(cls: Any, method: str, source: Any, kwargs: dict[str, Any]) -> tuple[bytes, int]:
    """What the workers run to load the model, and how many it takes. Raises what the config shows to be wrong."""
    if startup.world_size() > 1:
        raise ValueError("deployment=True starts its own workers. Run the script with python, not with a launcher.")
    if cls.__module__ == "__main__":
        raise ValueError(f"The workers cannot import {cls.__name__}. Define it in a module of its own.")
    rest = dict(kwargs)
    layout = Layout.take_from(rest)
    if isinstance(source, PreTrainedConfig):
        layout.check_model(build_on_meta(cls._class_for(source), copy.deepcopy(source)))
    else:
        source = os.path.abspath(source) if os.path.exists(source) else os.fspath(source)
        layout.check_model(build.outline(cls._class_for, source, rest))
    # With one seed, a new head has the same weights after a restart.
    kwargs = kwargs | {"seed": draw_seed() if layout.seed is None else layout.seed}
    call = packed(hosted.load, pickle.dumps(cls), method, source, kwargs, families.registered)
    return call, layout.tensor_parallel_size * layout.pipeline_parallel_size


def from_pretrained(cls: Any, source: str | os.PathLike[str], kwargs: dict[str, Any]) -> Any:
    return DeployedModel(*loading_call(cls, "from_pretrained_with_parallel", source, kwargs))


def from_config(cls: Any, config: PreTrainedConfig, kwargs: dict[str, Any]) -> Any:
    return DeployedModel(*loading_call(cls, "from_config_with_parallel", config, kwargs))


class DeployedModel:
    """For inference. Any thread may call it, and the calls take turns. Results are on the CPU, and have no cache.

    If a worker dies, the call that it was running raises `ChildProcessError`, and the workers start again.
    """

    device, training = torch.device("cpu"), False
    config: PreTrainedConfig
    generation_config: Any
    dtype: torch.dtype

    def __init__(self, load: bytes, size: int) -> None:
        self._group = Group(size)
        self._group.setup.append(load)
        vars(self).update(self._group.start()[0])
        self._dispatcher = Dispatcher(self._group)
        self._finalizer = weakref.finalize(self, self._dispatcher.close)

    @property
    def worker_pids(self) -> list[int]:
        return self._group.pids

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        _refuse_parts_of_models(*args, *kwargs.values())
        call, group = packed(hosted.forward, args, kwargs), self._group
        return self._dispatcher.run(lambda errand: group.run(call)[0])

    __call__ = forward

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """As in transformers. A streamer, and stopping criteria of your own, run on the calling thread."""
        if self.generation_config is None:
            raise TypeError("This model has no language-model head. Load it with AutoModelForCausalLM.")
        kwargs = by_name(GenerationMixin.generate, args, kwargs)
        _refuse_parts_of_models(*kwargs.values())
        streamer, criteria = kwargs.pop("streamer", None), list(kwargs.pop("stopping_criteria", None) or ())
        own = StoppingCriteriaList(one for one in criteria if not type(one).__module__.startswith("transformers."))
        kwargs["stopping_criteria"] = [one for one in criteria if one not in own]
        call = packed(hosted.generate, kwargs, self.generation_config, streamer is not None, bool(own))
        try:
            return self._dispatcher.run(partial(_generate, self._group, call, streamer, own))
        except Exception:
            if streamer is not None:
                streamer.end()  # or whoever reads it would wait for ever
            raise

    def fuse(self, modules: Iterable[type] | None = None) -> Self:
        return self._change("fuse", modules if modules is None or isinstance(modules, type) else list(modules))

    def unfuse(self) -> Self:
        return self._change("unfuse")

    def _change(self, method: str, *args: Any) -> Self:
        call, group = packed(hosted.change, method, args), self._group

        def work(errand: Errand) -> None:
            group.run(call)
            group.setup.append(call)

        self._dispatcher.run(work)
        return self

    def save_pretrained_with_parallel(
        self, save_directory: str | os.PathLike[str], save_with_merging: bool = False, **kwargs: Any
    ) -> None:
        arguments, group = (os.path.abspath(save_directory), save_with_merging), self._group
        call = packed(hosted.save, self.generation_config, arguments, kwargs)
        self._dispatcher.run(lambda errand: group.run(call))

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        self.save_pretrained_with_parallel(save_directory, True, **kwargs)

    def can_generate(self) -> bool:
        return self.generation_config is not None

    def eval(self) -> Self:
        return self

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise ValueError(
                "deployment=True is for inference. To train, leave it out and start the ranks with torchrun."
            )
        return self

    def close(self) -> None:
        """Ends the workers. They also end with this object, and with this process."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A deployed model stays in the process that loaded it. Use save_pretrained to copy it.")


def _refuse_parts_of_models(*values: Any) -> None:
    if any(isinstance(value, Cache | PreTrainedModel | DeployedModel) for value in values):
        raise ValueError("With deployment=True, a call cannot take a cache or an assistant model. Leave it out.")


def _generate(group: Group, call: bytes, streamer: Any, criteria: StoppingCriteriaList, errand: Errand) -> Any:
    """The workers draw from this process's generator, so `torch.manual_seed` governs sampling as usual."""
    before = torch.get_rng_state()

    def answer(question: tuple[str, Any] | None) -> Any:
        if question is None:
            return before
        kind, value = question
        if kind != hosted.SHOULD_STOP:
            return errand.tell(partial(streamer.put, value) if kind == hosted.PUT else streamer.end)
        ended = errand.ask(lambda: criteria(*value)) if criteria else False
        return errand.is_abandoned or ended

    result, after = group.run(call, answer)[0]
    if torch.equal(torch.get_rng_state(), before):  # or another thread has moved it on
        torch.set_rng_state(after)
    return result
