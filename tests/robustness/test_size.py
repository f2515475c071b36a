"""Long runs, long sequences, and the limits of docs/limits.md."""

import gc
import random
import resource
import sys
from pathlib import Path

import pytest
import torch
from every_op import OPS, WIDTH, make_batch, make_model, results
from support import assert_near

import padless
from padless import Ragged, nn
from padless.bench._memory import _peak_bytes
from padless.distributed import Cluster

STATM = Path("/proc/self/statm")
reads_memory = pytest.mark.skipif(not STATM.exists(), reason="needs /proc")


def resident_megabytes():
    return int(STATM.read_text().split()[1]) * resource.getpagesize() / 2**20


@reads_memory
def test_memory_is_flat_over_10000_steps_of_changing_shapes():
    torch.set_num_threads(1)
    table, rnns = nn.Embedding(100, 8, sparse=True), [nn.LSTM(8, 8), nn.GRU(8, 8)]
    optimizer = padless.optim.Adam(torch.nn.ModuleList([table, *rnns]).parameters())
    rng = random.Random(0)

    def train(steps):
        for step in range(steps):
            longest = 3000 if step % 200 < 2 else 12  # some are large enough for the scratch pool
            lengths = [rng.randrange(longest) for _ in range(rng.randrange(1, 9))]
            x = table(Ragged.from_lengths(torch.randint(100, (sum(lengths),)), lengths))
            output = padless.dropout_add(rnns[step % 2](x)[0], x, 0.1)
            padless.pool(output, "mean").sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return resident_megabytes(), sys.getallocatedblocks()

    (megabytes, objects), (later_megabytes, later_objects) = train(2000), train(8000)
    assert later_megabytes - megabytes < 16
    assert later_objects - objects < 2000  # one object a step would be 8,000


@pytest.mark.parametrize("name", OPS)
def test_no_op_leaves_objects_behind_as_shapes_change(name):
    torch.set_num_threads(1)
    model, rng = make_model(name), random.Random(0)

    def train(steps):
        for _ in range(steps):
            results(model, make_batch([rng.randrange(30) for _ in range(rng.randrange(1, 9))]))
        gc.collect()
        gc.freeze()  # so that the next pass is short
        sys._clear_type_cache()  # it holds on to names
        return sys.getallocatedblocks()

    objects = train(20)
    assert train(60) - objects < 60


@pytest.mark.parametrize("name", OPS)
def test_ten_times_the_rows_give_ten_times_the_results(name):
    model, x = make_model(name), make_batch([1, 0, 90, 7, 33, 250] * 4)
    once = results(model, x)
    expected = [*(torch.cat([rows] * 10) for rows in once[:2]), *(10 * sums for sums in once[2:])]
    for actual, tenfold in zip(results(model, torch.cat([x] * 10)), expected, strict=True):
        assert_near(actual, tenfold)


@reads_memory
@pytest.mark.parametrize("name", OPS)
def test_memory_follows_the_items_however_they_are_shared_out(name):
    # Padded, this batch takes 2.3 GB, and the long row's scores of attention 290 MB.
    model, x = make_model(name), make_batch([6000] + [1] * 6000)
    results(model, x[-2:])
    assert _peak_bytes(lambda: lambda: results(model, x), x.device) < 100 * x.values.nbytes


def test_a_log_of_ten_times_the_users_is_grouped_and_batched_alike():
    users, times = torch.randint(2000, (30_000,)), torch.randint(10**9, (30_000,))
    small = padless.group({"user": users, "time": times}, "user", "time")["time"]
    more = {"user": (users[:, None] + 2000 * torch.arange(10)).flatten()}
    large = padless.group(more | {"time": times.repeat_interleave(10)}, "user", "time")["time"]
    assert torch.equal(large, torch.cat([small] * 10))
    batches = list(padless.TokenBatchSampler(large.lengths, 1000))
    assert sorted(row for rows in batches for row in rows) == list(range(len(large)))
    assert 300 <= len(batches) <= 306


def test_ftrl_on_ten_times_the_rows_moves_each_alike():
    def stepped(copies):
        table = torch.nn.Parameter(start.repeat(copies, 1))
        optimizer = padless.optim.Ftrl([table], 0.1, l1_regularization_strength=0.01)
        for _ in range(2):
            optimizer.zero_grad()
            every = ids + 5000 * torch.arange(copies)[:, None]
            padless.embedding(every, table, sparse=True).square().sum().backward()
            optimizer.step()
        return table.detach()

    start, ids = torch.randn(5000, WIDTH), torch.randint(5000, (8000,))
    assert_near(stepped(10), stepped(1).repeat(10, 1))


def test_a_batch_of_ten_times_a_tables_capacity_leaves_it_full():
    cluster, ids = Cluster.local(2), torch.arange(50_000) * 2**20
    layer = cluster.embedding("a", 4, admit_after=2, ttl=5, capacity=5000)
    for _ in range(2):
        layer(ids).sum().backward()
        cluster.step()
    counts = layer.table.counts()
    assert (counts.rows, counts.admissions, counts.evictions) == (5000, 50_000, 45_000)


@reads_memory
def test_the_scratch_that_is_kept_is_bounded():
    lstm, before = nn.LSTM(1, 64), resident_megabytes()
    held = [lstm(torch.zeros(64, 512, 1))[1] for _ in range(12)]  # 40 MB saved by each
    del held
    assert resident_megabytes() - before < 256 + 64


@reads_memory
def test_a_loop_over_a_cell_holds_no_more_than_it_saves():
    cell, x, state = nn.LSTMCell(128, 128), torch.randn(64, 128), None
    before = resident_megabytes()
    for _ in range(300):
        state = cell(x, state)  # 0.25 MB of gates and states
    assert resident_megabytes() - before < 150


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_sequence_of_a_million_steps(kind):
    # These cells forget within a few dozen steps, so the end of the sequence decides the answer.
    layer, x = kind(2, 3), torch.randn(10**6, 2, requires_grad=True)
    theirs = getattr(torch.nn, kind.__name__)(2, 3)
    theirs.load_state_dict(layer.state_dict())
    actual = padless.pool(layer(Ragged.from_lengths(x, [10**6]))[0], "last")
    expected = theirs(x[-300:])[0][-1:]
    assert_near(actual, expected)
    assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)))


def test_too_many_ids_are_refused_before_any_is_read():
    ids, table = torch.tensor(0).expand(2**32), torch.ones(1, 1)
    with pytest.raises(ValueError, match="4294967296 ids"):
        padless.embedding(ids, table)
    with pytest.raises(ValueError, match="4294967296 ids"):
        padless.embedding_bag(Ragged.from_lengths(ids, [2**32]), table)


@pytest.mark.parametrize("mode", ["max", "min"])
def test_too_many_items_for_an_extreme_are_refused(mode):
    with pytest.raises(ValueError, match="2147483648 ids or items"):
        padless.pool(Ragged.from_lengths(torch.ones(1, 1).expand(2**31, 1), [2**31]), mode)


def test_a_sampled_loss_reaches_rows_past_2_to_the_31_elements():
    # Only the pages that are written take memory.
    table, small = torch.empty(2**25 + 4, 64, dtype=torch.bfloat16), torch.randn(4, 64).bfloat16()
    table[-4:], x, ids = small, torch.randn(4, 64).bfloat16(), torch.arange(4)

    def gradient(table, ids):
        table.requires_grad_()
        loss = padless.linear_cross_entropy(x, table, ids, negatives=ids, sparse=True)
        return torch.autograd.grad(loss, table)[0].coalesce()

    actual, expected = gradient(table, ids + 2**25), gradient(small, ids)
    assert torch.equal(actual.indices(), expected.indices() + 2**25)
    assert torch.equal(actual.values(), expected.values())
