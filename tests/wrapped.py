"""A tagger, and programs that train it under torch's wrappers on several ranks."""

import copy
import re
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import padless
from padless import Ragged

BATCHES = [[[1, 2, 7], []], [[2], [3, 3], [5]]]


def recipes(*fences):
    """The names that the blocks of docs/trainers.md define. Those marked `py` need libraries."""
    page, names = (Path(__file__).parents[1] / "docs/trainers.md").read_text(), {}
    for fence, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if fence in ("python", *fences):
            exec(code, names)
    return names


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.mix = padless.nn.LSTM(4, 4), torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.mix(self.lstm(x)[0])


class Tagger(torch.nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.items = padless.nn.Embedding(9, 4, sparse=sparse)
        self.block, self.head = Block(), torch.nn.Linear(4, 2)

    def forward(self, ids):
        return self.head(self.block(self.items(ids)))


def train(model, optimizer, batches):
    for _ in range(3):
        optimizer.zero_grad()
        for rows in batches:
            output = model(Ragged.from_list(rows))
            (output.values.float().square().sum() / len(batches)).backward()
        optimizer.step()
    return output.dtype


def trained_alone():
    model = Tagger()
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), BATCHES)
    return model.state_dict()


def sharded(model, **block_options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model.items, model.block, model):
        fsdp.fully_shard(module, mesh=mesh, **(block_options if module is model.block else {}))
    return model


def whole(state):
    return {name: getattr(x, "full_tensor", x.clone)() for name, x in state.items()}


def under_each_wrapper():
    """For each wrapper, the dtype of the model's output and its weights after training."""
    found, batches = {}, [BATCHES[dist.get_rank()]]

    def run(name, model, weights=lambda model: whole(model.state_dict())):
        dtype = train(model, torch.optim.SGD(model.parameters(), lr=0.1), batches)
        found[name] = dtype, weights(model)

    run("fsdp2", sharded(Tagger()))
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
    run("fsdp2, bfloat16", sharded(Tagger(), mp_policy=policy))

    def gathered(model):
        with fsdp.FullyShardedDataParallel.summon_full_params(model):
            return {name: x.detach().clone() for name, x in model.named_parameters()}

    blocks = fsdp.wrap.ModuleWrapPolicy([Block])
    options = {"device_id": torch.device("cpu"), "auto_wrap_policy": blocks}
    run("fsdp1", fsdp.FullyShardedDataParallel(Tagger(), **options), gathered)

    for option in ("find_unused_parameters", "static_graph", "gradient_as_bucket_view"):
        model = DistributedDataParallel(Tagger(), **{option: True})
        run(f"ddp, {option}", model, lambda model: copy.deepcopy(model.module.state_dict()))
    return found


def with_each_optimizer():
    """For each of ours, the weights after clipped steps and a resume: sharded, and alone."""

    def run(kind, model, batches):
        optimizer = kind(model.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.register_step_pre_hook(clip)
            train(model, optimizer, batches)
            saved = get_optimizer_state_dict(model, optimizer)
            optimizer = kind(model.parameters(), step_in_backward=True)
            set_optimizer_state_dict(model, optimizer, saved)
        return whole(model.state_dict())

    def clip(optimizer, *_):
        padless.optim.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        padless.optim.clip_grad_value_(optimizer.param_groups[0]["params"], 0.2)

    found, own = {}, [BATCHES[dist.get_rank()]]
    for name in ("SGD", "Adagrad", "RowwiseAdagrad", "Adam", "AdamW", "Ftrl"):
        kind = getattr(padless.optim, name)
        found[name] = (
            run(kind, sharded(Tagger().double()), own),
            run(kind, Tagger().double(), BATCHES),
        )

    mesh = init_device_mesh("cpu", (2,))
    replicated = distribute_tensor(torch.zeros(2), mesh).requires_grad_()
    replicated.grad = DTensor.from_local(torch.ones(2), mesh, [Partial()])
    padless.optim.SGD([replicated], lr=1).step()
    assert replicated.to_local().tolist() == [-2, -2]
    try:
        padless.optim.RowwiseAdagrad([distribute_tensor(torch.zeros(2, 2), mesh, [Shard(1)])])
    except ValueError as error:
        found["refusal"] = str(error)
    return found
