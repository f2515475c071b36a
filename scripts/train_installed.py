"""Check that the installed padless is whole, and train a small model on its compiled kernels."""

import importlib
import platform
import sys
from pathlib import Path

import torch

import padless
from padless import columns


def check_contents() -> None:
    home = Path(padless.__file__).parent
    assert home.is_relative_to(sys.prefix), f"padless was imported from {home}"
    assert (home / "py.typed").exists()
    builds = {path.name.split(".")[0] for path in home.glob("_native/*.so")}
    wide = {"avx2", "avx512"} if platform.machine() == "x86_64" else set()
    assert builds == {"baseline", *wide}, builds
    assert padless.backend() in builds
    for package in home.glob("[!_]*/__init__.py"):
        importlib.import_module(f"padless.{package.parent.name}")


def train() -> tuple[float, float]:
    """Learn whether a sentence holds "not". Returns the first loss and the last."""
    torch.manual_seed(0)
    sentences = [["good"], ["not", "good"], [], ["good", "or", "not"], ["very", "very", "good"]]
    labels = torch.tensor([int("not" in sentence) for sentence in sentences])
    words = columns.categorical_column_with_hash_bucket("words", 1000)
    ids = words.ids({"words": sentences})

    embedding = padless.nn.Embedding(1000, 8, sparse=True)
    lstm, head = padless.nn.LSTM(8, 8), torch.nn.Linear(8, 2)
    optimizer = padless.optim.Adam(torch.nn.ModuleList([embedding, lstm, head]).parameters(), 0.05)
    losses = []
    for _ in range(50):
        x = embedding(ids)
        steps = padless.dropout_add(lstm(x)[0], x, p=0.1)
        loss = torch.nn.functional.cross_entropy(head(padless.pool(steps, "max")), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses[0], losses[-1]


if __name__ == "__main__":
    check_contents()
    first, last = train()
    print(
        f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"{padless.backend()} kernels: loss {first:.3f} -> {last:.3f}"
    )
    assert last < first / 10
