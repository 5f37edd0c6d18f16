"""Shows one module other values in the config that it shares with the whole model."""

from typing import Any


class ConfigView:
    """Whatever is not set on the view is read from the config as it stands then."""

    def __init__(self, config: Any, **values: Any) -> None:
        vars(self).update(values, whole_config=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "whole_config":  # copying and pickling ask before there is one
            raise AttributeError(name)
        return getattr(self.whole_config, name)
