"""A cell that the kernels have never heard of: Elman's, with one gate and no second state."""

import pytest
from layers import OPTIONS, check_layer, make_layer
from support import INTERPRETED
from torch.nn.functional import linear

from padless.ops.recurrent import CELLS
from padless.ops.recurrent._route import choose_route
from padless.ops.recurrent.cells import Cell

if not INTERPRETED:
    pytest.skip("needs TRITON_INTERPRET=1", allow_module_level=True)

import triton
import triton.language as tl
from interpreter import emulate

from padless._core.gpu.launch import Device
from padless.ops.recurrent._triton.activations import tanh
from padless.ops.recurrent._triton.cells import TRITON_CELLS, TritonCell

pytestmark = pytest.mark.usefixtures("backend")


def step(x, masked_h, h, w, layer):
    h = (x + linear(masked_h, w.hidden, w.hidden_bias)).tanh()
    return h, h, (h,)


@triton.jit
def forward(slots, before, peephole, clip):
    h = tanh(slots[0])
    return h, h, (h,)


@triton.jit
def backward(gates, h, before, dh, dc, peephole, clip):
    return (dh * (1 - h * h),), tl.zeros(dh.shape, dh.dtype)


@pytest.fixture
def layer(monkeypatch):
    monkeypatch.setitem(CELLS, "elman", Cell("elman", "Elman", 1, 1, False, step))
    return make_layer("elman", [3, 0, 2], 5, 40, options=OPTIONS)


def test_without_kernels_it_takes_the_torch_back_end(layer):
    assert choose_route(layer._replace(x=layer.x.float())) == "torch"
    check_layer(layer)


def test_its_arithmetic_is_all_that_the_kernels_need(layer, monkeypatch):
    monkeypatch.setitem(TRITON_CELLS, "elman", TritonCell("elman", forward, backward))
    with emulate(Device(4, 30 * 1024, 80, concurrent=True)) as launches:
        check_layer(layer)
    assert {args[-1].members for name, _, args in launches if name.endswith("loop")} == {2}
