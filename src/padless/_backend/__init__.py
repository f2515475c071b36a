"""Which implementation of the ops serves a device."""

import functools
import os
import warnings
from types import ModuleType
from typing import Any

import torch

from padless import _native, _torch
from padless._backend._cuda import triton_problem

CPU_BUILDS = ("baseline", "avx2", "avx512")
_NAMES = ("reference", "torch", *CPU_BUILDS, "triton")

# The setting is read on every call. os.environ.get takes a microsecond, so this goes to the dict
# behind it, whose keys are bytes or text by platform.
_ENVIRONMENT: Any = getattr(os.environ, "_data", os.environ)
_KEY = "PADLESS_BACKEND" if _ENVIRONMENT is os.environ else os.environ.encodekey("PADLESS_BACKEND")


def backend(device: torch.device | str | int = "cpu") -> str:
    """Name the back end that runs padless's ops on `device`.

    It is the fastest one available, unless the environment variable `PADLESS_BACKEND` names
    another. A CPU build named there has no effect on other devices. A back end with kernels of its
    own still leaves to `"torch"` the calls at which torch is faster.

    Returns:
        `"reference"`, `"torch"`, `"baseline"`, `"avx2"`, `"avx512"` or `"triton"`.

    Example:
        >>> backend("meta")
        'reference'
    """
    device = torch.device(device)
    return backend_for(device.type, device.index)


@_torch.constant_result
def backend_for(device_type: str, index: int | None = None) -> str:
    return _choose(device_type, index, _ENVIRONMENT.get(_KEY, ""))


def backend_of(tensor: torch.Tensor) -> str:
    if tensor.is_cpu:
        return backend_for("cpu")
    return backend_for("cuda" if tensor.is_cuda else tensor.device.type, tensor.get_device())


@_torch.constant_result
def is_forced(name: str) -> bool:
    """Whether `PADLESS_BACKEND` names this back end, which then takes every call that it can."""
    return _ENVIRONMENT.get(_KEY) in (name, name.encode())


def native() -> ModuleType:
    """The extension module of the CPU build in use."""
    name = backend_for("cpu")
    return _native.load(name if name in CPU_BUILDS else _native.builds()[-1])


@functools.cache
def _choose(device_type: str, index: int | None, setting: bytes | str) -> str:
    forced = os.fsdecode(setting)
    if forced and forced not in _NAMES:
        raise ValueError(f"PADLESS_BACKEND must be one of {', '.join(_NAMES)}, got {forced!r}.")
    if forced == "reference" or device_type == "meta":
        return "reference"
    if forced == "torch":
        return "torch"
    if device_type == "cpu":
        return _choose_for_cpu(forced)
    if device_type != "cuda" or torch.version.hip is not None:
        return "torch"
    problem = triton_problem(index, forced == "triton")
    return "triton" if problem is None else _fall_back("torch", problem)


def _choose_for_cpu(forced: str) -> str:
    if forced == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
        return "triton"
    try:
        builds = _native.builds()
    except ImportError as error:
        return _fall_back("torch", f"its compiled kernels did not load ({error})")
    if forced in CPU_BUILDS and forced not in builds:
        return _fall_back(builds[-1], f"this CPU cannot run PADLESS_BACKEND={forced}")
    return forced if forced in builds else builds[-1]


def _fall_back(name: str, reason: str) -> str:
    warn_once(f"padless is using its {name} back end: {reason}.")
    return name


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
