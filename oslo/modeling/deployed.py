"""`deployment=True`: an object that behaves like the model, whose weights are in background workers."""

import copy
import os
import pickle
import weakref
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from transformers import (
    Cache,
    GenerationConfig,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.generation import BaseStreamer

from oslo import families
from oslo.checkpoint.hub import hub_options_in, pinned, without
from oslo.decoding.install import Weights
from oslo.distributed import startup
from oslo.distributed.layout import Layout
from oslo.distributed.random import draw_seed
from oslo.modeling import build, hosted
from oslo.modeling.adapted_source import checkpoint_behind
from oslo.modeling.downloads import download
from oslo.modeling.passes import check_layout
from oslo.runtime.batch import by_name
from oslo.workers.group import Group, interpreters, packed
from oslo.workers.shared_group import SharedGroup, WorkItem

if TYPE_CHECKING:
    from oslo.modeling.loading import ParallelLoadingMixin


def loading_call(
    cls: "type[ParallelLoadingMixin]", method: str, source: hosted.ModelSource, kwargs: dict[str, Any]
) -> tuple[bytes, int]:
    """Checks the layout against the config and downloads the weights, before any worker starts.

    Returns:
        The packed call with which workers run `cls.<method>(source, **kwargs)`, and how many workers it needs.
    """
    if startup.world_size() > 1:
        raise ValueError("deployment=True starts its own workers. Run the script with python, not with a launcher.")
    if cls.__module__ == "__main__":
        raise ValueError(f"The workers cannot import {cls.__name__}. Define it in a module of its own.")
    layout = Layout.take_from(dict(kwargs))
    layout.check(serves=True)
    if isinstance(source, PreTrainedConfig):
        check_layout(build.outline_from_config(cls._class_for(source), copy.deepcopy(source)), layout)
    else:
        source = os.path.abspath(source) if os.path.exists(source) else os.fspath(source)
        kwargs = kwargs | pinned(source, hub_options_in(kwargs))  # so that workers which start again find this commit
        checkpoint, arguments = checkpoint_behind(source, kwargs)
        check_layout(build.outline(cls._class_for, checkpoint, arguments), layout)
        download(checkpoint, arguments)
        kwargs = without(kwargs, "force_download")
    # With one seed, a new head has the same weights after a restart.
    seed = draw_seed() if layout.seed is None else layout.seed
    kwargs = kwargs | {"seed": seed}
    call = packed(hosted.load, pickle.dumps(cls), method, source, kwargs, families.registered)
    return call, layout.replica_size


class DeployedModel:
    """A model for inference that passes each call on to its workers, where `hosted.py` runs it.

    Any thread may call it, and the calls take turns. Results are on the CPU, and have no cache.
    If a worker dies, the call that it was running raises `ChildProcessError`, and the workers start again.
    """

    device = torch.device("cpu")
    training = False
    config: PreTrainedConfig
    generation_config: GenerationConfig | None
    dtype: torch.dtype

    def __init__(self, load: bytes, size: int) -> None:
        self._group = Group(size, interpreters())
        self._group.setup.append(load)
        (attributes,) = self._group.start()  # from `hosted.load`: the config, the generation config and the dtype
        vars(self).update(attributes)
        self._shared = SharedGroup(self._group)
        self._finalizer = weakref.finalize(self, self._shared.close)

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of the workers, by rank."""
        return self._group.pids

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the model's `forward` without gradients.

        Args:
            *args, **kwargs: those of the model's `forward`, but for a cache.

        Returns:
            The model's output, on the CPU.
        """
        _refuse_parts_of_models(*args, *kwargs.values())
        return self._shared.call(packed(hosted.forward, args, kwargs))

    __call__ = forward

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Runs transformers' `generate`. A streamer, and stopping criteria of your own, run on the calling thread.

        Args:
            *args, **kwargs: those of `generate`, but for a cache or an assistant model.

        Returns:
            What `generate` does, on the CPU.
        """
        if self.generation_config is None:
            raise TypeError("This model has no language-model head. Load it with AutoModelForCausalLM.")
        kwargs = by_name(GenerationMixin.generate, args, kwargs)
        _refuse_parts_of_models(*kwargs.values())
        streamer = kwargs.pop("streamer", None)
        criteria = list(kwargs.pop("stopping_criteria", None) or ())
        own = StoppingCriteriaList(one for one in criteria if not type(one).__module__.startswith("transformers."))
        kwargs["stopping_criteria"] = [one for one in criteria if one not in own]
        call = packed(hosted.generate, kwargs, self.generation_config, streamer is not None, bool(own))
        try:
            return self._shared.run(partial(_generate, self._group, call, streamer, own))
        except Exception:
            if streamer is not None:
                streamer.end()  # or whoever reads it would wait for ever
            raise

    def fuse(self, modules: Iterable[type] | None = None, weights: Weights | None = None) -> Self:
        """Switches the workers' model to the fused kernels.

        Args:
            modules: the classes of the modules to fuse; by default all that can be.
            weights: "int8" makes decoding on a CPU read 8-bit copies of the weights.

        Returns:
            This model.
        """
        if modules is not None and not isinstance(modules, type):
            modules = list(modules)  # an iterator cannot be sent
        return self._change("fuse", modules, weights)

    def unfuse(self) -> Self:
        """Undoes `fuse`, and returns this model."""
        return self._change("unfuse")

    def _change(self, method: str, *args: Any) -> Self:
        """Calls a method of the workers' model now, and again whenever they restart."""
        self._shared.call(packed(hosted.change, method, args), is_setup=True)
        return self

    def save_pretrained_with_parallel(
        self, save_directory: str | os.PathLike[str], save_with_merging: bool = False, **kwargs: Any
    ) -> None:
        """Has the workers save the model.

        Args:
            save_directory: the folder to write.
            save_with_merging: write a folder that plain transformers loads, in place of each rank's part.
            **kwargs: as for a model that is not deployed.
        """
        arguments = (os.path.abspath(save_directory), save_with_merging)
        self._shared.call(packed(hosted.save, self.generation_config, arguments, kwargs))

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        """Has the workers write a folder that plain transformers loads.

        Args:
            save_directory: the folder to write.
            **kwargs: as for a model that is not deployed.
        """
        self.save_pretrained_with_parallel(save_directory, True, **kwargs)

    def can_generate(self) -> bool:
        """Whether the model has a language-model head."""
        return self.generation_config is not None

    def eval(self) -> Self:
        """Returns this model, which is always in evaluation mode."""
        return self

    def train(self, mode: bool = True) -> Self:
        """Raises unless `mode` is False, since a deployed model cannot train. Returns this model."""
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


def _refuse_parts_of_models(*values: object) -> None:
    if any(isinstance(value, Cache | PreTrainedModel | DeployedModel) for value in values):
        raise ValueError("With deployment=True, a call cannot take a cache or an assistant model. Leave it out.")


def _generate(
    group: Group, call: bytes, streamer: BaseStreamer | None, criteria: StoppingCriteriaList, item: WorkItem
) -> Any:
    """Runs the call, and answers what the first worker asks meanwhile.

    The workers go on from this process's random state, so `torch.manual_seed` governs sampling as usual.
    """
    before = torch.get_rng_state()

    def answer(question: tuple[str, Any] | None) -> Any:
        if question is None:  # the first one, which asks for the random state
            return before
        kind, value = question
        if streamer is not None and kind == hosted.PUT:
            return item.tell(partial(streamer.put, value))
        if streamer is not None and kind == hosted.END:
            return item.tell(streamer.end)
        ended = item.ask(lambda: criteria(*value)) if criteria else False
        return item.is_abandoned or ended

    result, after = group.run(call, answer)[0]
    if torch.equal(torch.get_rng_state(), before):  # or another thread has moved it on
        torch.set_rng_state(after)
    return result
