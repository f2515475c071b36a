"""The named workloads. Lengths are seeded log-normal draws, and ids follow a Zipf law."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


def log_normal_lengths(count: int, mean: float, spread: float, longest: int) -> Tensor:
    drawn = np.random.default_rng(0).lognormal(mean, spread, count)
    return torch.from_numpy(np.clip(np.rint(drawn), 1, longest).astype(np.int64))


def zipf_ids(count: int, rows: int, seed: int = 0) -> Tensor:
    """Ids whose popularity falls as 1 / rank, with the popular ones scattered over the table."""
    rank = np.floor(rows ** np.random.default_rng(seed).random(count)).astype(np.int64) - 1
    return torch.from_numpy(rank * 7919 % rows)


def read_lengths(path: Path) -> Tensor:
    """A whole number on each line. Blank lines, and one heading without digits, are passed over."""
    data = path.read_bytes()
    text = data.decode(
        "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace"
    )
    lengths: list[int] = []
    begun = False
    for number, line in enumerate(text.splitlines(), 1):
        field = line.strip().strip('"')
        if whole := re.fullmatch(r"([0-9]{1,9})(\.0|\.00)?", field):
            lengths.append(int(whole[1]))
        elif field and (begun or re.search(r"\d", field)):
            raise ValueError(f"{path}, line {number}: expected one length, got {line[:40]!r}")
        begun = begun or bool(field)
    if not any(lengths):
        raise ValueError(f"{path} holds no length above 0")
    return torch.tensor(lengths)


@dataclass(frozen=True)
class Sequences:
    name: str
    lengths: Tensor
    inputs: int
    hidden: int


@dataclass(frozen=True)
class Bags:
    name: str
    lengths: Tensor
    rows: int
    dim: int
    tables: int = 1


SEQUENCES = (
    Sequences("clicks", log_normal_lengths(256, 3.5, 0.9, 200), 128, 128),
    Sequences("sessions", log_normal_lengths(1024, 2.0, 0.9, 100), 64, 64),
    Sequences("text", log_normal_lengths(64, 2.8, 0.6, 80), 256, 256),
    Sequences("speech", log_normal_lengths(32, 5.3, 0.4, 400), 512, 512),
    Sequences("equal", torch.full((64,), 128), 256, 256),
)

BAGS = (
    Bags("history", log_normal_lengths(4096, 3.5, 0.9, 200), 1_000_000, 64),
    Bags("tags", log_normal_lengths(16384, 1.0, 0.6, 10), 100_000, 32),
    Bags("wide", log_normal_lengths(2048, 3.5, 0.9, 200), 2_000_000, 128),
    Bags("columns", torch.ones(4096, dtype=torch.int64), 100_000, 16, tables=26),
)
