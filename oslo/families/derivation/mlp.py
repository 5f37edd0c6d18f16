"""Derives the formula of an MLP."""

from torch import Tensor, nn

from oslo.families.answer import require
from oslo.families.assumptions import Derived
from oslo.families.derivation.stand_in import StandIn, traced_input
from oslo.families.derivation.trace import Node, agrees, as_number, dropout_of, path_of, peel
from oslo.families.formula import MlpFormula, value_of
from oslo.kernels.activation import Activation, bias_activation_reference

_FUNCTIONS = {"silu": Activation.SILU, "relu": Activation.RELU}
_BY_TOKEN = {*_FUNCTIONS, "input", "linear", "layer", "mul", "chunk", "split", "clamp", "float", "to"}


def derive_mlp(module: nn.Module) -> Derived[MlpFormula]:
    """What a module that takes one tensor computes, with paths that start at it."""
    copy = StandIn(module)
    x = traced_input(module)
    with copy.start(is_training=True) as trace:
        y = copy.module(trace.add(x.clone(), "input"))
    formula, source = read_mlp(trace.node_of(y))
    require(source.op == "input", "its first layers do not read its input")

    for is_training in (True, False):
        with copy.start(is_training):
            actual = copy.module(x.clone())
            expected = mlp_reference(copy, formula, x)
        require(agrees(actual, expected), "its MLP gives other numbers than the formula")
    return Derived.of(module, formula, trace.called, copy.read)


def treats_tokens_alone(module: nn.Module) -> None:
    """A trial: only linear layers read the input, and all that follows goes token by token, with no dropout inside."""
    copy = StandIn(module)
    with copy.start(is_training=True) as trace:
        y = copy.module(trace.add(traced_input(module), "input"))
    _, last = peel(trace.node_of(y), "dropout")
    for node in last.history():
        require(node.op in _BY_TOKEN, f"it has a step, {node.op}, that may not treat each token alone")
        require(node.op == "linear" or all(one.op != "input" for one in node.inputs), "it reads its input again")


def read_mlp(output: Node) -> tuple[MlpFormula, Node]:
    """The MLP that ends at this node, and the node that it reads."""
    output_dropout, node = peel(output, "dropout")
    down, node = peel(node, "linear")
    inner_norm = None
    if node.op == "layer" and node.inputs[0].op in ("mul", "layer", "dropout"):
        inner_norm, node = peel(node, "layer")
    dropout, node = peel(node, "dropout")

    is_gated = node.op == "mul" and len(node.inputs) == 2
    kinds = ("layer", *_FUNCTIONS)
    activation, *up = sorted(node.inputs, key=lambda factor: factor.op not in kinds) if is_gated else [node]
    require(activation.op in kinds, "its MLP has no activation in the usual place")
    takes_factor = is_gated and up[0].op == "argument"
    is_gated = is_gated and not takes_factor
    halves = [activation.inputs[0], *up] if is_gated else [activation.inputs[0]]
    limit = None
    if is_gated and all(half.op == "clamp" and half.numbers for half in halves):
        limit = as_number(max(halves[0].numbers))
        halves = [half.inputs[0] for half in halves]
    if is_gated and all(half.op in ("chunk", "split") for half in halves):
        halves = [half.inputs[0] for half in halves]
    columns = list(dict.fromkeys(halves))
    require(all(column.op == "linear" for column in columns), "its MLP has steps before the activation")
    require(len({column.inputs for column in columns}) == 1, "its gate and up layers read different tensors")

    formula = MlpFormula(
        columns=tuple(column.path for column in columns),
        out=path_of(down),
        activation=_FUNCTIONS.get(activation.op, activation.path),
        is_gated=is_gated,
        limit=limit,
        takes_factor=takes_factor,
        dropout=dropout_of(dropout),
        inner_norm=path_of(inner_norm),
        output_dropout=dropout_of(output_dropout),
    )
    return formula, columns[0].inputs[0]


def mlp_reference(copy: StandIn, formula: MlpFormula, x: Tensor, factor: Tensor | None = None) -> Tensor:
    """The formula on a stand-in's layers."""
    parts = [copy.apply(path, x) for path in formula.columns]
    if formula.is_gated and len(parts) == 1:
        parts = list(parts[0].chunk(2, dim=-1))
    if formula.limit is not None:
        limit = value_of(copy.module, formula.limit)
        parts = [parts[0].clamp(max=limit), parts[1].clamp(-limit, limit)]
    if isinstance(formula.activation, str):
        hidden = copy.apply(formula.activation, parts[0])
    else:
        hidden = bias_activation_reference(parts[0], None, formula.activation)
    if formula.is_gated:
        hidden = hidden * parts[1]
    if formula.takes_factor and factor is not None:
        hidden = hidden * factor
    hidden = copy.apply(formula.inner_norm, copy.drop(formula.dropout, hidden))
    return copy.drop(formula.output_dropout, copy.apply(formula.out, hidden))
