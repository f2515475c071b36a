"""Rows as a bar chart of speed against the best peer, with a panel for each table."""

from collections.abc import Sequence
from pathlib import Path

from padless.bench._harness import Row

WIN, LOSS = "#2a6fb0", "#c8552d"


def write_chart(path: Path, machine: dict[str, str], rows: Sequence[Row]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    tables: dict[str, list[tuple[str, float]]] = {}
    for row in rows:
        if row.speedup is not None:
            tables.setdefault(row.table, []).append((row.name, row.speedup))
    columns = 2 if len(tables) > 1 else 1
    lines = -(-len(tables) // columns)
    bars = max(map(len, tables.values()), default=0)
    figure = Figure(figsize=(9, 0.6 + lines * (0.7 + 0.24 * bars)), layout="constrained")
    for place, (title, results) in enumerate(tables.items(), 1):
        names, speedups = zip(*results, strict=True)
        axes = figure.add_subplot(lines, columns, place)
        drawn = axes.barh(names, speedups, color=[WIN if s >= 1 else LOSS for s in speedups])
        axes.bar_label(drawn, fmt="%.1fx", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, fontsize=11)
        axes.set_xlim(0, 1.15 * max(1, *speedups))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    about = ", ".join(f"{key}: {value}" for key, value in machine.items())
    figure.supxlabel(f"padless's speed over the best peer's\n{about}", fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text stays text, and the file small
        figure.savefig(path)
