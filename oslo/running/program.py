"""Runs a script or a module in this process, as `python` would."""

import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType, ModuleType, TracebackType


@dataclass(frozen=True)
class Program:
    """What follows `python` on a command line.

    Attributes:
        target: a file, a folder or archive with a `__main__.py`, or with `is_module` a module's name.
    """

    target: str
    arguments: Sequence[str] = ()
    is_module: bool = False

    def check(self) -> None:
        """Raises if there is no such program. It imports nothing, so a module is judged by its outermost package."""
        if not self.is_module:
            if not os.path.exists(self.target):
                raise FileNotFoundError(f"There is no file {self.target}. For a module, put -m before its name.")
            return
        package = self.target.partition(".")[0]
        is_here = importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
        if not package or not (is_here or importlib.util.find_spec(package)):
            raise ValueError(f"There is no module {self.target}.")

    def run(self) -> None:
        """It becomes `__main__`, with its own `sys.argv`, and with its folder first in `sys.path`."""
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.argv = [self.target, *self.arguments]
        code = self._from_module(main) if self.is_module else self._from_path(main)
        sys.modules["__main__"] = main
        exec(code, vars(main))

    def _from_module(self, main: ModuleType) -> CodeType:
        _look_first_in(os.getcwd())
        try:
            spec = importlib.util.find_spec(self.target)
        except ModuleNotFoundError as error:  # of a package on the way, or of something that one imports
            raise SystemExit(f"oslo: There is no module {self.target}: {error}.") from None
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{self.target}.__main__")
        code = self._from_spec(spec, main)
        sys.argv[0] = str(main.__file__)
        return code

    def _from_path(self, main: ModuleType) -> CodeType:
        path = os.path.abspath(self.target)
        if (finder := pkgutil.get_importer(path)) is not None:
            _look_first_in(path)
            return self._from_spec(finder.find_spec("__main__"), main)
        _look_first_in(os.path.dirname(os.path.realpath(path)))
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        return compile(loader.get_data(path), path, "exec", dont_inherit=True)

    def _from_spec(self, spec: importlib.machinery.ModuleSpec | None, main: ModuleType) -> CodeType:
        get_code = getattr(spec and spec.loader, "get_code", None)
        if spec is None or get_code is None:
            raise SystemExit(f"oslo: {self.target} is no module that can be run, and has no __main__.")
        vars(main).update(
            __file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader, __package__=spec.parent, __spec__=spec
        )
        return get_code(spec.name)


def _look_first_in(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def programs_own(traceback: TracebackType | None) -> TracebackType | None:
    """Without the frames that have led to the program. All of it, if the program was never reached."""
    own = traceback
    entry = traceback
    while entry is not None:
        if entry.tb_frame.f_globals is globals():
            own = entry.tb_next
        entry = entry.tb_next
    return own
