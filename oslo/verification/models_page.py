"""docs/models.md, from the sweep's results."""

import re
from collections.abc import Collection, Mapping

from oslo.families.verified import FEATURES, Entry
from oslo.verification.check import WHOLE

_COLUMNS = (
    *("Type", "Tensor ranks, split by", "`sequence_parallel`", "Stages", "Context ranks", "Expert ranks", "Fused"),
    "[Isolates documents](data.md#packing)",
)
_HEAD = """# Models

`make sweep` writes this page. Of the {total} causal-LM types in transformers {version}, **{tensor}** run over tensor
ranks, **{pipeline}** over stages, **{context}** on context ranks, {sequence} with `sequence_parallel`, and {fused}
fused, **{whole}** of them as [whole blocks](families.md#what-is-fused). Of the {with_experts} that have experts,
**{expert}** run on expert ranks. The other cases are refused, with the reason given here. The last rows are types that
are not among those {total}. A row with words after the type is for switches that published checkpoints set.
A row holds for configs with the same switches. Any other is [checked as it loads](families.md#the-check-at-loading).

"Yes" means that a shrunken model of that config, on two CPU ranks, gives plain transformers' loss, gradients, logits
and cached generation from padded prompts, fused and not. With tensor ranks, stages or expert ranks, transformers also
reloads what it saves, and neither tensor rank nor stage holds over 65% of the blocks' parameters.
[families.md](families.md) has the method, says what a split by layers costs, and shows how to check your own config.

"""


def _in_words(reason: str) -> str:
    """Without the exception's own text, which the error at loading still gives."""
    if reason.startswith("its forward fails there"):
        return "its forward does not run at this layout"
    return re.sub(r"(at a tiny size):.*", r"\1", reason).replace("|", "\\|").replace("<", "\\<")


def _row(title: str, entry: Entry) -> str:
    cells = []
    for feature in FEATURES:
        reason = _in_words(entry["refused"].get(feature, ""))
        if feature == "expert" and not entry.get("has experts", True):
            cells.append("")
        elif not reason and feature == "fused" and "fused as" in entry:
            cells.append(f"yes: {entry['fused as']}")
        elif not reason:
            cells.append(f"yes: {', '.join(entry['split by'])}" if feature == "tensor" else "yes")
        else:
            cells.append("no: the same" if f"no: {reason}" in cells else f"no: {reason}")
    cells.append("yes" if entry.get("isolates documents") else "no")
    return f"| {title} | {' | '.join(cells)} |\n"


def page(results: Mapping[str, Entry], others: Collection[str], version: str) -> str:
    """The page's text. `others` are the keys that are no causal-LM types, and `version` is transformers'."""
    causal = sorted(key for key in results if key not in others)
    counts = {feature: sum(feature not in results[key]["refused"] for key in causal) for feature in FEATURES}
    with_experts = sum(results[key].get("has experts", False) for key in causal)
    fused = [results[key] for key in causal if "fused" not in results[key]["refused"]]
    whole = sum(entry.get("fused as") == WHOLE for entry in fused)
    head = _HEAD.format(total=len(causal), whole=whole, with_experts=with_experts, version=version, **counts)
    rows = [f"| {' | '.join(_COLUMNS)} |\n", "|---" * len(_COLUMNS) + "|\n"]
    for key in causal + [other for other in others if other in results]:
        rows.append(_row(f"`{key}`", results[key]))
        rows += [_row(f"`{key}`, {name}", variant) for name, variant in results[key].get("variants", {}).items()]
    return head + "".join(rows)
