"""In any training loop, `step_in_backward` gives the ordinary step's result or is refused."""

import copy
import random

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from padless import Ragged, embedding, embedding_bag, nn, optim

BAGS, IDS = Ragged.from_list([[1, 2, 2], [], [5]]), torch.tensor([2, 7, 2])
KINDS = [
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.5}),
    (optim.Adagrad, {"lr_decay": 0.5, "initial_accumulator_value": 0.1}),
    (optim.RowwiseAdagrad, {}),
    (optim.AdamW, {"eps": 0.01}),
    (optim.Ftrl, {"l1_regularization_strength": 0.01}),
]


class Run:
    def __init__(self, kind, options, in_backward):
        table = torch.linspace(-1, 1, 24, dtype=torch.float64).view(8, 3)
        self.table, self.scale = torch.nn.Parameter(table), torch.nn.Parameter(table[0].clone())
        groups = [{"params": [self.table]}, {"params": [self.scale]}]
        self.optimizer = kind(groups, lr=0.1, **options, step_in_backward=in_backward)
        self.saved = copy.deepcopy(self.optimizer.state_dict())

    @property
    def group(self):
        return self.optimizer.param_groups[0]

    def loss(self, *rows):
        return sum((each * self.scale).sin().sum() for each in rows)

    def history(self, mode="mean"):
        return embedding_bag(BAGS, self.table, mode, sparse=True)

    def target(self, lookup=embedding):
        return lookup(IDS, self.table, sparse=True)

    def by_frequency(self):
        layer = nn.Embedding(8, 3, scale_grad_by_freq=True, sparse=True)
        layer.weight = self.table
        return layer(IDS)

    def result(self):
        return self.table.detach(), self.scale.detach(), dict(self.optimizer.state[self.table])


def hooked(run, register, hook):
    """A backward pass with a hook on the node that stores the table's gradient."""
    loss = run.loss(run.history())
    if run.table.requires_grad:
        with getattr(get_gradient_edge(run.table).node, register)(hook):
            loss.backward()


def hooked_lookup(run):
    node = (rows := run.target()).grad_fn
    while node and not any(hasattr(each, "variable") for each, _ in node.next_functions):
        node = node.next_functions[0][0]
    if node:
        node.register_hook(lambda grads, _: tuple(g if g is None else 3 * g for g in grads))
    run.loss(rows).backward()


def halve(table):
    if table.grad is not None:
        table.grad.mul_(0.5)


def add_gradient(run):
    extra = torch.ones_like(run.table).to_sparse(1)
    run.table.grad = extra if run.table.grad is None else run.table.grad + extra


def frozen_meanwhile(run):
    loss, before = run.loss(run.history()), run.table.requires_grad
    run.table.requires_grad_(False)
    loss.backward()
    run.table.requires_grad_(before)


def when_trainable(action):
    return lambda run: run.table.requires_grad and action(run)


def scale_state(run):
    for name, value in run.optimizer.state.get(run.table, {}).items():
        if name != "step":
            value.mul_(0.5)


def swap_tables(run):
    first, second = run.optimizer.param_groups[:2]
    first["params"], second["params"] = second["params"], first["params"]
    second["lr"] = 0.3


BACKWARDS = {
    "history": lambda run: run.loss(run.history()).backward(),
    "history and target": lambda run: run.loss(run.history(), run.target()).backward(),
    "max and target": lambda run: run.loss(run.history("max"), run.target()).backward(),
    "with torch's": lambda run: run.loss(run.target(), run.target(functional.embedding)).backward(),
    "torch's": lambda run: run.loss(run.target(functional.embedding)).backward(),
    "by frequency": lambda run: run.loss(run.by_frequency(), run.target()).backward(),
    "unused": lambda run: run.scale.sum().backward(),
    "dense": lambda run: run.loss(run.table).backward(),
    "checkpoint": lambda run: run.loss(checkpoint(run.history, use_reentrant=False)).backward(),
    "other inputs": lambda run: run.loss(run.history()).backward(inputs=[run.scale]),
    "node pre-hook": lambda run: hooked(run, "register_prehook", lambda g: (2 * g[0],)),
    "node hook": lambda run: hooked(run, "register_hook", lambda *_: halve(run.table)),
    "lookup hook": hooked_lookup,
    "frozen meanwhile": frozen_meanwhile,
}
# These must work before the backward pass. After it they may be refused.
CHANGES = {
    "zero_grad": lambda run: run.optimizer.zero_grad(),
    "rate": lambda run: run.group.update(lr=run.group["lr"] / 2),
    "decay": lambda run: run.group.update(weight_decay=0.5),
    "new group": lambda run: run.optimizer.param_groups.__setitem__(0, run.group | {"lr": 0.02}),
    "swap tables": swap_tables,
    "remove": lambda run: run.group.update(params=[]),
    "list twice": lambda run: run.group.update(params=run.group["params"][:1] * 2),
    "option off": lambda run: run.group.update(step_in_backward=False),
    "release": lambda run: run.optimizer.release(),
    "clear state": lambda run: run.optimizer.state.clear(),
    "new state": lambda run: setattr(run.optimizer, "state", type(run.optimizer.state)(dict)),
    "scale state": scale_state,
    "shrink table": lambda run: run.table.detach().mul_(0.9),
    "transpose": lambda run: setattr(run.table, "data", run.table.data.t().contiguous().t()),
    "freeze": lambda run: run.table.requires_grad_(not run.table.requires_grad),
    "add gradient": add_gradient,
    "clip": lambda run: optim.clip_grad_value_([run.table], 0.1),
    "evaluate": lambda run: run.history(),
    "hook": when_trainable(lambda run: run.table.register_hook(lambda grad: 2 * grad)),
    "post hook": when_trainable(lambda run: run.table.register_post_accumulate_grad_hook(halve)),
}
OTHERS = {
    "tied": lambda run: run.loss(run.history(), run.table).backward(),
    "reentrant": lambda run: (
        checkpoint(lambda s: run.loss(run.history() * s), run.scale, use_reentrant=True)
        + run.loss(run.target())
    ).backward(),
    "load": lambda run: run.optimizer.load_state_dict(run.saved),
}
ACTIONS = BACKWARDS | CHANGES | OTHERS


def train(steps, kind, options, in_backward, set_to_none=True):
    run = Run(kind, options, in_backward)
    for actions in steps:
        run.optimizer.zero_grad(set_to_none)
        for name in actions:
            ACTIONS[name](run)
        run.optimizer.step()
    return run.result()


def is_equal(steps, kind, options, set_to_none=True):
    """True, or False if the loop is refused."""
    try:
        found = train(steps, kind, options, True, set_to_none)
    except RuntimeError as error:
        assert "step_in_backward" in str(error), steps
        return False
    expected = train(steps, kind, options, False, set_to_none)
    torch.testing.assert_close(found, expected, msg=lambda text: f"{steps}, {kind}: {text}")
    return True


@pytest.mark.parametrize("name", [*BACKWARDS, *CHANGES, "load"])
def test_what_precedes_the_backward_pass_is_followed(name):
    middle = [name] if name in BACKWARDS else [name, "history and target"]
    for kind, options in KINDS[1], KINDS[4]:
        assert is_equal([["history"], middle, ["history"]], kind, options)


@pytest.mark.parametrize("lookup", [Run.history, Run.target])
def test_a_table_that_was_updated_is_not_read_for_other_gradients(lookup):
    run = Run(*KINDS[0], True)
    run.loss(run.history()).backward()
    run.table.requires_grad_(False)
    with pytest.raises(RuntimeError, match="cannot be used twice"):
        lookup(run)


def test_a_zeroed_gradient_counts_as_a_step():
    for kind, options in KINDS:
        assert is_equal([["unused"], ["history"], ["unused"], ["history"]], kind, options, False)


@pytest.mark.parametrize("count", [60, pytest.param(500, marks=pytest.mark.integration)])
def test_generated_loops(count):
    rng, outcomes = random.Random(count), []

    def step():
        actions = rng.choices(list(BACKWARDS), k=1)
        for name in rng.choices([*ACTIONS], k=rng.choice([0, 0, 1, 2])):
            actions.insert(rng.randint(0, len(actions)), name)
        return actions

    for _ in range(count):
        steps = [step() for _ in range(3)]
        if {"load", "remove"} <= {name for actions in steps for name in actions}:
            continue  # torch refuses the state of another number of parameters
        outcomes.append(is_equal(steps, *rng.choice(KINDS), set_to_none=rng.random() < 0.8))
    assert min(outcomes.count(True), outcomes.count(False)) > count / 6


@pytest.mark.parametrize(
    "name", ["zero_grad", "rate", "remove", "swap tables", "add gradient", "dense", "clip"]
)
def test_a_refusal_in_the_first_step_undoes_the_update(name):
    run, fresh = (Run(optim.Adagrad, {}, True) for _ in range(2))
    ACTIONS["history and target"](run)
    with pytest.raises(RuntimeError, match=r"step_in_backward.* \[8, 3\] .* has been undone"):
        ACTIONS[name](run)
        run.optimizer.step()
    torch.testing.assert_close(run.result(), fresh.result(), rtol=0, atol=0)


def test_a_forward_pass_before_the_step_is_only_for_evaluation():
    run = Run(optim.SGD, {}, True)
    run.loss(run.history()).backward()
    with pytest.raises(RuntimeError, match=r"step_in_backward.* torch\.no_grad"):
        run.target()
    with torch.no_grad():
        assert torch.equal(run.target(), run.table[IDS])
    run.optimizer.step()


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("needs_gradient", ["step hook", "create_graph"])
def test_a_gradient_that_is_needed_later_is_left_to_the_step(needs_gradient):
    runs = [Run(optim.SGD, {}, in_backward) for in_backward in (False, True)]
    for run in runs:
        if needs_gradient == "step hook":
            run.optimizer.register_step_pre_hook(lambda *_, run=run: halve(run.table))
        run.loss(run.history()).backward(create_graph=needs_gradient == "create_graph")
        assert run.table.grad is not None
        run.optimizer.step()
    torch.testing.assert_close(*(run.result() for run in runs))
