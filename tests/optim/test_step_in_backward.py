import copy
import gc
import subprocess
import sys

import pytest
import torch
from bags import bags_of, five_rows, random_bags
from support import assert_near, raises_soon
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import padless
from padless import embedding, embedding_bag, embedding_bags, optim
from padless.ops.tables import Handover

START = [1, 10, 100, 1000, 10000]


def loss_of(table):
    return embedding_bag(bags_of([[1]], table.device), table, sparse=True).sum()


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, optim.RowwiseAdagrad, optim.AdamW])
def test_many_tables_match_the_ordinary_step(backend, kind):
    ids = [random_bags([3, 0, 5] * 300, 40, backend.device) for _ in range(5)]
    start = [torch.randn(40, width, device=backend.device) for width in (3, 16, 19, 5)]
    start.append(torch.rand(2400, device=backend.device) + 1)
    results = []
    for in_backward in (False, True):
        *tables, weights = params = [tensor.clone().requires_grad_() for tensor in start]
        optimizer = kind(params, lr=0.01, weight_decay=0.1, step_in_backward=in_backward)
        for _ in range(2):
            optimizer.zero_grad()
            out = embedding_bags(
                ids,
                [*tables, tables[0]],
                ["mean", "max", "first", "sum", "sqrtn"],
                weights=[weights, None, None, None, None],
                padding_idx=2,
                max_norm=[1.0, None, None, None, None],
                sparse=[True, True, True, False, True],
            )
            out.sin().sum().backward()
            assert [table.grad is None for table in tables] == [in_backward] * 3 + [False]
            optimizer.step()
        results.append(params)
    for ordinary, fused in zip(*results, strict=True):
        assert_near(fused, ordinary)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_update_happens_in_backward_under_checkpointing_too(backend, reentrant):
    table = five_rows(backend.device)
    optimizer = optim.SGD([table], lr=1, step_in_backward=True)
    loss_of(table)  # a result that is never differentiated is not a use
    scale = torch.ones((), device=backend.device, requires_grad=True)
    checkpoint(lambda s: s * loss_of(table), scale, use_reentrant=reentrant).backward()
    assert (table[1].item(), table.grad, scale.grad.item()) == (9, None, 10)
    optimizer.step()
    assert table[1].item() == 9


def test_asking_for_gradients_updates_nothing():
    table, scale = five_rows(), torch.ones((), requires_grad=True)
    optimizer = optim.SGD([table], lr=1, step_in_backward=True)
    assert torch.autograd.grad(loss_of(table), table)[0].to_dense()[1] == 1
    (scale * loss_of(table)).backward(inputs=[scale])
    optimizer.step()
    assert table.flatten().tolist() == START


def test_a_hook_on_the_table_sees_its_gradient():
    table = five_rows()
    optimizer = optim.SGD([table], lr=1, step_in_backward=True)
    table.register_hook(lambda gradient: gradient * 3)
    loss_of(table).backward()
    optimizer.step()
    assert table[1] == 7


def test_a_table_follows_its_last_living_optimizer():
    table = five_rows()
    optimizers = [optim.SGD([table], lr=lr, step_in_backward=True) for lr in (1, 2)]
    loss_of(table).backward()
    assert table[1] == 8
    optimizers.append(optim.SGD([table], lr=1))
    loss_of(table).backward()
    optim.SGD([table], lr=1, step_in_backward=True)
    loss_of(table).backward()
    assert (table[1], table.grad.to_dense()[1]) == (8, 2)


@pytest.mark.parametrize("end", ["release", "drop"])
def test_an_optimizer_lets_go_of_its_tables_at_once(end):
    table = five_rows()
    optimizer = optim.SGD([table], lr=1, step_in_backward=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loss_of(table).backward()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    gc.disable()
    try:
        if end == "release":
            optimizer.release()
            optimizer.load_state_dict(optimizer.state_dict())
        else:
            del optimizer, schedule
        loss_of(table).backward()
    finally:
        gc.enable()
    assert (table[1], table.grad.to_dense()[1]) == (9, 1)


@pytest.mark.integration
def test_the_first_optimizer_of_a_process_can_be_dropped_too():
    code = """if True:
        import gc, torch, padless
        gc.disable()
        table = torch.ones(2, 1, requires_grad=True)
        padless.optim.SGD([table], step_in_backward=True)
        padless.embedding(torch.tensor([1]), table, sparse=True).sum().backward()
        assert table.grad is not None
    """
    subprocess.run([sys.executable, "-c", code], check=True, timeout=240)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("mode", ["mean", "last", "max"])
def test_a_history_and_a_target_share_a_table(backend, monkeypatch, mode, dtype):
    torch.set_num_threads(3)
    history = random_bags([3, 0, 50] * 30, 400, backend.device)
    target = torch.randint(400, (90,), dtype=torch.int32, device=backend.device)
    start = torch.randn(2, 400, 19, dtype=dtype, device=backend.device)
    results = []
    for in_backward in (False, True):
        table, other = tables = [each.clone().requires_grad_() for each in start]
        optimizer = optim.Adagrad(tables, 0.1, 0, 0.1, 1, step_in_backward=in_backward)
        if in_backward and mode != "max":  # one kernel does it all
            monkeypatch.delattr(Handover, "gradient")
        for _ in range(2):
            optimizer.zero_grad()
            outs = [
                embedding(target[:7], table, sparse=True, padding_idx=int(target[0])),
                embedding(history, table, sparse=True).values,
                embedding_bags([history] * 2, [other, table], mode, max_norm=3.0, sparse=True),
                embedding(target[:0], table, sparse=True),
                embedding(target, table, sparse=True),
            ]
            sum(out.sin().sum() for out in outs).backward()
            assert (table.grad is None) == in_backward
            optimizer.step()
        results.append([*tables, optimizer.state[table]["sum"], optimizer.state[table]["step"]])
    for ordinary, fused in zip(*results, strict=True):
        assert_near(fused, ordinary)


def test_a_tied_table_is_refused_before_any_update(backend):
    table, other = five_rows(backend.device), five_rows(backend.device)
    optimizer = optim.Adam([table, other], step_in_backward=True)
    with pytest.raises(RuntimeError, match="used twice in a step"):
        (loss_of(other) + loss_of(table) + table.sum()).backward()
    assert table.flatten().tolist() == other.flatten().tolist() == START
    assert not optimizer.state


def test_a_second_backward_in_a_step_is_refused():
    table = five_rows()
    optimizer = optim.SGD([table], lr=1, step_in_backward=True)
    loss_of(table).backward()
    with pytest.raises(RuntimeError, match=r"used twice .* gradient accumulation"):
        loss_of(table).backward()
    optimizer.step()
    loss_of(table).backward()
    assert table[1] == 8


@pytest.mark.parametrize("kind", [optim.Adagrad, optim.Adam])
@pytest.mark.parametrize("name", ["GradScaler", "clipping"])
def test_scaling_and_clipping_are_refused_and_the_step_is_undone(backend, kind, name):
    table = five_rows(backend.device)
    optimizer = kind([table], lr=1, step_in_backward=True)
    before = copy.deepcopy(optimizer.state_dict()["state"])
    scaler = torch.amp.GradScaler(backend.device, enabled=name == "GradScaler")
    scaler.scale(loss_of(table)).backward()
    with pytest.raises(RuntimeError, match=name):
        scaler.step(optimizer) if name == "GradScaler" else optim.clip_grad_norm_(table, 1)
    assert table.flatten().tolist() == START
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


def test_dense_parameters_can_still_be_clipped():
    table, scale = five_rows(), torch.ones((), requires_grad=True)
    optimizer = optim.SGD([table, scale], lr=1, step_in_backward=True)
    (scale * loss_of(table)).backward()
    assert optim.clip_grad_norm_([scale], 1) == 10
    optimizer.step()
    assert scale.item() == pytest.approx(0, abs=1e-6)


def test_a_bad_id_in_backward_leaves_every_table_alone(backend):
    tables = [five_rows(backend.device), five_rows(backend.device)]
    optimizer = optim.Adam(tables, step_in_backward=True)
    ids = [bags_of([[1]], backend.device), bags_of([[1]], backend.device)]
    out = embedding_bags(ids, tables, sparse=True)
    ids[1].values.data[0] = 7
    with raises_soon(IndexError, match="lookup 1: id 7"):
        out.sum().backward()
    assert [table.flatten().tolist() for table in tables] == [START, START]
    assert not any(value.any() for state in optimizer.state.values() for value in state.values())
    assert not optimizer.state or backend.device != "cpu"  # a GPU refuses after that is made


def test_a_bad_id_in_one_call_stops_the_updates_of_another():
    tables, ids = [five_rows(), five_rows()], bags_of([[1]])
    optimizer = optim.SGD(tables, step_in_backward=True)
    loss = embedding_bag(ids, tables[0], sparse=True).sum() + loss_of(tables[1])
    ids.values.data[0] = 7
    with pytest.raises(IndexError, match="id 7"):
        loss.backward()
    optimizer.step()
    assert [table.flatten().tolist() for table in tables] == [START, START]


def test_distributed_data_parallel_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model = DistributedDataParallel(padless.nn.Embedding(5, 2, sparse=True))
        optimizer = optim.SGD(model.parameters(), step_in_backward=True)
        with pytest.raises(RuntimeError, match="DistributedDataParallel"):
            model(torch.tensor([1]))
        before = model.module.weight.detach().clone()
        optimizer = optim.SGD(model.parameters(), lr=1)
        model(torch.tensor([1, 1])).sum().backward()
        optimizer.step()
        assert_near(model.module.weight[1], before[1] - 2)
    finally:
        # If DDP outlives the group, it joins gloo's threads while it holds the GIL that they need.
        model = None
        gc.collect()
        distributed.destroy_process_group()
