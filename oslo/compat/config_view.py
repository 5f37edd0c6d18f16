"""Shows one module other values in the config that it shares with the whole model."""

from typing import Any

from transformers import PreTrainedConfig


class ConfigView:
    """Stands in for a config. The given values are its own, and any other is read from the config when asked for."""

    def __init__(self, config: PreTrainedConfig, **values: Any) -> None:
        vars(self).update(values, whole_config=config)

    def __getattr__(self, name: str) -> Any:
        # Copying and pickling ask for attributes before `whole_config` is set, which would recurse for ever.
        if name.startswith("__") or name == "whole_config":
            raise AttributeError(name)
        return getattr(self.whole_config, name)
