"""docs/models.md, from the sweep's results."""

import re
from collections.abc import Collection, Iterable, Mapping

from oslo.families.verified import FEATURES, Entry
from oslo.verification.check import WHOLE
from oslo.verification.family_runs import ABILITIES
from oslo.verification.features import BY_HEADS
from oslo.verification.published import CHECKPOINTS, FAMILIES, PublishedCheckpoint

_FAMILIES = """# Models

## Twelve families, as they are published

{table}
[twelve-families.md](twelve-families.md) says how to start with each, and what to look out for.
**{yes} of the {cells}** cells that apply say yes ({share:.0%}). A dash marks what does not apply.
`make sweep` writes this page. A cell comes from runs against plain transformers {version}, of a shrunken model with
the switches and the tower of each of the family's [checkpoints](#the-checkpoints). It says yes only if all pass.

- **Tensor ranks** pass as for [any type](#causal-lm-types), and divide every mixer by head.
- **Stages**, **context ranks** and **expert ranks** pass as for any type.
- **Packing**: documents in one row get the loss, gradients and logits that each has alone, also on tensor ranks.
- **Whole blocks**: `fuse()` runs [every block by its formula](families.md#what-is-fused).
- **Images**: rows with none, one and two run fused, on tensor ranks, on stages and on context ranks.
- **Quantized files**: a checkpoint in the low-precision format that it is published in loads on tensor ranks and on
  stages, and computes what transformers does with the values that it stands for.
- **LoRA**: on tensor ranks and on stages, the default targets get the loss and gradients of peft in one process.

### The checkpoints

A config with the switches of one of these skips [the check at loading](families.md#the-check-at-loading).

{checkpoints}
"""
_COLUMNS = (
    *("Type", "Tensor ranks", "`sequence_parallel`", "Stages", "Context ranks", "Expert ranks", "Fused"),
    "[Isolates documents](data.md#packing-documents)",
)
_TYPES = """## Causal-LM types

Of the {total} causal-LM types in transformers {version}, **{tensor}** run over tensor
ranks, **{pipeline}** over stages, **{context}** on context ranks, {sequence} with `sequence_parallel`, and {fused}
fused, **{whole}** of them as [whole blocks](families.md#what-is-fused). Of the {with_experts} that have experts,
**{expert}** run on expert ranks. The other cases are refused, with the reason given here. The last rows are types that
are not among those {total}. A row with words after the type is for switches that published checkpoints set.
A row holds for configs with the same switches. Any other is [checked as it loads](families.md#the-check-at-loading).

"Yes" means that a shrunken model of that config, on two CPU ranks, gives plain transformers' loss, gradients, logits
and cached generation from padded prompts, fused and not. With tensor ranks, stages or expert ranks, transformers also
reloads what it saves. No tensor rank holds over 65% of the blocks' parameters, and stages hold at most 65% on average:
they may be uneven, as a few unequal blocks are, but may not both hold the same weights.
[families.md](families.md) has the method, and shows how to check your own config.

"Partly" passes the same check, but gains less:

- **Tensor ranks** divide the weights one layer at a time. Each repeats what lies between the layers and keeps the whole
  cache, and each layer costs an exchange.
- **Fused** has norms, linear layers and the loss on the kernels, and perhaps attention or the MLP. The rest of
  a block is the model's own code, and there is no [native decoding step](decoding.md).

{table}
"""
_IMAGE_TYPES = """## Image-text types

Of the {total} image-text types, {running} run with images at a tiny size in plain transformers, and **{both}** of those
({share:.0%}) do so over tensor ranks and over stages.
"Yes" means the same as above, for text alone and for rows with none, one and two images, or with one each if the type
needs that. "Text alone" means that the model loads, and that a call with images is refused.

{table}
These do not run with images at a tiny size, or take images in a form that the check cannot make: {others}.
"""


def _in_words(reason: str) -> str:
    """Without the exception's own text, which the error at loading still gives."""
    if reason.startswith("its forward fails there"):
        return "its forward does not run at this layout"
    return re.sub(r"(at a tiny size):.*", r"\1", reason).replace("|", "\\|").replace("<", "\\<")


def _type_row(title: str, entry: Entry) -> list[str]:
    cells = []
    for feature in FEATURES:
        reason = _in_words(entry["refused"].get(feature, ""))
        if feature == "expert" and not entry.get("has experts", True):
            cells.append("")
        elif not reason and feature == "fused" and "fused as" in entry:
            cells.append("yes" if entry["fused as"] == WHOLE else "partly")
        elif not reason and feature == "tensor":
            cells.append("yes" if BY_HEADS in entry["split by"] else "partly")
        elif not reason:
            cells.append("yes")
        else:
            cells.append("no: the same" if f"no: {reason}" in cells else f"no: {reason}")
    cells.append("yes" if entry.get("isolates documents") else "no")
    return [title, *cells]


def _table(columns: Collection[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (columns, *rows)]
    return lines[0] + "|---" * len(columns) + "|\n" + "".join(lines[1:])


def _family_cell(ability: str, checkpoints: Iterable[PublishedCheckpoint], published: Mapping[str, Entry]) -> str:
    applies = False
    for checkpoint in checkpoints:
        entry = published.get(checkpoint.name)
        reason = entry["lacks"].get(ability) if entry else "it was not swept"
        if reason:
            return f"no: in {checkpoint.name.partition('/')[2]}, {_in_words(reason)}"
        applies |= entry is not None and ability in entry["has"]
    return "yes" if applies else "-"


def _families(published: Mapping[str, Entry], version: str) -> str:
    rows = [[name, *(_family_cell(one, FAMILIES[name], published) for one in ABILITIES)] for name in FAMILIES]
    cells = [cell for row in rows for cell in row[1:] if cell != "-"]
    checkpoints = [
        (f"`{one.name}`", f"`{one.model_type}`", one.low_precision or "", one.unconfirmed)
        for one in CHECKPOINTS.values()
    ]
    return _FAMILIES.format(
        table=_table(("Family", *ABILITIES.values()), rows),
        checkpoints=_table(("Checkpoint", "Type", "Low precision", "Not confirmed from its config"), checkpoints),
        yes=cells.count("yes"),
        cells=len(cells),
        share=cells.count("yes") / len(cells),
        version=version,
    )


def _types(results: Mapping[str, Entry], others: Collection[str], version: str) -> str:
    causal = sorted(key for key in results if key not in others)
    counts = {feature: sum(feature not in results[key]["refused"] for key in causal) for feature in FEATURES}
    with_experts = sum(results[key].get("has experts", False) for key in causal)
    fused = [results[key] for key in causal if "fused" not in results[key]["refused"]]
    whole = sum(entry.get("fused as") == WHOLE for entry in fused)
    rows = []
    for key in causal + [other for other in others if other in results]:
        rows.append(_type_row(f"`{key}`", results[key]))
        rows += [_type_row(f"`{key}`, {name}", variant) for name, variant in results[key].get("variants", {}).items()]
    table = _table(_COLUMNS, rows)
    return _TYPES.format(
        total=len(causal), whole=whole, with_experts=with_experts, version=version, table=table, **counts
    )


def _image_cell(entry: Entry, feature: str) -> str:
    if reason := entry["refused"].get(feature):
        return f"no: {_in_words(reason)}"
    if reason := entry.get("refuses images", {}).get(feature):
        return f"text alone: {_in_words(reason)}"
    return "yes"


def _image_types(results: Mapping[str, Entry]) -> str:
    running = sorted(key for key in results if "switches" in results[key])
    rows = [
        [f"`{key}`", *(_image_cell(results[key], one) for one in ("tensor", "pipeline", "fused"))] for key in running
    ]
    both = sum(row[1:3] == ["yes", "yes"] for row in rows)
    return _IMAGE_TYPES.format(
        total=len(results),
        running=len(running),
        both=both,
        share=both / max(1, len(running)),
        table=_table(("Type", "Tensor ranks", "Stages", "Fused"), rows),
        others=", ".join(f"`{key}`" for key in sorted(results) if key not in running),
    )


def page(
    published: Mapping[str, Entry],
    results: Mapping[str, Entry],
    image_results: Mapping[str, Entry],
    others: Collection[str],
    version: str,
) -> str:
    """The page's text. `others` are the keys of `results` that are no causal-LM types. `version` is transformers'."""
    return _families(published, version) + _types(results, others, version) + _image_types(image_results)
