"""What only a real GPU can show of lookups and optimizers: races, graphs, waits and late errors."""

import pytest
import torch
from on_device import captured, device_kept_busy, same
from support import assert_near, raises_soon
from torch.autograd import grad

import padless
from padless import Ragged, embedding, embedding_bag, embedding_bags, optim, pool

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:padless is using")]

DEVICE = "cuda"
MODES = ["sum", "mean", "sqrtn", "max", "min", "first", "last"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
OPTIMIZERS = [optim.SGD, optim.Adagrad, optim.RowwiseAdagrad, optim.AdamW]


def skewed_bags(bags, rows, longest):
    """Short bags and one long one, of ids that follow Zipf's law."""
    lengths = torch.randint(12, (bags,))
    lengths[bags // 2] = longest
    ids = (rows ** torch.rand(int(lengths.sum()))).long() - 1
    return Ragged.from_lengths(ids, lengths).to(DEVICE)


class Training:
    """Tables that are updated in backward, one with a dense gradient, and a dense parameter."""

    def __init__(self, kind=optim.Adagrad, bags=500, dtype=torch.float32):
        torch.manual_seed(0)
        shapes = [(3000, 64), (50, 16), (700, 24), (104,)]
        self.params = [torch.randn(s, dtype=dtype).to(DEVICE).requires_grad_() for s in shapes]
        self.ids = [skewed_bags(bags, rows, 20_000) for rows, _ in shapes[:3]]
        self.lr = torch.tensor(0.01, device=DEVICE)
        self.optimizer = kind(self.params, lr=self.lr, step_in_backward=True)

    def __call__(self):
        *tables, scale = self.params
        self.optimizer.zero_grad()
        out = embedding_bags(
            self.ids, tables, ["mean", "max", "sqrtn"], padding_idx=3, sparse=[True, True, False]
        )
        (out * scale).sin().sum().backward()
        self.optimizer.step()

    def tensors(self):
        state = [each for param in self.params for each in self.optimizer.state[param].values()]
        return [tensor.detach().clone() for tensor in (*self.params, *state)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("dtype", "width"), [*zip(DTYPES, [64, 600, 19, 2], strict=True)], ids=str)
def test_skewed_bags_match_the_reference(monkeypatch, mode, dtype, width):
    ids = skewed_bags(3000, 5000, 60_000)
    table = torch.randn(5000, width, dtype=dtype, device=DEVICE)
    upstream = torch.randn(3000, width, dtype=dtype, device=DEVICE)
    results = []
    for name, its_table in (("triton", table), ("reference", table.double())):
        monkeypatch.setenv("PADLESS_BACKEND", name)
        rows = its_table.requires_grad_()[ids.values].detach().requires_grad_()
        outs = [
            embedding_bag(ids, its_table, mode, padding_idx=1, sparse=width < 64),
            pool(ids.with_values(rows), mode),
        ]
        found = grad(outs, [its_table, rows], [upstream.to(rows.dtype)] * 2)
        results.append([*outs, found[0].to_dense(), found[1]])
    for ours, expected in zip(*results, strict=True):
        assert_near(ours, expected)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_training_repeats_beside_a_competing_stream(dtype):
    other, noise = torch.cuda.Stream(), torch.randn(2048, 2048, device=DEVICE)
    torch.cuda.synchronize()
    runs = [Training(optim.RowwiseAdagrad, dtype=dtype) for _ in range(2)]
    for run in runs:
        for _ in range(100):
            with torch.cuda.stream(other):
                noise @ noise
            run()
    torch.cuda.synchronize()
    assert same(runs[0].tensors(), runs[1].tensors())


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_graph_of_a_whole_step_follows_the_ids_the_count_and_the_rate(kind, dtype):
    graphed, eager = Training(kind, dtype=dtype), Training(kind, dtype=dtype)
    graph, _ = captured(graphed)
    eager()
    for _ in range(3):
        for run in (graphed, eager):
            run.lr *= 0.5
            for ids in run.ids:
                ids.values.copy_(ids.values.roll(7))
        graph.replay()
        eager()
    assert same(graphed.tensors(), eager.tensors())


def test_nothing_waits_for_the_device():
    runs = [Training(kind) for kind in OPTIMIZERS]
    ids, table = runs[0].ids[0], runs[0].params[0].detach().clone().requires_grad_()
    layer = padless.nn.EmbeddingBag(3000, 8, max_norm=1.0, device=DEVICE)
    weights = torch.rand(len(ids.values), device=DEVICE, requires_grad=True)

    def work():
        for run in runs:
            run()
        pool(embedding(ids, table), "last").sum().backward()
        embedding_bag(ids, table, weights=weights, max_norm=2.0).sum().backward()
        layer(ids.values, ids.offsets[:-1]).sum().backward()
        optim.clip_grad_norm_([table, layer.weight], 1.0)

    for _ in range(2):
        work()
    with device_kept_busy():
        work()


def test_a_new_batch_compiles_nothing(monkeypatch):
    import triton

    Training()()
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **it: compiled.append(it))
    for bags in (1, 16, 33, 30_000):
        Training(bags=bags)()
    assert not compiled


def test_extra_memory_follows_the_ids():
    table = torch.zeros(4_000_000, 64, device=DEVICE, requires_grad=True)
    ids = skewed_bags(1000, len(table), 10_000)
    optimizer = optim.SGD([table], step_in_backward=True)
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        embedding_bag(ids, table, sparse=True).sum().backward()
        optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < 256 * len(ids.values)


@pytest.mark.parametrize("graphed", [False, True], ids=["eager", "graphed"])
@pytest.mark.parametrize("part", ["values", "offsets"])
def test_a_step_with_bad_ids_changes_nothing_and_is_raised_once(graphed, part):
    run, twin = Training(optim.AdamW), Training(optim.AdamW)
    if graphed:
        step = captured(run)[0].replay
    else:
        step = run
        run()
    twin()
    data = getattr(run.ids[1], part)
    good = data.clone()
    data[5] = 2**40
    with raises_soon((IndexError, ValueError), match=f"lookup 1: .*{2**40}"):
        torch.cuda._sleep(10**9)  # the whole step is queued before the host can hear of it
        step()
    assert same(run.tensors(), twin.tensors())
    data.copy_(good)
    step()
    twin()
    assert same(run.tensors(), twin.tensors())
