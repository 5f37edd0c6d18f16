"""What a block calls around its branches, besides norms: hyper-connections, and experts that it holds itself.

Such a module's own `forward` always runs, so a formula need only know where each of its results goes. Its probe
returns tensors that all differ, and the block's check then shows any that goes elsewhere.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from oslo.compat import source
from oslo.families.answer import require
from oslo.families.assumptions import argument_names
from oslo.families.block import Branch
from oslo.families.derivation.stand_in import layer_probe
from oslo.families.derivation.trace import Node, peel
from oslo.families.feed_forward import Experts
from oslo.families.formula import Connection, ExpertsBeside, Streams

_STREAMS = 5  # in a probe. A block's own code takes their number from its tensors


def connections_in(block: nn.Module, branches: Collection[str], hidden_size: int) -> list[str]:
    """The paths of the children, but for the `branches`, that make three results out of several streams."""

    def reads_streams(module: nn.Module) -> bool:
        return any(one.ndim and one.shape[-1] >= 2 * hidden_size > 0 for one in module.parameters())

    return [path for path in _with_three_results(block) if path not in branches and reads_streams(getattr(block, path))]


def _with_three_results(block: nn.Module) -> list[str]:
    return [
        path
        for path, module in block.named_children()
        if len(argument_names(module)) == 1 and source.tuple_length(module) == 3
    ]


def shape_of_token(connections: Sequence[Connection], hidden_size: int) -> tuple[int, ...]:
    """Of the hidden states that a probed block is given."""
    if not connections:
        return (hidden_size,)
    return (_STREAMS, hidden_size) if connections[0].streams is Streams.MIXED else (_STREAMS * hidden_size,)


def probes(
    block: nn.Module, branches: Sequence[Branch], connections: Sequence[Connection]
) -> dict[str, tuple[str, Callable[..., Any]]]:
    """By path, the kind of step and the function that stand for each such module."""
    found: dict[str, tuple[str, Callable[..., Any]]] = {
        one.path: ("connection", partial(_connection_probe, one)) for one in connections
    }
    stacks = [one.body.path for one in branches if isinstance(one.body, Experts) and one.derived is not None]
    if stacks and not connections:
        found |= {path: ("experts", partial(_experts_probe, path)) for path in stacks}
        found |= {path: ("router", partial(_router_probe, path)) for path in _with_three_results(block)}
    return found


def _connection_probe(connection: Connection, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    y = layer_probe(connection.path, streams).flatten(2).unflatten(2, (_STREAMS, -1))
    gains, x = y[..., 0].sin(), y.mean(2)
    if connection.streams is Streams.MIXED:
        return gains, gains.unsqueeze(-1) * y[..., 1].cos().unsqueeze(-2), x
    return x, y.flatten(2), gains


def _router_probe(path: str, x: Tensor) -> tuple[Tensor, ...]:
    return layer_probe(path, x)[..., :3].split(1, dim=-1)


def _experts_probe(path: str, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    return layer_probe(path, x) * weights + chosen


def read_experts(node: Node) -> tuple[ExpertsBeside | None, Node]:
    """The experts whose output this node adds to a body's, and the body's. Otherwise None, and the node."""
    if node.op != "add" or [term.op for term in node.inputs] != ["layer", "layer"]:
        return None, node
    of_body, of_experts = node.inputs
    experts = of_experts.inputs[0]
    require(experts.op == "experts", "a branch is a sum of several")
    norm_before, _ = peel(experts.inputs[0], "layer")
    require(norm_before and experts.inputs[1].op == "router", "it calls its experts in another way")
    paths = (experts.inputs[1].path, experts.path, experts.inputs[0].path, of_experts.path, of_body.path)
    return ExpertsBeside(*paths), of_body.inputs[0]
