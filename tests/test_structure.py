"""No module imports in a circle, and packages offer names only on purpose. import-linter holds the layers."""

import ast
import graphlib
from pathlib import Path

from tests.released.surface import PACKAGES

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "oslo").rglob("*.py")
}


def imports_of(module):
    """Those inside functions too, but not those that only a type checker follows."""
    tree = ast.parse(MODULES[module].read_text())
    tree.body = [one for one in tree.body if not (isinstance(one, ast.If) and ast.unparse(one.test) == "TYPE_CHECKING")]
    for node in ast.walk(tree):
        for name in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            parent = getattr(node, "module", None)
            target = next((one for one in (f"{parent}.{name.name}", parent or name.name) if one in MODULES), module)
            yield from {target} - {module}


def test_no_import_goes_in_a_circle():
    graphlib.TopologicalSorter({module: list(imports_of(module)) for module in MODULES}).prepare()


def test_only_the_public_packages_have_a_list_of_names():
    assert {module for module, path in MODULES.items() if "__all__ =" in path.read_text()} == {*PACKAGES, "oslo.data"}
