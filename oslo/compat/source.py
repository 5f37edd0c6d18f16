"""Facts that only the source of a module's `forward` shows. The source is parsed, and never run or rewritten.

An install may have no `.py` files, and a patch hides behind the source of what it wraps. Each function here says what
it answers then.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import nn

from oslo.compat.mixins import original_classes
from oslo.compat.patches import forward_code, patch_of

_TENSOR_METADATA = ("shape", "size", "dtype", "device", "ndim")  # reading these uses none of a tensor's values
_LONGEST_BLOCK_OUTPUT = 3  # hidden states, attention weights and one more


def is_available(module: nn.Module) -> bool:
    """Whether Python can find the source of the module's `forward`."""
    return _forward_tree(module) is not None


def names(module: nn.Module) -> set[str]:
    """The attributes and variables that `forward` and its helpers mention. This needs no source."""
    return forward_code(_class_of(module)).names


def attributes_used(module: nn.Module) -> list[str]:
    """Each `name` of a `self.name` in `forward` and its helper methods, by first mention. Without source, none."""
    mentioned = [_self_attribute(node) for node in _reachable_nodes(module)]
    return [name for name in dict.fromkeys(mentioned) if name is not None]


def mentions(module: nn.Module, name: str) -> int:
    """How often `forward` and its helper methods use an attribute of that name, on any object. Without source, 0."""
    return sum(isinstance(node, ast.Attribute) and node.attr == name for node in _reachable_nodes(module))


def text(module: nn.Module) -> str | None:
    """The body of `forward`, with one statement on each line and no comments. Without source, None."""
    tree = _forward_tree(module)
    return _unparsed(tree) if tree else None


def may_read_weight_of(module: nn.Module, child: str) -> bool:
    """Whether the module may compute with `self.<child>.weight` itself, on any code path, such as a GPU's.

    A patched module may. Without source, so may any module whose code mentions `weight`.
    """
    if patch_of(module):
        return True
    if not is_available(module):
        return "weight" in names(module)
    attributes = [node for node in _reachable_nodes(module) if isinstance(node, ast.Attribute)]
    weights = [node for node in attributes if node.attr == "weight" and _self_attribute(node.value) == child]
    read_for_metadata = [node.value for node in attributes if node.attr in ("dtype", "device")]
    return any(weight not in read_for_metadata for weight in weights)


def input_only_feeds(module: nn.Module, children: Collection[str]) -> bool:
    """Whether the values of `forward`'s first argument go to these children and nowhere else, and no other's to them.

    Without source, False.
    """
    tree = _forward_tree(module)
    if tree is None or len(tree.args.args) < 2:
        return False
    input_name = tree.args.args[1].arg  # after `self`
    others = {argument.arg for argument in (*tree.args.args[2:], *tree.args.kwonlyargs)}
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and _self_attribute(node.func) in children]
    if any(isinstance(node, ast.Name) and node.id in others for call in calls for node in ast.walk(call)):
        return False
    for statement in tree.body:
        uses = [node for node in ast.walk(statement) if isinstance(node, ast.Name) and node.id == input_name]
        reads = [use for use in uses if not isinstance(use.ctx, ast.Store)]
        allowed = list(_allowed_reads(statement, children))
        if any(read not in allowed for read in reads):
            return False
        is_rebound = len(reads) < len(uses)
        if is_rebound:
            # After a plain assignment the name is no longer the input. After `+=`, an `if` or a loop, it may be.
            return isinstance(statement, ast.Assign)
    return True


def _allowed_reads(statement: ast.stmt, children: Collection[str]) -> Iterator[ast.expr]:
    """The expressions that are passed straight to one of the children, or of which only the metadata is read."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Attribute) and node.attr in _TENSOR_METADATA:
            yield node.value
        elif isinstance(node, ast.Call) and _self_attribute(node.func) in children:
            yield from node.args


def tuple_length(module: nn.Module) -> int | None:
    """How many values the last `return` of a block's `forward` gives. None for a bare tensor, and without source.

    A tuple that is built up, as by `outputs = (hidden_states,) + rest`, counts as the longest that blocks have.
    """
    tree = _forward_tree(module)
    if tree is None:
        return None
    nodes = list(_in_source_order(tree))
    returns = [node for node in nodes if isinstance(node, ast.Return)]
    returned = returns[-1].value if returns else None
    if isinstance(returned, ast.Tuple | ast.List):
        return len(returned.elts)

    candidates = [returned]
    if isinstance(returned, ast.Name):
        assignments = [node for node in nodes if isinstance(node, ast.Assign)]
        candidates = [node.value for node in assignments if ast.unparse(node.targets[0]) == returned.id]
    for value in candidates:
        first_operand = value.left if isinstance(value, ast.BinOp) else value
        if isinstance(first_operand, ast.Tuple | ast.List):
            return _LONGEST_BLOCK_OUTPUT
    return None


def _class_of(module: nn.Module) -> type[nn.Module]:
    return original_classes(type(module))[0]


def _forward_tree(module: nn.Module) -> ast.FunctionDef | None:
    return _parsed(_class_of(module).forward)


@functools.cache
def _parsed(function: Callable[..., Any]) -> ast.FunctionDef | None:
    """The function's syntax tree without its docstring, or None if it has no source."""
    try:
        code = textwrap.dedent(inspect.getsource(inspect.unwrap(function)))
        tree = ast.parse(code).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    if not isinstance(tree, ast.FunctionDef):
        return None
    if ast.get_docstring(tree):
        del tree.body[0]
    return tree


@functools.cache
def _unparsed(tree: ast.FunctionDef) -> str:
    return "\n".join(ast.unparse(statement) for statement in tree.body)


def _self_attribute(node: ast.AST) -> str | None:
    """The `name` of a node that is `self.name`, and None for any other node."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
        return node.attr
    return None


def _in_source_order(node: ast.AST) -> Iterator[ast.AST]:
    """The node and all below it, depth first. `ast.walk` goes breadth first."""
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _in_source_order(child)


def _reachable_nodes(module: nn.Module) -> tuple[ast.AST, ...]:
    """The nodes of `forward`, with those of each helper method spliced in where it is first mentioned."""
    cls: type = _class_of(module)
    return _spliced_nodes(cls, _forward_tree(module))


@functools.cache
def _spliced_nodes(cls: type, forward: ast.FunctionDef | None) -> tuple[ast.AST, ...]:
    """Computes `_reachable_nodes`. `forward` is only for the cache's key, as a class may be patched and restored."""
    visited = set()

    def walk(name: str) -> Iterator[ast.AST]:
        visited.add(name)
        for statement in _method_body(cls, name):
            for node in _in_source_order(statement):
                yield node
                attribute = _self_attribute(node)
                if attribute and attribute not in visited:
                    yield from walk(attribute)

    return tuple(walk("forward"))


def _method_body(cls: type, name: str) -> list[ast.stmt]:
    """The statements of the class's method. There are none if it is no method, or one that every `nn.Module` has."""
    method = inspect.getattr_static(cls, name, None)
    is_torchs = hasattr(nn.Module, name) and name != "forward"
    if not inspect.isfunction(method) or is_torchs:
        return []
    tree = _parsed(method)
    return tree.body if tree else []
