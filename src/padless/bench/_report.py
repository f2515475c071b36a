"""Rows as text tables."""

import statistics
from collections.abc import Sequence

from padless.bench._harness import Row


def format_table(rows: Sequence[Row]) -> str:
    """One Markdown table of rows that share a title, with the geometric mean of their speedups."""
    cells = [_cells(row) for row in rows]
    speedups = [row.speedup for row in rows if row.speedup is not None]
    if len(speedups) > 1:
        mean = statistics.geometric_mean(speedups)
        cells.append({"": "geometric mean", "vs best peer": f"{mean:.2f}x"})
    columns = list(dict.fromkeys(column for line in cells for column in line))
    lines = [columns, *([line.get(column, "") for column in columns] for line in cells)]
    widths = [max(3, *(len(line[i]) for line in lines)) for i in range(len(columns))]
    lines.insert(1, ["-" * width for width in widths])
    body = [
        " | ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in lines
    ]
    return "\n".join([f"{rows[0].table} (ms)", "", *(f"| {line} |" for line in body)])


def _cells(row: Row) -> dict[str, str]:
    cells = {"": row.name} | {name: _figure(ms) for name, ms in row.ms.items()}
    if row.speedup is not None:
        cells["vs best peer"] = f"{row.speedup:.2f}x"
    if row.limit_ms is not None:
        cells["of limit"] = f"{row.limit_ms / row.ms['padless']:.0%}"
    return cells | dict(row.notes)


def _figure(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 100 else f"{ms:#.3g}"
