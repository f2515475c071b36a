"""Compile the time loops over many sizes and cards. It takes long, so it needs PADLESS_SWEEP=1."""

import os

import pytest
import torch
from layers import KERNEL_CELLS, OPTIONS, leaves, make_layer

from padless.ops.recurrent import KEEP_NOTHING, KEEP_STATES, run_layer

if os.environ.get("PADLESS_SWEEP") != "1":
    pytest.skip("needs PADLESS_SWEEP=1", allow_module_level=True)

from offline import CARDS, pretend

PRECISIONS = {"half": torch.bfloat16, "tf32": torch.float32, "ieee": torch.float32}


@pytest.mark.filterwarnings("error:padless is using a slower shape")
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("cell", KERNEL_CELLS)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("hidden", [20, 64, 128, 200, 256, 333, 512, 1024, 2560], ids="h{}h".format)
def test_the_first_shape_chosen_fits(card, cell, precision, hidden, monkeypatch):
    if precision == "ieee":
        monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    layer = make_layer(cell, [2, 1], 24, hidden, "packed", set(OPTIONS))
    layer, inputs = leaves(layer, PRECISIONS[precision])
    with pretend(CARDS[card]) as launches:
        result = run_layer(layer._replace(keep=KEEP_STATES if cell == "lstm" else KEEP_NOTHING))
        parts = [part for part in result if part is not None]
        torch.autograd.grad(parts, inputs, parts)
    for launch in launches:
        print(launch.name, launch.grid, launch.metadata.shared, launch.resources())
        assert launch.metadata.shared <= CARDS[card].shared_memory
