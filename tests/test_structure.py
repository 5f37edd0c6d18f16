"""The packages import only downwards, as docs/architecture.md says, and offer names only on purpose."""

import ast
import graphlib
import re
from pathlib import Path

from tests.released.surface import PACKAGES

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "oslo").rglob("*.py")
}


def imports_of(module):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        for name in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            parent = getattr(node, "module", None)
            target = next((one for one in (f"{parent}.{name.name}", parent or name.name) if one in MODULES), module)
            yield from {target} - {module}


def test_no_import_goes_in_a_circle():
    graphlib.TopologicalSorter({module: list(imports_of(module)) for module in MODULES}).prepare()


def test_each_row_of_packages_imports_only_from_its_own_and_those_below():
    table = (ROOT / "docs/architecture.md").read_text().partition("## Packages")[2].partition("\n## ")[0]
    rows = [
        re.findall(r"`(\w+)(?:\.py)?`", line.split("|")[1]) for line in table.splitlines() if line.startswith("| `")
    ]
    depth = {name: index for index, row in enumerate(rows) for name in row} | {"__main__": -1}
    for module in MODULES.keys() - {"oslo"}:
        for target in {*imports_of(module)} - {"oslo"}:
            assert depth[module.split(".")[1]] <= depth[target.split(".")[1]], f"{module} imports {target}"


def test_only_the_public_packages_have_a_list_of_names():
    assert {module for module, path in MODULES.items() if "__all__ =" in path.read_text()} == {*PACKAGES}
