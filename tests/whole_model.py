"""A model that takes Ragged batches and uses every op."""

import os

import torch
from torch import distributed, nn

import padless
from padless import Ragged


class WholeModel(nn.Module):
    def __init__(self, dropout=0.0, sparse=False):
        super().__init__()
        self.items = padless.nn.Embedding(20, 8, sparse=sparse)
        self.tags = padless.nn.EmbeddingBag(20, 8, mode="mean", sparse=sparse)
        self.tables = nn.ParameterList([torch.randn(20, 3), torch.randn(20, 5)])
        self.lstm = padless.nn.LSTM(8, 4, 2, dropout=dropout, bidirectional=True, peephole=True)
        self.gru = padless.nn.GRU(8, 8, reset_after=False, recurrent_dropout=dropout)
        self.cell = padless.nn.GRUCell(8, 8)
        self.residual = padless.nn.DropoutAdd(dropout)
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(24, 1)

    def forward(self, items, tags):
        x = self.items(items) + self.tags(tags)
        h = self.norm(self.residual(self.lstm(x)[0], x))
        output, last = self.gru(torch.tanh(h))
        bags = padless.embedding_bags([items, items], list(self.tables), ["sum", "max"])
        features = [padless.pool(output, "max"), padless.pool(h, "mean"), self.cell(bags, last[0])]
        return self.head(torch.cat(features, dim=1))


def make_batch(lengths):
    """Ids, and a bag of tags at each step."""
    sizes = torch.randint(1, 4, (sum(lengths),))
    tags = Ragged.from_lengths(torch.randint(20, (int(sizes.sum()),)), sizes)
    items = Ragged.from_lengths(torch.randint(20, (sum(lengths),)), lengths)
    return items, Ragged.from_lengths(tags, lengths)


def gradients(model, output):
    return torch.autograd.grad(output.float().square().sum(), list(model.parameters()))


def ddp_rank(rank, folder):
    """One of two processes that run a step under DistributedDataParallel."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    weights, batches = torch.load(folder / "work")
    model = WholeModel(sparse=True)
    model.load_state_dict(weights)
    wrapped = nn.parallel.DistributedDataParallel(model)
    for _ in range(2):  # DDP rebuilds its buckets after the first step
        model.zero_grad()
        wrapped(*batches[rank]).sum().backward()
    torch.save([parameter.grad for parameter in model.parameters()], folder / f"gradients{rank}")
    distributed.destroy_process_group()
