"""Bad indices on a device become exceptions, without a wait and without a stray access."""

from types import SimpleNamespace

import pytest
import torch
from support import BACKENDS

from padless._core import late_errors
from padless.ops.segments._checks import _check_offsets

tl = pytest.importorskip("triton.language")
from padless._core.gpu.faults import check_ids, fault_record, load_lengths, load_spans  # noqa: E402
from padless._core.gpu.launch import kernel  # noqa: E402

on_triton = pytest.mark.parametrize(
    "device", [pytest.param(b.device, id="triton") for b in BACKENDS if b.name == "triton"]
)


@kernel()
def _read(DATA, OUT, FAULTS, count: tl.int64, bound: tl.int64, KIND: tl.constexpr):
    row = tl.arange(0, 8)
    mask = row < count
    if KIND == "ids":
        safe = check_ids(FAULTS, tl.load(DATA + row, mask, 0), row, mask, bound).to(tl.int64)
    elif KIND == "offsets":
        start, end = load_spans(FAULTS, DATA, row, mask, count, bound)
        safe = end - start
    else:
        safe = load_lengths(FAULTS, DATA, row, mask, bound)
    tl.store(OUT + row, safe, mask)


def read(kind, data, out):
    data = torch.tensor(data, device=out.device)
    _read((1,), data, out, fault_record("op", out), len(out), 5, kind)
    out.cpu()
    late_errors.raise_deferred()


@on_triton
@pytest.mark.parametrize(
    ("kind", "data", "safe", "error", "message"),
    [
        ("ids", [0, 7, -1], [1, 0, 0], IndexError, "op: id 7 at position 1 .* of 5 rows"),
        ("ids", [4, -(2**63)], [1, 0], IndexError, f"id {-(2**63)} at position 1"),
        ("offsets", [1, 3, 5], [2, 2], ValueError, "start at 0, but position 0 holds 1"),
        ("offsets", [0, 9, 1, 5], [5, 0, 4], ValueError, "position 2 holds 1 after 9"),
        ("offsets", [0, 2, 2**40], [2, 3], ValueError, f"5, but position 2 holds {2**40}"),
        ("lengths", [5, -2], [5, 0], ValueError, "row 1 has length -2"),
        ("lengths", [6, 0], [5, 0], ValueError, "row 0 has length 6, but the padded width is 5"),
    ],
)
def test_a_fault_is_named_once_and_made_safe(device, kind, data, safe, error, message):
    out = torch.zeros(len(safe), dtype=torch.int64, device=device)
    with pytest.raises(error, match=message):
        read(kind, data, out)
    assert out.tolist() == safe
    read("offsets", [0] * len(safe) + [5], out)


def test_a_check_on_a_copy_runs_once_it_has_arrived(monkeypatch):
    arrived = False
    event = SimpleNamespace(query=lambda: arrived)
    stream = SimpleNamespace(record_event=lambda: event)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    for offsets in ([0, 3], [0, 3, 1], [2, 3]):
        late_errors.check_later(_check_offsets, ("op", torch.tensor(offsets), 3), None)
    arrived = True
    with pytest.raises(ValueError, match=r"position 2 holds 1 after 3.*earlier call"):
        late_errors.raise_deferred()
    late_errors.raise_deferred()
