"""The libraries that only some users need."""

import importlib.util


class MissingExtra(ImportError):
    pass


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require(extra: str, purpose: str, *modules: str) -> None:
    """By default, the extra brings the module of its own name."""
    for module in modules or [extra]:
        if not is_installed(module):
            raise MissingExtra(f"{purpose} needs {module}. Install oslo's {extra} extra: pip install '.[{extra}]'")
