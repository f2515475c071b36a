"""Reading the recordings in compat/recordings."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch


def recordings(pattern):
    """Runs a test with each matching file as `path`."""
    paths = sorted((Path(__file__).parent / "compat" / "recordings").glob(pattern))
    assert paths, f"no recordings match {pattern}"
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def load(path, device="cpu"):
    """The op's name, its keyword arguments, and tensors by group ("in", "out"...) and name."""
    groups = defaultdict(dict)
    with np.load(path) as file:
        for key in file:
            if "." in key:
                group, name = key.split(".")
                groups[group][name] = torch.from_numpy(file[key]).to(device)
        return str(file["op"]), json.loads(str(file["attrs"])), groups


def assert_matches(actual, recorded, name=""):
    """Equal to within the rounding of the run that was recorded."""
    assert (actual.dtype, actual.shape) == (recorded.dtype, recorded.shape), name
    largest = float(recorded.nan_to_num(0, 0, 0).abs().max()) if recorded.numel() else 0
    tolerance = (2e-3 if recorded.dtype == torch.float16 else 2e-5) * max(1, largest)
    torch.testing.assert_close(
        actual, recorded, rtol=0, atol=tolerance, equal_nan=True, msg=lambda text: f"{name}: {text}"
    )
