"""Draws time against rows from the files that `--json` wrote: python -m benchmarks.plot OUT.png RESULTS.json..."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main(output: str, *results: str) -> None:
    rows = [row for path in results for row in json.loads(Path(path).read_text())]
    shapes = list(dict.fromkeys(row["N×K"] for row in rows))
    names = [
        name
        for name in dict.fromkeys(key for row in rows for key in row)
        if name not in ("N×K", "rows") and "×" not in name
    ]
    figure, panels = plt.subplots(1, len(shapes), figsize=(4 * len(shapes), 3.8), squeeze=False, layout="constrained")
    for panel, shape in zip(panels[0], shapes, strict=True):
        for index, name in enumerate(names):
            points = sorted({row["rows"]: row[name] for row in rows if row["N×K"] == shape and row.get(name)}.items())
            style = {"color": "gray", "linestyle": ":"} if name == "floor" else {"color": f"C{index}", "marker": "."}
            width = 2.5 if name == "bnb_ops" else 1.2
            panel.loglog([m for m, _ in points], [time for _, time in points], label=name, linewidth=width, **style)
        panel.set(title=f"{shape} weight", xlabel="rows", ylabel="µs")
    panels[0, 0].legend()
    figure.savefig(output, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
