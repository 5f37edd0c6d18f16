"""Lets transformers build its multi-token-prediction layers beside a model whose modules have oslo's classes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import GenerationConfig

from oslo.compat.mixins import original_classes

if TYPE_CHECKING:
    from transformers import PreTrainedModel as _Model
else:
    _Model = object  # a mixin comes before the model's own class


class DraftsWithPlainLayers(_Model):
    """Mixin for a model with `generate`. `use_mtp` makes new layers of the last block's class, and of its norms'."""

    def _get_candidate_generator(self, generation_config: GenerationConfig, *args: Any, **kwargs: Any) -> Any:
        with _in_original_classes(list(self.get_decoder().modules()) if generation_config.use_mtp else []):
            return super()._get_candidate_generator(generation_config, *args, **kwargs)  # type: ignore[misc]


@contextmanager
def _in_original_classes(modules: list[nn.Module]) -> Iterator[None]:
    classes = {module: type(module) for module in modules}
    try:
        for module, cls in classes.items():
            module.__class__ = original_classes(cls)[0]
        yield
    finally:
        for module, cls in classes.items():
            module.__class__ = cls
