"""Exported models against the eager ones. An export takes seconds, so each model holds a lot."""

import pickle
import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import padless
from padless import Ragged
from padless.nn import GRU, LSTM

pytestmark = pytest.mark.integration

LENGTHS = [[1, 4, 0], [1], [0, 0, 40, 0, 2, 2, 7], [0, 0], []]
MODES = ["sum", "mean", "sqrtn", "max", "min", "first", "last"]
ROWS = 6
FIRST = {0: Dim.DYNAMIC}
RAGGED = [FIRST, FIRST]


class Model(nn.Module):
    """Calls `function(self, *inputs)`, and owns the layers that it uses."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.eval()

    def forward(self, inputs):
        return self.function(self, *inputs)


def export(model, inputs, dynamic=None):
    program = torch.onnx.export(
        model, (inputs,), dynamic_shapes=dynamic and (dynamic,), dynamo=True, verbose=False
    )
    proto = program.model_proto
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    assert not proto.functions
    return proto


def start(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def feed(proto, inputs):
    pairs = zip(proto.graph.input, tree_leaves(inputs), strict=True)
    return {slot.name: tensor.numpy() for slot, tensor in pairs}


def assert_same(outputs, model, inputs):
    actual = [torch.from_numpy(output) for output in outputs]
    assert_close(actual, tree_leaves(model(inputs)), equal_nan=True)


def assert_exports(model, make, dynamic, cases=LENGTHS):
    proto = export(model, make([3, 2]), dynamic)
    session = start(proto)
    for inputs in map(make, cases):
        assert_same(session.run(None, feed(proto, inputs)), model, inputs)
    return proto


def random_ids(lengths):
    return Ragged.from_lengths(torch.randint(ROWS, (sum(lengths),)), lengths)


def random_steps(lengths):
    return Ragged.from_lengths(torch.randn(sum(lengths), 4), lengths)


def classify(self, ids):
    x = self.embedding(ids)
    y, (h, c) = self.lstm(x)
    y = padless.dropout_add(self.mix(y), 2 * x, 0.5, self.training)
    y, _ = self.gru(torch.relu(y))
    y, last = self.gru_reset_before(y)
    return self.head(padless.pool(y, "mean")), y.values, h, c, last


SERVER = """
import pickle, sys
sys.modules["padless"] = sys.modules["torch"] = None
import onnxruntime
model, feeds = pickle.load(sys.stdin.buffer)
session = onnxruntime.InferenceSession(model)
pickle.dump([session.run(None, feed) for feed in feeds], sys.stdout.buffer)
"""


def test_a_trained_model_runs_on_other_lengths_without_padless():
    model = Model(
        classify,
        embedding=padless.nn.Embedding(ROWS, 4, padding_idx=0),
        lstm=LSTM(4, 3, 2, dropout=0.1, bidirectional=True, peephole=True, forget_bias=1.0),
        mix=nn.Linear(6, 4),
        gru=GRU(4, 5, recurrent_dropout=0.1),
        gru_reset_before=GRU(5, 3, bidirectional=True, reset_after=False),
        head=nn.Linear(6, 2),
    )
    optimizer = padless.optim.Adam(model.train().parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (model([random_ids([5, 0, 3])])[0] - 1).square().sum().backward()
        optimizer.step()

    proto = export(model.eval(), [random_ids([3, 2])], [[{0: "items"}, {0: "bounds"}]])
    layers = [node.op_type for node in proto.graph.node if node.op_type in ("LSTM", "GRU")]
    assert layers == ["LSTM", "LSTM", "GRU", "GRU"]
    cases = [[random_ids(lengths)] for lengths in LENGTHS]
    request = pickle.dumps((proto.SerializeToString(), [feed(proto, case) for case in cases]))
    command = [sys.executable, "-c", SERVER]
    reply = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout
    for outputs, case in zip(pickle.loads(reply), cases, strict=True):
        assert_same(outputs, model, case)


def test_rnns_with_either_nonlinearity():
    def run(self, x):
        y, h = self.tanh(self.relu(x)[0])
        return y.values, h

    relu = padless.nn.RNN(4, 3, nonlinearity="relu", bidirectional=True)
    model = Model(run, relu=relu, tanh=padless.nn.RNN(6, 2))
    assert_exports(model, lambda lengths: [random_steps(lengths)], [[{0: "items"}, {0: "bounds"}]])


def test_every_pooling_mode_keeps_nans_and_infinities_in_their_rows():
    def make(lengths):
        x = random_steps(lengths)
        x.values[1:2] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])
        return [x]

    model = Model(lambda _, x: [padless.pool(x, mode, empty=-7.0) for mode in MODES])
    assert_exports(model, make, [RAGGED])


def test_bags_with_weights_padding_and_a_norm_limit():
    def look_up(self, ids, weights):
        return padless.embedding_bags(
            [ids] * 5,
            [self.wide, self.narrow, self.wide, self.narrow, self.wide],
            ["mean", "sqrtn", "max", "first", "last"],
            weights=[weights, weights, None, None, None],
            padding_idx=[0, None, 1, 2, 2],
            max_norm=[None, 1.0, 1.5, None, None],
        )

    def make(lengths):
        return [random_ids(lengths).int(), torch.randint(-1, 3, (sum(lengths),)).float()]

    wide, narrow = (nn.Parameter(torch.randn(ROWS, width)) for width in (3, 1))
    cases = [*LENGTHS, [1, 2] * 20]  # some with only padding, or weights that cancel
    assert_exports(Model(look_up, wide=wide, narrow=narrow), make, [RAGGED, FIRST], cases)


def test_padded_input_with_lengths_and_initial_states():
    def run(self, x, lengths, h, c):
        time_major = self.gru(x.transpose(0, 1), h, lengths=lengths)
        return self.lstm(x, (h, c), lengths=lengths), time_major

    def make(lengths):
        states = torch.randn(2, 2, len(lengths), 3)
        x = random_steps(lengths)
        return [x.to_padded(torch.nan), x.lengths, *states.clone().unbind()]

    lstm = LSTM(4, 3, bias=False, batch_first=True, bidirectional=True, forget_bias=0.5)
    model = Model(run, lstm=lstm, gru=GRU(4, 3, bidirectional=True))
    states = {1: Dim.DYNAMIC}
    assert_exports(model, make, [FIRST | states, FIRST, states, states])


def test_packed_input_full_rows_and_a_cell():
    def make(lengths):
        x = torch.randn(max(lengths), len(lengths), 4)
        return [x, *pack_padded_sequence(x, lengths, enforce_sorted=False)]

    def run(self, x, *packed):
        output, h = self.gru(PackedSequence(*packed))
        return output.data, h, self.gru(x), self.cell(x[0])

    model = Model(run, gru=GRU(4, 3), cell=padless.nn.LSTMCell(4, 3, peephole=True))
    assert_exports(model, make, [FIRST | {1: Dim.DYNAMIC}, *[FIRST] * 4], [[1], [2, 7, 1, 2]])


def test_building_slicing_and_padding_a_ragged():
    def run(_, values, lengths, scale):
        x = Ragged.from_lengths(values, lengths)
        padded = (x * scale).to_padded(-1.0)
        return x[:, 1:] - x[:, :-1], padded, Ragged.from_padded(padded, lengths)

    def make(lengths):
        x = random_steps(lengths)
        return [x.values, x.lengths, torch.randn(len(lengths), 1, 4)]

    assert_exports(Model(run), make, [FIRST] * 3)


def attend(self, bags):
    x = self.bag(bags).to_padded()
    heads = x.unflatten(2, (2, 2)).transpose(1, 2)
    y = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return Ragged.from_padded(y.transpose(1, 2).flatten(2), bags.lengths).values


def test_two_levels_padded_for_attention():
    def make(lengths):
        return (Ragged.from_lengths(random_ids([2] * sum(lengths)), lengths),)

    model, dynamic = Model(attend, bag=padless.nn.EmbeddingBag(ROWS, 4)), ([RAGGED, FIRST],)
    program = torch.export.export(model, (make([3, 2]),), dynamic_shapes=(dynamic,))
    cases = [[1, 4, 0], [1, 1], [40, 0, 2]]
    for inputs in map(make, cases):
        assert_close(program.module()(inputs), model(inputs))
    assert_exports(model, make, dynamic, cases)


def test_an_exported_program_converts_and_bad_input_fails_in_the_runtime():
    def run(self, ids, rows):
        return self.bag(ids), ids[rows][:, -1]

    model = Model(run, bag=padless.nn.EmbeddingBag(ROWS, 2))
    example = [random_ids([3, 2]), torch.tensor([1, 0])]
    program = torch.export.export(model, (example,), dynamic_shapes=([RAGGED, FIRST],))
    proto = export(program, example)
    session = start(proto)

    def serve(*lists):
        return session.run(None, feed(proto, [torch.tensor(each) for each in lists]))

    good = [Ragged.from_list([[5], [], [0, 1]]), torch.tensor([-1, 0, 2])]
    assert_same(serve([5, 0, 1], [0, 1, 1, 3], [-1, 0, 2]), model, good)
    for bad in (
        ([-1, 0, 1], [0, 1, 1, 3], [0]),
        ([ROWS, 0, 1], [0, 1, 1, 3], [0]),
        ([5, 0, 1], [0, 2, 1, 3], [0]),
        ([5, 0, 1], [0, 1, 1, 2], [0]),
        ([5, 0, 1], [1, 2, 2, 3], [0]),
        ([5, 0, 1], [0, 1, 1, 3], [3]),  # no such row
        ([5, 0, 1], [0, 1, 1, 3], [1]),  # a row with no last item
    ):
        with pytest.raises((Fail, InvalidArgument), match="out of data bounds"):
            serve(*bad)


def test_the_reference_back_end_exports_the_same_layers(monkeypatch):
    monkeypatch.setenv("PADLESS_BACKEND", "reference")
    model = Model(lambda self, x: self.gru(x), gru=GRU(4, 3))
    inputs = [random_steps([2, 0, 1])]
    proto = export(model, inputs)
    assert_same(start(proto).run(None, feed(proto, inputs)), model, inputs)


@pytest.mark.parametrize(
    ("option", "layer", "call"),
    [
        ("cell_clip", LSTM(4, 3, cell_clip=1.0), lambda layer, x: layer(x)),
        ("proj_size", LSTM(4, 3, proj_size=2), lambda layer, x: layer(x)),
        ("float64", GRU(4, 3).double(), lambda layer, x: layer(x.double())),
        ("resets", GRU(4, 3), lambda layer, x: layer(x, resets=x[..., 0] > 0)),
        ("return_cells", LSTM(4, 3), lambda layer, x: layer(x, return_cells=True)),
        ("dropout in training", padless.nn.DropoutAdd(), lambda layer, x: layer.train()(x, x)),
        ("max_norm", padless.nn.Embedding(1, 2, max_norm=1), lambda layer, x: layer(x.long() * 0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_onnx_cannot_express_is_refused_by_name(option, layer, call):
    model = Model(lambda self, x: call(self.layer, x), layer=layer)
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"{option} cannot be exported"):
        export(model, [random_steps([3, 2])])


def encoder():
    layer = padless.nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True, norm_first=True)
    return padless.nn.TransformerEncoder(layer, 1)


def attend_twice(self, x):
    x = self.encoder(x, is_causal=True)
    q, k = x.unflatten(-1, (2, 2)), x[..., :2].unflatten(-1, (1, 2))
    options = {"causal": True, "window": 5, "relative_bias": self.bias.weight, "activation": "silu"}
    return padless.attention(q, k, k, **options).values


@pytest.mark.integration
def test_attention_runs_on_other_lengths():
    model = Model(attend_twice, encoder=encoder(), bias=nn.Linear(3, 2))
    assert_exports(model, lambda lengths: [random_steps(lengths)], [RAGGED])


@pytest.mark.integration
def test_attention_trains_when_exported_or_compiled():
    model = Model(attend_twice, encoder=encoder(), bias=nn.Linear(3, 2))
    example = ([random_steps([3, 2, 1, 1, 2])],)
    exported = torch.export.export(model, example, dynamic_shapes=([RAGGED],)).module()
    x = Ragged.from_lengths(torch.randn(30, 4, requires_grad=True), [7, 0, 23])
    found = []
    for each in (model, exported, torch.compile(model, fullgraph=True, backend="aot_eager")):
        out = each([x]).flatten()
        found.append(
            torch.cat([out, torch.autograd.grad(out.square().sum(), x.values)[0].flatten()])
        )
    assert_close(found[1], found[0])
    assert_close(found[2], found[0], rtol=1e-4, atol=1e-4)
