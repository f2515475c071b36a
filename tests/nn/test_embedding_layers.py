import copy

import pytest
import torch
from bags import bags_of, five_rows
from support import assert_near, raises_soon
from torch import nn

import padless

IDS = torch.tensor([[1, 4, 4], [0, 2, 8]])
OPTIONS = [
    {},
    {"padding_idx": -1},
    {"padding_idx": 4, "sparse": True},
    {"max_norm": 1.0, "norm_type": 1.0},
]


def assert_same_training(theirs, layer, *inputs):
    ours = copy.deepcopy(theirs)
    ours.__class__ = layer
    actual = ours(*inputs)
    if inputs[0].numel() == 0:  # on which some of torch's own CUDA kernels fail
        theirs, inputs = theirs.cpu(), [x if x is None else x.cpu() for x in inputs]
    expected = theirs(*inputs)
    upstream = torch.randn_like(expected)
    actual.backward(upstream.to(actual.device))
    expected.backward(upstream)
    assert_near(actual, expected)
    assert torch.equal(ours.weight.cpu(), theirs.weight.cpu())
    assert ours.weight.grad.layout == theirs.weight.grad.layout
    assert_near(ours.weight.grad.to_dense(), theirs.weight.grad.to_dense())


@pytest.mark.parametrize("options", [*OPTIONS, {"scale_grad_by_freq": True}], ids=str)
@pytest.mark.parametrize("ids", [IDS, IDS[1], IDS[:0], IDS.t().int()], ids=lambda x: str(x.shape))
def test_embedding_matches_torch(backend, options, ids):
    theirs = nn.Embedding(9, 5, **options, device=backend.device)
    assert_same_training(theirs, padless.nn.Embedding, ids.to(backend.device))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_matches_torch(backend, options, mode):
    options = options | ({"sparse": False} if mode == "max" else {})
    ids, offsets = IDS.to(backend.device), torch.tensor([0, 2, 2, 6], device=backend.device)
    weights = torch.randn(2, 3, device=backend.device) if mode == "sum" else None
    flat_weights = None if weights is None else weights.flatten()
    for last, inputs in [
        (False, (ids, None, weights)),
        (False, (ids.flatten().int(), offsets[:-1].int(), flat_weights)),
        (True, (ids.flatten(), offsets, flat_weights)),
    ]:
        theirs = nn.EmbeddingBag(9, 5, mode=mode, include_last_offset=last, **options)
        assert_same_training(theirs.to(backend.device), padless.nn.EmbeddingBag, *inputs)


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_the_same_seed_gives_the_state_dict_of_torch(name):
    layers = []
    for library in (padless.nn, nn):
        torch.manual_seed(1)
        layers.append(getattr(library, name)(9, 5, padding_idx=2))
    torch.testing.assert_close(layers[0].state_dict(), layers[1].state_dict(), rtol=0, atol=0)
    assert repr(layers[0]) == repr(layers[1])


def test_nested_input():
    ids = torch.nested.nested_tensor([IDS[0], IDS[1, :1]], layout=torch.jagged)
    table = torch.randn(9, 5)
    out = padless.nn.Embedding.from_pretrained(table)(ids)
    expected = nn.Embedding.from_pretrained(table)(ids)
    assert out.shape == expected.shape
    assert torch.equal(out.values(), expected.values())
    pooled = padless.nn.EmbeddingBag.from_pretrained(table)(ids)
    assert_near(pooled, nn.EmbeddingBag.from_pretrained(table)(ids))


@pytest.mark.parametrize("layer", [padless.nn.Embedding, padless.nn.EmbeddingBag])
def test_scale_grad_by_freq(backend, layer):
    table = layer.from_pretrained(five_rows(backend.device), False, scale_grad_by_freq=True)
    table(torch.tensor([[1], [1], [1], [2], [3], [3]], device=backend.device)).sum().backward()
    assert table.weight.grad.flatten().tolist() == pytest.approx([0, 1, 1, 1, 0])


@pytest.mark.parametrize("layer", [padless.nn.Embedding, padless.nn.EmbeddingBag])
def test_a_bad_id_stops_max_norm_before_any_row_changes(backend, layer):
    table = layer.from_pretrained(five_rows(backend.device), max_norm=1.0)
    with raises_soon(IndexError, match=r"id 7 at position 1 .* 5 rows"):
        table(bags_of([[1, 7]], backend.device))
    assert torch.equal(table.weight, five_rows(backend.device))


def test_a_layer_with_max_norm_can_be_called_twice_before_backward():
    layer = padless.nn.EmbeddingBag(9, 5, max_norm=1.0, mode="sum")
    (layer(IDS[:1]) + layer(IDS[1:])).sum().backward()
    assert layer.weight.grad[:, 0].tolist() == [1, 1, 1, 0, 2, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((IDS[0],), "needs offsets, got None"),
        ((IDS, torch.tensor([0])), "offsets must be None"),
        ((IDS[0], torch.tensor([1])), "offsets must start at 0"),
        ((IDS[0], torch.tensor([0, 4])), "offsets must not decrease"),
        ((IDS[None],), r"shape \[B, L\], got \[1, 2, 3\]"),
    ],
)
def test_bad_input_is_named(inputs, message):
    with pytest.raises(ValueError, match=message):
        padless.nn.EmbeddingBag(9, 5)(*inputs)


def twins(name, table, **options):
    return [getattr(part, name).from_pretrained(table, **options) for part in (padless.nn, nn)]


@pytest.mark.parametrize(
    "dtype", [torch.int64, torch.uint8, torch.bool, torch.float8_e4m3fn, torch.complex64], ids=str
)
def test_a_table_of_another_dtype_goes_to_torch(dtype):
    ours, theirs = twins("Embedding", torch.arange(18).view(9, 2).to(dtype))
    assert ours(IDS).dtype == dtype
    assert ours(IDS).tolist() == ours(bags_of(IDS.tolist())).tolist() == theirs(IDS).tolist()
    assert ours(IDS.to(torch.uint8)).tolist() == theirs(IDS).tolist()


class Doubled(torch.Tensor):
    """Like a quantized table, it has lookups of its own."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        out = super().__torch_function__(function, types, args, kwargs)
        is_lookup = function in (nn.functional.embedding, nn.functional.embedding_bag)
        return out.as_subclass(torch.Tensor) * 2 if is_lookup else out


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_subclasses_of_tensor_go_to_torch(name):
    table = torch.randn(9, 2)
    ours, theirs = twins(name, table)
    expected = theirs(IDS) * 2
    assert torch.equal(ours(IDS.as_subclass(Doubled)), expected)
    ours.weight = nn.Parameter(table.as_subclass(Doubled))
    assert torch.equal(ours(IDS), expected)
    assert ours(bags_of(IDS.tolist())).tolist() == expected.tolist()


def test_a_dtensor_table_goes_to_torch():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
    from torch.testing._internal.distributed.fake_pg import FakeStore

    ours, theirs = twins("Embedding", torch.randn(9, 2))
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        plan = RowwiseParallel(input_layouts=Replicate())
        # The table is not scattered, since an older torch's fake group would leave it unwritten.
        parallelize_module(ours, init_device_mesh("cpu", (1,)), plan, src_data_rank=None)
        assert torch.equal(ours(IDS), theirs(IDS))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize("how", ["jit.trace", "jit.script", "fx"])
def test_torchs_older_tracers_record_torchs_own_op(name, how):
    ours, theirs = twins(name, torch.randn(9, 2), padding_idx=4)
    recorded = {
        "jit.trace": lambda: torch.jit.trace(ours, IDS),
        "jit.script": lambda: torch.jit.script(ours),
        "fx": lambda: torch.fx.symbolic_trace(nn.Sequential(ours)),
    }[how]()
    assert torch.equal(recorded(IDS.t()), theirs(IDS.t()))


@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"max_norm": 99.0}], ids=str)
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_input_trains(layout, options):
    layer = padless.nn.Embedding(9, 1, **options)
    out = layer(torch.nested.nested_tensor([IDS[0], IDS[1, :1]], layout=layout))
    sum(row.sum() for row in out.unbind()).backward()
    assert layer.weight.grad.to_dense().flatten().tolist() == [1, 1, 0, 0, 2, 0, 0, 0, 0]


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_only_a_swapped_layer_keeps_torchs_repeated_rows(cpu_kernels, name):
    built, theirs = twins(name, torch.randn(9, 2), freeze=False, sparse=True)
    swapped = padless.accelerate(copy.deepcopy(theirs))
    for layer in (built, swapped, theirs):
        layer(IDS).sum().backward()
        assert_near(layer.weight.grad.to_dense(), built.weight.grad.to_dense())
    assert [layer.weight.grad._nnz() for layer in (built, swapped, theirs)] == [5, 6, 6]


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((IDS[0], torch.tensor([0, 2, 1])), ValueError, "offsets must not decrease"),
        ((IDS[0], torch.tensor([0, 4])), ValueError, "offsets must not decrease"),
        ((IDS[0], torch.tensor([1, 2])), ValueError, "offsets must start at 0"),
        ((IDS[0], torch.tensor([-1, 2])), ValueError, "offsets must start at 0"),
        ((IDS + 1,), IndexError, "id 9 at position 5"),
    ],
)
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_swapped_sparse_layer_names_bad_input(mode, inputs, error, message):
    with pytest.raises(error, match=message):
        padless.accelerate(nn.EmbeddingBag(9, 5, mode=mode, sparse=True))(*inputs)


@pytest.mark.parametrize("order", [1.0, 2.0, 3.0, float("inf")])
@pytest.mark.parametrize("width", [1, 7, 64, 301])
def test_max_norm_on_many_ids_rewrites_as_torch_does(order, width):
    table, ids = torch.randn(30, width) * torch.rand(30, 1), torch.randint(25, (5, 8))
    ours, theirs = (
        part.Embedding.from_pretrained(table.clone(), max_norm=0.7, norm_type=order)
        for part in (padless.nn, nn)
    )
    with pytest.raises(IndexError, match="id 30 at position 40"):
        ours(torch.cat([ids.flatten(), torch.tensor([30])]))
    assert torch.equal(ours.weight, table)
    assert torch.equal(ours(ids), theirs(ids))
    assert torch.equal(ours.weight, theirs.weight)


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_a_swapped_sparse_layer_scales_by_frequency_and_steps_in_backward(cpu_kernels, name):
    ids = torch.tensor([[1], [1], [2]])
    layer = padless.accelerate(getattr(nn, name)(3, 1, sparse=True, scale_grad_by_freq=True))
    layer(ids).sum().backward()
    assert layer.weight.grad.to_dense().flatten().tolist() == [0, 1, 1]

    layer.scale_grad_by_freq, layer.weight.grad = False, None
    optimizer = padless.optim.SGD(layer.parameters(), step_in_backward=True)
    assert type(layer(ids).grad_fn).__name__ == "TableLookupBackward"
    optimizer.release()


def test_a_swapped_embedding_names_a_bad_id():
    with pytest.raises(IndexError, match="Embedding: id 9 at position 5"):
        padless.accelerate(nn.Embedding(9, 5))(IDS + 1)
