"""Rows as text tables and as JSON, with the machine that they were measured on."""

import dataclasses
import json
import platform
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch

import padless
from padless.bench._harness import Row, Settings


def describe_machine(settings: Settings) -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    machine = {"cpu": model[1] if model else platform.processor() or platform.machine()}
    if settings.device.type == "cuda":
        machine["gpu"] = torch.cuda.get_device_name(settings.device)
    return machine | {
        "threads": str(torch.get_num_threads()),
        "back end": padless.backend(settings.device),
        "dtype": str(settings.dtype).removeprefix("torch."),
        "torch": torch.__version__,
    }


def write_json(path: Path, machine: dict[str, str], rows: Sequence[Row]) -> None:
    records = [dataclasses.asdict(row) | {"speedup": row.speedup} for row in rows]
    path.write_text(json.dumps({"machine": machine, "rows": records}, indent=1) + "\n")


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
    return f"{ms:.0f}" if ms >= 99.95 else f"{ms:#.3g}"
