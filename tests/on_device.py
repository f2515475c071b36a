"""Graphs and waits, for the tests that need a GPU."""

import contextlib

import torch


def captured(function):
    """A graph of `function`, and the tensors that each replay writes."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


def same(results, others):
    return all(torch.equal(a, b) for a, b in zip(results, others, strict=True))


@contextlib.contextmanager
def device_kept_busy():
    """Fails if the host has waited for the device, which is given about a second's work."""
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)
    done = torch.cuda.current_stream().record_event()
    yield
    assert not done.query()
