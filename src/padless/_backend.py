"""Which implementation of the ops serves a device."""

import functools
import importlib.util
import os
import warnings
from types import ModuleType

import torch

from padless import _native

CPU_BUILDS = ("baseline", "avx2", "avx512")
_NAMES = ("reference", *CPU_BUILDS, "triton")
# The dict behind os.environ. It is read on every call, and os.environ.get takes a microsecond.
_ENVIRONMENT: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]


def backend(device: torch.device | str | int = "cpu") -> str:
    """Name the back end that runs padless's ops on `device`.

    It is the fastest one available, unless the environment variable `PADLESS_BACKEND` names
    another. A CPU build named there has no effect on other devices.

    Returns:
        `"reference"`, `"baseline"`, `"avx2"`, `"avx512"` or `"triton"`.

    Example:
        >>> backend("meta")
        'reference'
    """
    return backend_for(torch.device(device).type)


def backend_for(device_type: str) -> str:
    return _choose(device_type, _ENVIRONMENT.get(b"PADLESS_BACKEND", b""))


# This is `torch.compiler.assume_constant_result`, without the second it takes to import Dynamo.
backend_for._dynamo_marked_constant = True  # type: ignore[attr-defined]


def native() -> ModuleType:
    """The extension module of the CPU build in use."""
    name = backend_for("cpu")
    return _native.load(name if name in CPU_BUILDS else _native.builds()[-1])


@functools.cache
def _choose(device_type: str, setting: bytes) -> str:
    forced = os.fsdecode(setting)
    if forced and forced not in _NAMES:
        raise ValueError(f"PADLESS_BACKEND must be one of {', '.join(_NAMES)}, got {forced!r}.")
    if forced == "reference" or device_type == "meta":
        return "reference"
    if device_type == "cpu":
        return _choose_for_cpu(forced)
    if device_type != "cuda":
        return _fall_back("reference", f"it has no kernels for {device_type} devices")
    if torch.version.hip is not None:
        return _fall_back("reference", "its GPU kernels are for NVIDIA's cards")
    if importlib.util.find_spec("triton") is None:
        return _fall_back("reference", "Triton is not installed")
    return "triton"


def _choose_for_cpu(forced: str) -> str:
    if forced == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
        return "triton"
    try:
        builds = _native.builds()
    except ImportError as error:
        return _fall_back("reference", f"its compiled kernels did not load ({error})")
    if forced in CPU_BUILDS and forced not in builds:
        return _fall_back(builds[-1], f"this CPU cannot run PADLESS_BACKEND={forced}")
    return forced if forced in builds else builds[-1]


def _fall_back(name: str, reason: str) -> str:
    warn_once(f"padless is using its slower {name} back end: {reason}.")
    return name


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
