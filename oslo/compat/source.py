"""Facts that only the source of a module's `forward` shows. The source is parsed, and never run or rewritten.

An install may have no `.py` files, and a patch hides behind the source of what it wraps. Each function here says what
it answers then.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from oslo.compat.mixins import original_classes
from oslo.compat.patches import forward_code, patch_of

_HARMLESS = ("shape", "size", "dtype", "device", "ndim")  # of a tensor: reading them uses none of its values


@functools.cache
def _parsed(function: Any) -> ast.FunctionDef | None:
    try:
        found = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function)))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    if not isinstance(found, ast.FunctionDef):
        return None
    found.body = found.body[1:] if ast.get_docstring(found) else found.body
    return found


def _own_attribute(node: ast.AST) -> str | None:
    is_own = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"
    return node.attr if is_own else None  # type: ignore[attr-defined]


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for inner in ast.iter_child_nodes(node):
        yield from _in_order(inner)


def _nodes(cls: type) -> tuple[ast.AST, ...]:
    """Of `forward`, with the class's methods that it names spliced in."""
    return _spliced(cls, _parsed(cls.forward))  # type: ignore[attr-defined]


@functools.cache
def _spliced(cls: type, forward: ast.FunctionDef | None) -> tuple[ast.AST, ...]:
    """`forward` is part of the cache's key, since a class may be patched and restored."""
    seen = set()

    def walk(name: str) -> Iterator[ast.AST]:
        seen.add(name)
        method = inspect.getattr_static(cls, name, None)
        is_general = hasattr(nn.Module, name) and name != "forward"
        tree = _parsed(method) if inspect.isfunction(method) and not is_general else None
        for node in (node for statement in (tree.body if tree else ()) for node in _in_order(statement)):
            yield node
            if (inner := _own_attribute(node)) and inner not in seen:
                yield from walk(inner)

    return tuple(walk("forward"))


def _class_of(module: nn.Module) -> type:
    return original_classes(type(module))[0]


def _tree(module: nn.Module) -> ast.FunctionDef | None:
    return _parsed(_class_of(module).forward)  # type: ignore[attr-defined]


def is_available(module: nn.Module) -> bool:
    return _tree(module) is not None


def names(module: nn.Module) -> set[str]:
    """The attributes and variables that `forward` and its helpers mention. This needs no source."""
    return forward_code(_class_of(module)).names


def attributes_used(module: nn.Module) -> list[str]:
    """The module's own, in the order of their first mention. Ask `is_available` first."""
    return list(dict.fromkeys(filter(None, map(_own_attribute, _nodes(_class_of(module))))))


def mentions(module: nn.Module, name: str) -> int:
    """How often an attribute of that name is read, on any object. Without source, never."""
    return sum(isinstance(node, ast.Attribute) and node.attr == name for node in _nodes(_class_of(module)))


def text(module: nn.Module) -> str | None:
    """Of `forward`, with a statement on each line. None without source."""
    tree = _tree(module)
    return _unparsed(tree) if tree else None


@functools.cache
def _unparsed(tree: ast.FunctionDef) -> str:
    return "\n".join(map(ast.unparse, tree.body))


def may_read_weight_of(module: nn.Module, child: str) -> bool:
    """Whether it may compute with the child's weight without calling the child, on any path, such as a GPU's."""
    if patch_of(module):
        return True
    if not is_available(module):
        return "weight" in names(module)
    attributes = [node for node in _nodes(_class_of(module)) if isinstance(node, ast.Attribute)]
    harmless = [node.value for node in attributes if node.attr in ("dtype", "device")]
    return any(
        node.attr == "weight" and _own_attribute(node.value) == child and node not in harmless for node in attributes
    )


def input_only_feeds(module: nn.Module, children: Collection[str]) -> bool:
    """Whether the values of `forward`'s first argument are known to go to these children and nowhere else."""
    tree = _tree(module)
    if tree is None or len(tree.args.args) < 2:
        return False
    name = tree.args.args[1].arg
    for statement in tree.body:
        nodes = list(ast.walk(statement))
        fine = [node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in _HARMLESS]
        calls = [node for node in nodes if isinstance(node, ast.Call) and _own_attribute(node.func) in children]
        fine += [argument for call in calls for argument in call.args]
        uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
        stores = [use for use in uses if isinstance(use.ctx, ast.Store)]
        if any(use not in fine and use not in stores for use in uses) or (
            stores and not isinstance(statement, ast.Assign)
        ):
            return False
        if stores:
            break
    return True


def tuple_length(module: nn.Module) -> int | None:
    """How many values `forward` returns, or None for a bare tensor. Ask `is_available` first.

    A tuple that is built up counts as the longest.
    """
    tree = _tree(module)
    nodes = list(_in_order(tree)) if tree else []
    result = next((node.value for node in reversed(nodes) if isinstance(node, ast.Return)), None)
    if isinstance(result, ast.Tuple | ast.List):
        return len(result.elts)
    if isinstance(result, ast.Name):
        assigned = (
            node for node in nodes if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == result.id
        )
        values = [node.value for node in assigned]
    else:
        values = [result] if result else []
    values = [value.left if isinstance(value, ast.BinOp) else value for value in values]
    return 3 if any(isinstance(value, ast.Tuple | ast.List) for value in values) else None
