"""What a suite yields, and how it is timed."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch

from padless._backend import native

Call = Callable[[], object]


class Named(Protocol):
    @property
    def name(self) -> str: ...


Workload = TypeVar("Workload", bound=Named)


@dataclass(frozen=True)
class Settings:
    """What the user asked for."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    workloads: tuple[str, ...] = ()  # all, if empty
    seconds: float = 1.0  # spent on each contender
    custom: tuple[Any, ...] = ()  # the user's own workloads, one of each type

    def chosen(self, workloads: Iterable[Workload]) -> list[Workload]:
        """Those of a suite's workloads, and of the user's of the same type, that were asked for."""
        known = list(workloads)
        known += [w for w in self.custom if type(w) is type(known[0])]
        return [w for w in known if not self.workloads or w.name in self.workloads]


@dataclass(frozen=True)
class Row:
    """One line of a table: padless and its peers doing the same work."""

    table: str
    name: str
    ms: Mapping[str, float]  # by contender; "padless" is one, and the rest are its peers
    limit_ms: float | None = None  # what the hardware allows
    notes: Mapping[str, str] = field(default_factory=dict)  # further columns

    @property
    def speedup(self) -> float | None:
        """The best peer's time over padless's."""
        peers = [ms for name, ms in self.ms.items() if name != "padless"]
        return min(peers) / self.ms["padless"] if peers else None


def race(calls: Mapping[str, Call], settings: Settings) -> dict[str, float]:
    """The median wall time of each call in ms, host overhead included.

    The calls take turns, so that a noisy moment hits them all. One that takes longer than the
    whole allowance is timed once.
    """
    rounds = 5
    first = {name: _seconds(call, settings.device) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if samples[name] and min(first[name], *samples[name]) > settings.seconds:
                continue
            deadline = time.perf_counter() + settings.seconds / rounds
            samples[name].append(_seconds(call, settings.device))
            while time.perf_counter() < deadline:
                samples[name].append(_seconds(call, settings.device))
    return {name: statistics.median(times) * 1e3 for name, times in samples.items()}


def check_agreement(what: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    """Refuse to time a result that differs from the peer's by more than rounding explains."""
    # On a GPU, float32 products may be TF32's.
    allowed = 3e-2 if ours.element_size() == 2 else 1e-4 if ours.is_cpu else 5e-3
    ours, theirs = ours.detach().double(), theirs.detach().double()
    error = float((ours - theirs).norm() / theirs.norm().clamp_min(1e-30))
    if not error <= allowed:
        raise RuntimeError(f"{what}: padless differs from its peer, by {error:.1e} of the norm.")


def limit_ms(operations: float, settings: Settings) -> float | None:
    """The time for float32 operations at the CPU's peak, measured now: the clock speed drifts."""
    if settings.device.type != "cpu" or settings.dtype != torch.float32:
        return None
    rates = []
    for _ in range(5):
        start = time.perf_counter()
        done = native().spin_multiply_adds(2_000_000, torch.get_num_threads())
        rates.append(done / (time.perf_counter() - start))
    return operations / max(rates) * 1e3


def _seconds(call: Call, device: torch.device) -> float:
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    call()
    if on_gpu:
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
