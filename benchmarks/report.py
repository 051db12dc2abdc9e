"""Results as a Markdown table, printed row by row."""

import math
from typing import Any


class Table:
    def __init__(self, title: str) -> None:
        self.title = title
        self.rows: list[dict[str, Any]] = []

    def add(self, row: dict[str, Any]) -> None:
        if not self.rows:
            print(f"\n{self.title}\n\n| {' | '.join(row)} |\n|{'---|' * len(row)}")
        self.rows.append(row)
        print(f"| {' | '.join(_cell(value) for value in row.values())} |", flush=True)


def ranked(title: str, rows: list[dict[str, Any]]) -> Table:
    """The worst against bitsandbytes first."""
    table = Table(title)
    for row in sorted(rows, key=lambda row: row["× bitsandbytes"] or math.inf):
        table.add(row)
    return table


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 4 else f"{value:.2f}"
    return "" if value is None else str(value)


def versus(times: dict[str, Any], *others: str) -> dict[str, Any]:
    """The times, followed by how many times as fast ours is as each of `others`."""
    return times | {f"× {name}": times[name] and times[name] / times["bnb_ops"] for name in others}
