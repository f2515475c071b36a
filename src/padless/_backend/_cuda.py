"""Whether the Triton kernels can work on an NVIDIA card."""

import re

import torch

OLDEST_CARD = (8, 0)
TRITON_RELEASES = ("3.6", "3.7", "3.8")


def triton_problem(index: int | None, forced: bool) -> str | None:
    """Why they cannot, or None. If they are `forced`, only the absence of Triton counts."""
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if forced:
        return None
    if ".".join(re.findall(r"\d+", triton.__version__)[:2]) not in TRITON_RELEASES:
        return f"its kernels are for Triton {', '.join(TRITON_RELEASES)}, not {triton.__version__}"
    if not torch.cuda.is_available():
        return "torch cannot see a CUDA device"
    major, minor = torch.cuda.get_device_capability(index)
    if (major, minor) < OLDEST_CARD:
        return f"its kernels need a card of sm_80 or later, and this one is sm_{major}{minor}"
    try:
        with torch.cuda.device(index):
            triton.jit(_do_nothing)[(1,)]()
    except Exception as error:  # no C compiler, no libcuda, a card that ptxas does not know...
        return f"Triton cannot launch a kernel here ({type(error).__name__}: {error})"
    return None


def _do_nothing():  # type: ignore[no-untyped-def]  # Triton reads annotations
    """It takes no tensor, so it can be launched during a graph capture or an export."""
