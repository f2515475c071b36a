"""The recipes of docs/cells.md."""

import itertools

import pytest
import torch
from scans import check_scan, scan_values
from support import assert_near
from test_docs import ROOT, code_of

from padless import Ragged

pytestmark = pytest.mark.filterwarnings("error:padless.scan")

LENGTHS = [3, 0, 4, 1]


@pytest.fixture(scope="module")
def page():
    names = {}
    exec(code_of(ROOT / "docs/cells.md"), names)
    return names


@pytest.mark.parametrize(
    ("name", "states"),
    [
        ("LayerNormLSTM", 2),
        ("DeepCTRAUGRU", 1),
        ("AuthorsAUGRU", 1),
        ("Zoneout", 1),
        ("MinGRU", 1),
        ("SLSTM", 4),
    ],
)
def test_cells(backend, page, name, states):
    cell = page[name](5, 18).eval()
    weights = {name: w.detach() for name, w in cell.named_parameters()}
    init = torch.rand(4, 18) if states == 1 else tuple(torch.rand(states, 4, 18))
    xs = (torch.randn(8, 5), torch.rand(8, 1)) if "AUGRU" in name else torch.randn(8, 5)

    def make_step(weights):
        return lambda *args: torch.func.functional_call(cell, weights, args)

    check_scan(make_step, [weights], init, xs, LENGTHS)


def test_zoneout_keeps_a_share_of_the_units_in_training(page):
    h, cell = torch.randn(500, 40), page["Zoneout"](2, 40, p=0.3)
    final, _ = scan_values(cell, h, torch.randn(500, 2), [1] * 500)
    assert abs((final == h).float().mean() - 0.3) < 0.02


def test_the_crf_against_every_path(backend, page):
    scores, transitions = (torch.randn(n, 3, requires_grad=True) for n in (8, 3))
    tags = torch.randint(3, (8,))

    def score(row, path):
        emitted = row[range(len(path)), path].sum()
        return emitted + transitions[path[:-1], path[1:]].sum()

    expected = []
    for row, gold in zip(scores.split(LENGTHS), tags.split(LENGTHS), strict=True):
        paths = [score(row, list(path)) for path in itertools.product(range(3), repeat=len(row))]
        expected.append(score(row, gold.tolist()) - torch.stack(paths).logsumexp(0))
    batches = (Ragged.from_lengths(each, LENGTHS) for each in (scores, tags))
    found = [page["crf_log_likelihood"](*batches, transitions), torch.stack(expected)]
    assert_near(*found)
    grads = [torch.autograd.grad(each.sum(), (scores, transitions)) for each in found]
    assert_near(*map(torch.cat, grads))
