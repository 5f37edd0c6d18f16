"""The libraries that only some users need."""

import importlib.util


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require(extra: str, purpose: str, *modules: str) -> None:
    """By default, the extra brings the module of its own name."""
    for module in modules or [extra]:
        if not is_installed(module):
            raise ImportError(f"{purpose} needs {module}. Install oslo's {extra} extra: pip install '.[{extra}]'")
