"""Python threads, forks, OpenMP's limits and Ctrl-C."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from every_op import OPS, make_batch, make_model, results
from layers import KERNEL_CELLS, OPTIONS, check_layer, make_layer
from support import assert_near

import padless
from padless import Ragged
from padless.distributed import Cluster
from padless.ops.scan import _record


class Trainer:
    """Trains through many kernels, on enough data to wake their threads."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.ids = Ragged.from_lengths(torch.randint(50, (1200,)), [10, 50] * 20)
        self.table = padless.nn.Embedding(50, 48, sparse=True)
        self.rnn = padless.nn.LSTM(48, 48)
        self.mixer = padless.nn.RNN(48, 48)
        self.weights = [self.table.weight, *self.rnn.parameters(), *self.mixer.parameters()]
        self.optimizer = (padless.optim.Adam, padless.optim.Ftrl)[seed // 2](self.weights)

    def loss(self):
        output, _ = self.rnn(self.table(self.ids))
        heads = output.with_values(output.values.unflatten(1, (2, -1)))
        attended = padless.attention(heads, heads, heads, causal=True).values.flatten(1)
        output = self.mixer(output.with_values(attended))[0].softmax(1)
        users, table = padless.pool(output, "mean"), self.table.weight.detach()
        scores, _ = padless.linear_topk(output.values, table, 3)
        next_ids = padless.linear_cross_entropy(output, table, self.ids)
        return users.square().sum() + scores.mean() + next_ids

    def gradients(self):
        return [grad.to_dense() for grad in torch.autograd.grad(self.loss(), self.weights)]

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.loss().backward()
            self.optimizer.step()
        return self.weights


def test_threads_that_each_train_a_model_get_what_they_would_alone():
    torch.set_num_threads(2)
    expected = [Trainer(seed).train(5) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda each: each.train(5), [Trainer(seed) for seed in range(4)]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_threads_may_share_a_model():
    torch.set_num_threads(2)
    trainer = Trainer(0)
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(Trainer.gradients, [trainer] * 16))
    torch.testing.assert_close(actual, [trainer.gradients()] * 16, rtol=0, atol=0)


def at_once(function, inputs):
    """`function` of each input, from four threads that switch often."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(function, inputs))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("name", OPS)
def test_threads_may_call_any_op_at_once_from_its_first_use(name):
    torch.set_num_threads(2)
    _record._remembered.clear()  # or scan may have met this step in another test
    model = make_model(name)
    batches = [make_batch([3, 0, 5 + 9 * k] * (1 + k)) for k in range(8)]
    actual = at_once(lambda x: results(model, x), batches)
    torch.testing.assert_close(actual, [results(model, x) for x in batches], rtol=0, atol=0)


def test_threads_may_group_logs_and_share_a_sampler():
    logs = [{"a": torch.randint(50, (3000,)), "b": torch.randint(99, (3000,))} for _ in range(8)]
    shared, own = (padless.TokenBatchSampler(logs[0]["a"], 200) for _ in range(2))

    def work(log, sampler=shared):
        return padless.group(log, "a", "b")["b"].tolist(), list(sampler)

    assert at_once(work, logs) == [work(log, own) for log in logs]


def test_threads_may_share_a_bounded_table():
    cluster = Cluster.local(2)
    layer = cluster.embedding("a", 4, admit_after=2, ttl=20, capacity=300)

    def work(ids):
        layer(ids).sum().backward()
        cluster.step()
        return layer.table.counts().rows

    assert max(at_once(work, torch.randint(1000, (40, 200)))) == 300
    counts, ids = layer.table.counts(), layer.table.ids()
    assert counts.admissions - counts.evictions == len(ids.unique()) == 300
    assert layer.table.read(ids).isfinite().all()


@pytest.mark.large
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("lengths", [[2, 0], [700], [5, 0, 12] * 40], ids=["tiny", "long", "many"])
def test_any_op_on_more_threads_than_cores_or_work(name, lengths, monkeypatch):
    torch.set_num_threads(1)
    model, x = make_model(name), make_batch(lengths)
    expected = results(model, x)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)  # for the kernels alone
    for actual, alone in zip(results(model, x), expected, strict=True):
        assert_near(actual, alone)


@pytest.mark.large
@pytest.mark.parametrize("cell", KERNEL_CELLS)
@pytest.mark.parametrize(
    ("lengths", "inputs", "hidden"),
    [([2, 0], 3, 5), ([9, 4], 3, 400), ([5, 0, 12] * 40, 40, 70)],
    ids=["tiny", "wide", "many"],
)
def test_more_threads_than_cores_or_work(backend, cell, lengths, inputs, hidden, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)  # for the kernels alone
    options = set(OPTIONS) - {"clip"}  # in this many cells, one would round to its other side
    check_layer(make_layer(cell, lengths, inputs, hidden, "ragged", options, backend.device))


FRESH_PROCESS = """
import os, signal, torch, padless
from every_op import OPS, make_batch, make_model, results

torch.set_num_threads(1)
torch.manual_seed(0)
models, batch = [make_model(name) for name in OPS], make_batch([40, 0, 9] * 20)
on_one_thread, near = [results(model, batch) for model in models], {"rtol": 1e-3, "atol": 1e-3}

torch.set_num_threads(4)  # more than OMP_THREAD_LIMIT
torch.manual_seed(0)
x, ours, theirs = torch.randn(30, 64, 64), padless.nn.GRU(64, 64), torch.nn.GRU(64, 64)
ours.load_state_dict(theirs.state_dict())
table, targets = torch.randn(500, 64), torch.randint(500, (30 * 64,))

def gradients(layer):
    states = layer(x)[0].flatten(0, 1)
    if layer is ours:
        loss = padless.linear_cross_entropy(states, table, targets)
        best = padless.linear_topk(states, table, 1)[0]
    else:
        loss = torch.nn.functional.cross_entropy(states @ table.T, targets)
        best = (states @ table.T).amax(1, keepdim=True)
    return *torch.autograd.grad(states.square().mean() + loss, list(layer.parameters())), best

def check():
    torch.testing.assert_close([results(model, batch) for model in models], on_one_thread, **near)
    for actual, exact in zip(gradients(ours), expected):
        assert (actual - exact).norm() < 1e-5 * exact.norm()

expected = gradients(theirs)
for _ in range(2):  # forking after only torch has used the threads, and after both have
    if (child := os.fork()) == 0:
        signal.alarm(60)
        check()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    check()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not fork safely")
def test_after_a_fork_and_with_fewer_threads_than_were_asked_for():
    environment = os.environ | {"OMP_THREAD_LIMIT": "3", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", FRESH_PROCESS], env=environment, check=True, timeout=200)


@pytest.mark.skipif(sys.platform != "linux", reason="needs interval timers")
def test_training_goes_on_after_ctrl_c():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    torch.set_num_threads(2)
    expected, trainer = Trainer(0).train(2), Trainer(1)
    trainer.train(1)  # so that no import is interrupted
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for attempt in range(1, 41):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, attempt * 2e-4, 1)
                trainer.train(10**6)
            signal.setitimer(signal.ITIMER_REAL, 0)
            torch.set_grad_enabled(True)  # torch.no_grad does not restore it if cut short itself
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert all(weight.isfinite().all() for weight in trainer.train(1))
    torch.testing.assert_close(Trainer(0).train(2), expected, rtol=0, atol=0)
