"""transformers' module paths under `oslo.models`, as programs for OSLO 1.x import them.

`oslo.models.gpt2.modeling_gpt2` has the names of `transformers.models.gpt2.modeling_gpt2`, with oslo's drop-in classes
in place of the models. No such file exists: each module is made when it is imported.
"""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _in_transformers(path: str) -> str:
    return "transformers" + path.removeprefix("oslo")


def _attribute(path: str, name: str) -> Any:
    from oslo.modeling.classes import counterpart

    if name.startswith("__") and name != "__all__":
        raise AttributeError(f"module {path!r} has no attribute {name!r}")
    original = importlib.import_module(_in_transformers(path))
    if hasattr(original, "__path__") and importlib.util.find_spec(f"{original.__name__}.{name}"):
        return importlib.import_module(f"{path}.{name}")
    return counterpart(getattr(original, name))


class _Mirror(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        original = importlib.util.find_spec(_in_transformers(name)) if name.startswith(f"{__name__}.") else None
        if original is None:
            return None
        return ModuleSpec(name, self, is_package=original.submodule_search_locations is not None)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: _attribute(module.__name__, name)


def __getattr__(name: str) -> Any:
    return _attribute(__name__, name)


sys.meta_path.append(_Mirror())
