"""A pytest plugin that puts a build from `make test-sanitized` in place of the installed one."""

import importlib.util
import os
import sys
from pathlib import Path

import torch  # noqa: F401  (loaded first, so that the kernels share its OpenMP pool)

build = os.environ["PADLESS_BACKEND"]
(library,) = (Path(__file__).parents[1] / "build" / "sanitized").glob(f"{build}.*.so")
spec = importlib.util.spec_from_file_location(f"padless._native.{build}", library)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
