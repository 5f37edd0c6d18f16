"""Loads a model's processor for text and images where its part for video cannot be loaded."""

from typing import Any, cast

import transformers


def load_processor(source: str, config: transformers.PreTrainedConfig, hub: dict[str, Any]) -> Any:
    """As `AutoProcessor`. Without torchvision, which only a video processor needs, the result has none."""
    try:
        return transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False, **hub)
    except ImportError:
        cls = cast(type[transformers.ProcessorMixin], transformers.PROCESSOR_MAPPING[type(config)])
        parts = [name for name in cls.get_attributes() if name != "video_processor"]
        if parts == cls.get_attributes():
            raise
    without_video: Any = type(cls.__name__, (cls,), {"get_attributes": classmethod(lambda _: parts)})
    processor = without_video.from_pretrained(source, trust_remote_code=False, **hub)
    processor.__class__ = cls  # which can be pickled
    return processor
