"""Draws the speed of each side in some benchmarks' JSON files, a panel for each file. Needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

LABELS = {
    "one-process": "oslo-fused, unsharded",
    "memory": "reading the weights",
}  # where a side's name says too little


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="written by the other scripts, except each_kernel.py")
    parser.add_argument("--output", type=Path, default=Path("speed.png"), help="default: %(default)s")
    options = parser.parse_args()

    columns = min(len(options.files), 2)
    lines = -(-len(options.files) // columns)
    figure, panels = pyplot.subplots(
        lines, columns, figsize=(5 * columns, 1.7 * lines), squeeze=False, layout="constrained"
    )
    for panel in panels.flat[len(options.files) :]:
        panel.remove()
    for panel, path in zip(panels.flat, options.files, strict=False):
        run = json.loads(path.read_text())
        speeds = {LABELS.get(name, name): row["speed"] for name, row in run["rows"].items() if "speed" in row}
        colors = ["#1f6fb2" if "oslo" in name else "#a6adb4" for name in speeds]
        panel.bar_label(panel.barh(list(speeds), list(speeds.values()), color=colors), fmt="%.2fx", padding=3)
        model = Path(run["settings"]["model"] or "Llama 125M").name
        title = f"{run['benchmark'].replace('_', ' ')}: {model}, {run['settings']['dtype']}"
        panel.set_title(title, loc="left", fontsize=10, parse_math=False)
        panel.set(xticks=[], xlim=(0, 1.15 * max(speeds.values())))
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(options.output, dpi=110)


if __name__ == "__main__":
    main()
