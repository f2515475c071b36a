"""What only a real GPU can show: races, streams, graphs and waits."""

import pytest
import torch
from layers import KERNEL_CELLS, LAYOUTS, OPTIONS, check_layer, make_layer
from on_device import captured, device_kept_busy, same
from support import assert_near, raises_soon

import padless
from padless import Ragged
from padless.nn import GRU, LSTM
from padless.ops.dropout_add import _Call, _dropout_add, _reference

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:padless is using")]

# A team of one, a team with its weights on chip, and on most cards one that streams them.
SIZES = [50, 256, 1100]


class Step:
    """A forward and backward pass over a batch that lies on the device."""

    def __init__(self, layer=LSTM, hidden=256, batch=70, device="cuda", **options):
        self.module = layer(32, hidden, bidirectional=True, device=device, **options)
        self.lengths = torch.randint(1, 40, (batch,), device=device)
        self.x = torch.randn(int(self.lengths.sum()), 32, device=device, requires_grad=True)

    def __call__(self):
        output = self.module(Ragged.from_lengths(self.x, self.lengths))[0].values
        grads = torch.autograd.grad(output, [self.x, *self.module.parameters()], output.detach())
        return [output.detach(), *grads]


@pytest.mark.parametrize("cell", KERNEL_CELLS)
@pytest.mark.parametrize("hidden", [*SIZES, 512])
@pytest.mark.parametrize("precision", ["ieee", "tf32", "float16", "bfloat16"])
def test_each_shape_keeps_to_each_precision(cell, hidden, precision, monkeypatch):
    monkeypatch.setattr(
        torch.backends.cudnn.rnn, "fp32_precision", "ieee" if precision == "ieee" else "tf32"
    )
    layout = LAYOUTS[[*SIZES, 512].index(hidden)]
    options = set(OPTIONS) - {"clip"}  # in this many cells, one would round to its other side
    layer = make_layer(cell, torch.randint(9, (150,)).tolist(), 40, hidden, layout, options, "cuda")
    dtype = getattr(torch, precision, torch.float32)
    check_layer(layer, dtype, tolerance=1e-3 if precision == "tf32" else None)


@pytest.mark.parametrize("hidden", SIZES)
@pytest.mark.parametrize("options", [{}, {"layer": GRU, "reset_after": False}], ids=["lstm", "gru"])
def test_results_repeat_beside_a_competing_stream(hidden, options):
    step, other = Step(hidden=hidden, **options), torch.cuda.Stream()
    first, noise = step(), torch.randn(2048, 2048, device="cuda")
    torch.cuda.synchronize()
    for _ in range(100):
        with torch.cuda.stream(other):
            noise @ noise
        assert same(step(), first)
    torch.cuda.synchronize()


@pytest.mark.parametrize("hidden", SIZES)
def test_a_graph_replays_on_new_values_and_lengths(hidden):
    step = Step(hidden=hidden)
    graph, results = captured(step)
    for _ in range(3):
        step.x.detach().normal_()
        step.lengths.copy_(step.lengths.roll(1))
        graph.replay()
        assert same(results, step())


@pytest.mark.parametrize("cell", KERNEL_CELLS[:2])
@pytest.mark.parametrize("hidden", [32, 64, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_plain_layer_passes_its_trial_at_first_use(cell, hidden, dtype, monkeypatch):
    monkeypatch.delenv("PADLESS_BACKEND", raising=False)
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")
    layer = make_layer(cell, [3, 9, 1], hidden, hidden, "ragged", ["bias"], "cuda")
    check_layer(layer, dtype, tolerance=1e-3 if dtype == torch.float32 else None)


def attention_step(x, rows, **options):
    torch.manual_seed(0)
    out = padless.attention(*rows.with_values(x).unbind(2), **options).values
    return [out.detach(), *torch.autograd.grad(out, x, x.detach()[:, 0])]


@pytest.mark.parametrize("size", [32, 64, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "window": 90, "dropout_p": 0.2}], ids=["plain", "all"]
)
def test_attention_of_each_size_keeps_to_each_precision(size, dtype, options, monkeypatch):
    lengths = [*torch.randint(40, (100,)).tolist(), 700]
    x = torch.randn(sum(lengths), 3, 2, size, device="cuda", dtype=dtype, requires_grad=True)
    rows = Ragged.from_lengths(x, lengths)
    found = attention_step(x, rows, **options)
    assert same(attention_step(x, rows, **options), found)
    monkeypatch.setenv("PADLESS_BACKEND", "reference")
    for pair in zip(found, attention_step(x.double(), rows, **options), strict=True):
        assert_near(*pair)


def test_a_graph_replays_attention_on_new_lengths():
    lengths = torch.randint(90, (70,), device="cuda")
    x = torch.randn(int(lengths.sum()), 3, 2, 32, device="cuda", requires_grad=True)

    def step():
        out = padless.attention(*Ragged.from_lengths(x, lengths).unbind(2)).values
        return [out.detach(), *torch.autograd.grad(out, x, out.detach())]

    graph, results = captured(step)
    lengths.copy_(lengths.roll(1))
    graph.replay()
    assert same(results, step())


def test_a_graph_replays_a_packed_batch():
    lstm = LSTM(8, 256, device="cuda").requires_grad_(False)
    packed = Ragged.from_lengths(torch.randn(9, 8, device="cuda"), [4, 2, 3]).to_packed()
    graph, output = captured(lambda: lstm(packed)[0].data)
    graph.replay()
    assert torch.equal(output, lstm(packed)[0].data)


def test_a_graph_draws_a_new_mask_on_each_replay():
    x = torch.ones(1000, device="cuda")
    graph, out = captured(lambda: padless.dropout_add(x, x))

    def two_masks():
        torch.manual_seed(1)
        return [(graph.replay(), out.clone())[1] for _ in range(2)]

    masks = two_masks()
    assert not torch.equal(*masks)
    assert same(masks, two_masks())


def test_the_mask_is_the_same_as_on_the_cpu():
    x, seed = torch.ones(100_003), torch.tensor(2**62 + 12345)
    found = _dropout_add(_Call(x.cuda(), None, seed.cuda(), 0.3, 1.0))
    assert torch.equal(found.cpu(), _reference.dropout_add(x, None, seed, 0.3, 1.0))


def test_addresses_past_two_billion_items():
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GB")
    lstm = LSTM(8, 64, device="cuda", dtype=torch.float16).requires_grad_(False)
    x = torch.randn(2**20 + 8, 9, 8, device="cuda", dtype=torch.float16).transpose(0, 1)
    assert_near(lstm(x)[0][:, -8:], lstm(x[:, -8:])[0])
    x = torch.ones(2**31 + 5, device="cuda", dtype=torch.float16)
    assert padless.dropout_add(x, x)[-4096:].unique().tolist() == [1.0, 3.0]


def test_nothing_waits_for_the_device():
    step = Step(recurrent_dropout=0.1, num_layers=2, dropout=0.1)
    padded = torch.randn(40, 70, 32, device="cuda")

    def work():
        step()
        step.module(padded, lengths=step.lengths)

    for _ in range(2):  # the second time, even page-locked memory is allocated
        work()
        torch.cuda.synchronize()
    with device_kept_busy():
        work()


def test_kernels_follow_the_current_stream():
    step, side = Step(), torch.cuda.Stream()
    expected, values = step(), step.x.detach().clone()
    step.x.detach().zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        step.x.detach().copy_(values)
        results = step()
    torch.cuda.synchronize()
    assert same(results, expected)


def test_kernels_follow_the_tensor_to_another_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    step = Step(device="cuda:1")
    with torch.cuda.device(1):
        expected = step()
    assert same(step(), expected)


def test_a_new_batch_compiles_nothing(monkeypatch):
    import triton

    Step(num_layers=2, hidden=50)()
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **it: compiled.append(it))
    for batch in (1, 16, 33, 3000):
        Step(num_layers=2, hidden=50, batch=batch)()
    assert not compiled


@pytest.mark.parametrize("graphed", [False, True], ids=["eager", "graphed"])
def test_a_bad_length_is_raised_once_by_a_later_call(graphed):
    step = Step()
    expected, good = step(), step.lengths.clone()
    run = captured(step)[0].replay if graphed else step
    step.lengths[3] = -(10**12)
    with pytest.raises(ValueError, match=r"row 3 has length|LSTM: offsets must"):
        run()
        torch.cuda.synchronize()
        padless.dropout_add(step.x, step.x)
    step.lengths.copy_(good)
    assert same(step(), expected)


@pytest.mark.parametrize("width", [0, 1, 2])
def test_padding_to_too_few_steps_leaves_the_context_unharmed(width):
    values, lengths = torch.ones(4, device="cuda"), torch.tensor([3, 1], device="cuda")
    batch = Ragged.from_lengths(values, lengths)
    with raises_soon(ValueError, match="row 0 has length 3"):
        batch.to_padded(length=width)
    assert batch.to_padded().sum().item() == 4


def test_a_layer_that_cudnn_runs_has_gradients_in_eval_mode():
    lstm = LSTM(3, 4, 2, dropout=0.5, device="cuda", dtype=torch.float64).eval()
    x = torch.randn(5, 2, 3, device="cuda", dtype=torch.float64, requires_grad=True)
    state = torch.randn(2, 2, 4, 2).to(x).unbind(-1)
    assert torch.autograd.gradcheck(lambda x: lstm(x, state)[0], x, nondet_tol=1e-12)
