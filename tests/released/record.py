"""Store what a user of a release may have stored, with the results that it gave.

Run it once for each release, with that release installed: `record.py VERSION`. It writes a folder
of that name. Never run it again for a version that is there: the point of those files is that
today's code did not write them.
"""

import ast
import copy
import io
import json
import sys
import zipfile
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import padless
from padless import Ragged
from padless import columns as fc
from padless import distributed as pd
from padless.compat import paddle
from padless.compat import tensorflow as tf

HERE = Path(__file__).parent
LSTM_OPTIONS = {"peephole": True, "cell_clip": 0.4, "forget_bias": 1.0}
FRAME = {
    "age": [23.0, 61.0, None],
    "city": ["Oslo", "Lima", "Zürich"],
    "day": [0, 6, 3],
    "viewed": [["hat", "cap"], [], ["boot"]],
    "seen": [[1, 4], [], [2]],
    "seconds": [[0.5, 2.0], [], [1.5]],
}


# What is observed. The tests call these too, on what today's code loads.


def floats(result):
    return [
        leaf
        for leaf in pytree.tree_leaves(result)
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
    ]


def loss(result):
    return sum((leaf + 1).square().sum() for leaf in floats(result))


def observe_model(model, args, kwargs):
    """The results without gradients, then with them, and then after a step of training."""

    def call():
        torch.manual_seed(0)
        return model(*args, **kwargs)

    with torch.no_grad():
        served = call()
    trained = call()
    if (total := loss(trained)).requires_grad:
        total.backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
    return [leaf.detach() for leaf in floats([served, trained, call()])]


def observe_optimizer(model, optimizer):
    """The parameters after two more steps."""
    for ids in ([[1, 2, 2], [], [5]], [[0], [2, 3]]):
        optimizer.zero_grad()
        loss(model(Ragged.from_list(ids))).backward()
        optimizer.step()
    return [parameter.detach().clone() for parameter in model.parameters()]


def small_model(sparse=True):
    return nn.Sequential(padless.nn.EmbeddingBag(6, 4, sparse=sparse), nn.Linear(4, 2))


def parameters_of(text):
    """`[name, kind, default]` for each parameter of a signature as docs/api.md shows it."""
    found = ast.parse(f"def f{text}: ...").body[0].args
    defaults = [None] * (len(found.args) - len(found.defaults)) + found.defaults
    rows = [(a, "POSITIONAL_OR_KEYWORD", d) for a, d in zip(found.args, defaults, strict=True)]
    rows += [(found.vararg, "VAR_POSITIONAL", None), (found.kwarg, "VAR_KEYWORD", None)]
    rows += [
        (a, "KEYWORD_ONLY", d) for a, d in zip(found.kwonlyargs, found.kw_defaults, strict=True)
    ]
    return [[a.arg, kind, d and ast.unparse(d)] for a, kind, d in rows if a]


# What is stored.


def sequences(lengths=(3, 0, 2), width=3):
    return Ragged.from_lengths(torch.randn(sum(lengths), width), lengths)


def ids(lengths=(3, 0, 2)):
    return Ragged.from_lengths(torch.randint(6, (sum(lengths),)), lengths)


def recurrent_layers():
    LSTM, GRU = padless.nn.LSTM, padless.nn.GRU
    layers = {
        "lstm": LSTM(3, 4),
        "lstm_no_bias": LSTM(3, 4, bias=False),
        "lstm_options": LSTM(3, 4, 2, dropout=0.3, bidirectional=True, **LSTM_OPTIONS),
        "lstm_peephole_no_bias": LSTM(3, 4, bias=False, peephole=True),
        "lstm_peephole_no_bias_both": LSTM(3, 4, bias=False, bidirectional=True, peephole=True),
        "lstm_recurrent_dropout": LSTM(3, 4, batch_first=True, recurrent_dropout=0.3),
        "gru": GRU(3, 4),
        "gru_no_bias_both": GRU(3, 4, bias=False, bidirectional=True),
        "gru_reset_before": GRU(3, 4, 2, bidirectional=True, reset_after=False),
        "gru_reset_before_no_bias": GRU(3, 4, bias=False, reset_after=False, recurrent_dropout=0.3),
    }
    for layer in layers.values():
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, -0.7, 0.7)  # so that no peephole is zero
    return layers


def column_layers():
    age = fc.numeric_column("age", default_value=40)
    small_age = fc.numeric_column("age", default_value=40, normalizer_fn=torch.log1p)
    buckets = fc.bucketized_column(age, [30, 50])
    city = fc.categorical_column_with_vocabulary_list("city", ["Oslo", "Lima"], num_oov_buckets=2)
    day = fc.categorical_column_with_identity("day", 7)
    seen = fc.categorical_column_with_identity("seen", 7)
    viewed = fc.categorical_column_with_hash_bucket("viewed", 11)
    words = Path("words.txt")
    words.write_text("cap\nhat\n")
    listed = fc.categorical_column_with_vocabulary_file("viewed", str(words), default_value=0)
    steps = fc.sequence_categorical_column_with_vocabulary_file("viewed", str(words), None, 1)
    words.unlink()
    weighted = fc.weighted_categorical_column(viewed, "seconds")
    dense = [
        buckets,
        fc.indicator_column(city),
        fc.indicator_column(listed),
        fc.embedding_column(fc.crossed_column([city, buckets, "day"], 13), 2, sparse=True),
        fc.embedding_column(weighted, 3, "sqrtn", max_norm=0.5),
        fc.embedding_column(day, 2, trainable=False),
        *fc.shared_embeddings([day, seen], 2, "sum"),
    ]
    sequence = [
        fc.sequence_numeric_column("seconds"),
        fc.embedding_column(steps, 2),
        fc.embedding_column(fc.sequence_categorical_column_with_identity("seen", 7), 2),
        fc.indicator_column(fc.sequence_categorical_column_with_hash_bucket("viewed", 3)),
    ]
    numbers = fc.sequence_categorical_column_with_vocabulary_list("seen", [4, 2])
    return {
        "dense_features": fc.DenseFeatures(dense),
        "numeric_features": fc.DenseFeatures([small_age]),
        "sequence_features": fc.SequenceFeatures(sequence),
        "sequence_vocabulary": fc.SequenceFeatures([fc.indicator_column(numbers)]),
    }


def frozen_tables():
    viewed = fc.categorical_column_with_hash_bucket("viewed", 11)
    seen = fc.categorical_column_with_identity("seen", 7)
    large = Ragged.from_list([[3, -(2**40), 3], [], [2**62]])
    with pd.Cluster.local(shards=2) as cluster:
        columns = [cluster.embedding_column(viewed, 2), *cluster.shared_embeddings([seen], 2)]
        native = nn.Sequential(padless.nn.EmbeddingBag(6, 2))
        pd.shard_embeddings(native, cluster, min_rows=1)
        cases = {
            "frozen_embedding": (cluster.embedding("a", 3, padding_idx=3), large),
            "frozen_bag": (cluster.embedding_bag("b", 3, "sum", max_norm=0.1), large),
            "frozen_columns": (fc.DenseFeatures(columns), FRAME),
            "unsharded_bag": (native, ids()),
        }
        loss([layer(batch) for layer, batch in cases.values()]).backward()
        cluster.step()
        return {
            name: (pd.to_local(nn.Sequential(layer)), (batch,), {})
            for name, (layer, batch) in cases.items()
        }


def models():
    """By name: a model, and the arguments and keywords of a call."""
    layers, x, h = padless.nn, torch.randn(2, 3), torch.randn(2, 4)
    cases = {name: (layer, (sequences(),), {}) for name, layer in recurrent_layers().items()}
    cases |= {name: (layer, (FRAME,), {}) for name, layer in column_layers().items()}
    cases |= frozen_tables()
    padded = (torch.randn(4, 2, 3),)
    cases["lstm_projected"] = layers.LSTM(3, 4, proj_size=2), padded, {"lengths": [4, 1]}
    plain = {
        "lstm_cell": (
            layers.LSTMCell(3, 4, peephole=True, cell_clip=0.4, forget_bias=1),
            x,
            (h, h),
        ),
        "lstm_cell_no_bias": (layers.LSTMCell(3, 4, bias=False), x),
        "gru_cell": (layers.GRUCell(3, 4), x, h),
        "gru_cell_reset_before": (layers.GRUCell(3, 4, reset_after=False), x, h),
        "embedding": (layers.Embedding(6, 3, padding_idx=1, scale_grad_by_freq=True), ids()),
        "embedding_max_norm": (layers.Embedding(6, 3, max_norm=0.5, sparse=True), ids()),
        "embedding_bag": (layers.EmbeddingBag(6, 3, mode="max", padding_idx=0), ids()),
        "dropout_add": (layers.DropoutAdd(0.25, "downscale_in_infer"), x, x),
        "pool": (layers.Pool("max", empty=-1.0), sequences()),
        "lstm_from_block": (tf.lstm_from_block(torch.randn(7, 16), torch.randn(16)), *padded),
    }
    for layer, *args in [
        (nn.LSTM(3, 4, 2, bidirectional=True), *padded),
        (nn.GRU(3, 4, batch_first=True), *padded),
        (nn.LSTMCell(3, 4), x),
        (nn.GRUCell(3, 4), x),
        (nn.Embedding(6, 3), ids()),
        (nn.EmbeddingBag(6, 3, sparse=True), ids()),
    ]:
        name = f"accelerated_{type(layer).__name__.lower()}"
        plain[name] = padless.accelerate(nn.Sequential(layer)), *args
    cases |= {name: (layer, tuple(args), {}) for name, (layer, *args) in plain.items()}

    stored = {}
    for name, (model, args, kwargs) in cases.items():
        model.eval()(*args, **kwargs)  # whatever a call leaves on a model is pickled with it
        expected = observe_model(copy.deepcopy(model), args, kwargs)
        stored[name] = {
            "pickle": as_bytes(model),
            "state_dict": as_bytes(model.state_dict()),
            "call": as_bytes((args, kwargs)),
            "expected": expected,
        }
    return stored


def optimizers():
    settings = {
        "SGD": {"lr": 0.05, "momentum": 0.9},
        "Adagrad": {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.1},
        "RowwiseAdagrad": {"lr": 0.1},
        "Adam": {"lr": 0.1, "amsgrad": True},
        "AdamW": {"lr": 0.1, "weight_decay": 0.1},
    }
    stored = {}
    for name, options in settings.items():
        for in_backward in (False, True):
            model = small_model()
            cls = getattr(padless.optim, name)
            optimizer = cls(model.parameters(), **options, step_in_backward=in_backward)
            observe_optimizer(model, optimizer)
            optimizer.zero_grad()
            stored[name + "_in_backward" * in_backward] = {
                "class": name,
                "step_in_backward": in_backward,
                "pickle": as_bytes((model, optimizer)),
                "state_dict": as_bytes((model.state_dict(), optimizer.state_dict())),
                "expected": observe_optimizer(model, optimizer),
            }
    return stored


def data():
    layers = column_layers()
    dense, sequence = layers["dense_features"], layers["sequence_features"]
    scope = paddle.Scope()
    scope.create_parameter("words", [6, 3])
    bags = Ragged.from_list([[[1], [2]], [], [[5]]], ragged_dims=1)
    with paddle.scope_guard(scope):
        pooled = paddle.fused_embedding_seq_pool(bags, [6, 3], param_attr="words")
    return {
        "one_level": as_bytes(Ragged.from_list([[1.5, 2.5], [], [3.5]])),
        "two_levels": as_bytes(Ragged.from_list([[[1, 2], []], [], [[3]]])),
        "layers": as_bytes([dense, sequence]),
        "encoders": as_bytes([dense.encode, sequence.encode]),
        "encoded": as_bytes(dense.encode(FRAME) | sequence.encode(FRAME)),
        "features": [leaf.detach() for leaf in floats([dense(FRAME), sequence(FRAME)])],
        "scope": as_bytes((scope, bags)),
        "pooled": pooled.detach(),
    }


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict(recurrent_layers()).eval()

    def forward(self, x):
        return [layer(x) for layer in self.layers.values()]


class Layouts(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = padless.nn.LSTM(3, 4, cell_clip=0.4)
        self.gru = padless.nn.GRU(3, 4, batch_first=True, recurrent_dropout=0.3)
        self.cells = nn.ModuleList([padless.nn.LSTMCell(3, 4), padless.nn.GRUCell(3, 4)])

    def forward(self, x, lengths, h):
        first = x.transpose(0, 1)
        return (
            self.lstm(x, (h, h), resets=x[..., 0] > 0, return_cells=True),
            self.lstm(x, lengths=lengths),
            self.gru(first, h, lengths=lengths),
            [cell(x[0]) for cell in self.cells],
        )


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = padless.nn.Embedding(6, 3, padding_idx=1, scale_grad_by_freq=True)
        self.bounded = padless.nn.EmbeddingBag(6, 3, max_norm=0.5, mode="max")
        self.tables = nn.ParameterList([torch.randn(6, 2), torch.randn(6, 5)])

    def forward(self, ids):
        rows, weights = self.embedding(ids), ids.float() + 1
        tables = list(self.tables)
        return (
            self.bounded(ids),
            padless.embedding_bags([ids, ids], tables, "sqrtn", weights=[weights, None]),
            padless.embedding_bag(ids, tables[0], "sum", padding_idx=2, max_norm=0.7),
            [padless.pool(rows, mode, empty=2.0) for mode in ("mean", "min", "last")],
        )


class Offsets(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(3))

    def forward(self, values, lengths, offsets, rows):
        x = Ragged.from_lengths(values * self.scale, lengths) + Ragged(values, offsets)
        return x[rows][:, -1], padless.dropout_add(x, x, 0.25)


class BlockGradient(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(
            torch.randn(shape) for shape in [(7, 8), (7, 4), (8,), (4,)]
        ).requires_grad_(False)

    def forward(self, x, h):
        r, u, c, new = tf.gru_block_cell(x, h, *self.weights)
        return tuple(tf.gru_block_cell_grad(x, h, *self.weights, r, u, c, new))


def programs():
    rows, both, tensor = {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, torch.tensor
    padded = torch.randn(5, 2, 3), tensor([5, 2]), torch.randn(1, 2, 4)
    offsets = torch.randn(5, 3), tensor([3, 0, 2]), tensor([0, 3, 3, 5]), tensor([2, 0])
    step = torch.randn(2, 3), torch.randn(2, 4)
    # The module, its example, which sizes may vary, and a call.
    cases = {
        "recurrent": (Recurrent(), (sequences(),), [[rows, rows]], (sequences((1, 4, 0, 2)),)),
        "layouts": (Layouts(), padded, [both, rows, {1: Dim.DYNAMIC}], padded),
        "lookups": (Lookups(), (ids(),), [[rows, rows]], (ids((1, 4, 0, 2)),)),
        "offsets": (Offsets(), offsets, [rows] * 4, offsets),
        "block_gradient": (BlockGradient(), step, None, step),
    }
    stored = {}
    for name, (module, example, dynamic, args) in cases.items():
        program = torch.export.export(module, example, dynamic_shapes=dynamic)
        for graph in program.graph_module.modules():
            for node in graph.graph.nodes:
                node.meta.pop("stack_trace", None)  # it holds paths of this machine
        file = io.BytesIO()
        torch.export.save(program, file)
        stored[name] = {
            "program": as_tensor(file.getvalue()),
            "call": as_bytes(args),
            "expected": observe_model(module, args, {}),
        }
    return stored


def signatures():
    """Each name in docs/api.md, in full, with its signature if the page shows one."""
    found = {}
    for line in (HERE.parents[1] / "docs" / "api.md").read_text().splitlines():
        if line.startswith("## "):
            module = line.split("`")[1]
        elif line.lstrip().startswith("- `"):
            name, bracket, rest = line.split("`")[1].partition("(")
            if line.startswith("-"):
                full = owner = f"{module}:{name}"
            else:
                full = f"{owner}.{name}"
            found[full] = bracket + rest
    return found


def schemas():
    names = sorted(n for n in torch._C._dispatch_get_all_op_names() if n.startswith("padless::"))
    return [str(getattr(torch.ops.padless, n.split("::")[1]).default._schema) for n in names]


def as_tensor(contents):
    return torch.frombuffer(bytearray(contents), dtype=torch.uint8)


def as_bytes(value):
    """What `torch.save` writes, as a tensor: one fixture that fails to load spoils no other."""
    file = io.BytesIO()
    torch.save(value, file)
    return as_tensor(file.getvalue())


def main(version):
    folder = HERE / version
    folder.mkdir()
    for make in (models, optimizers, data, programs):
        torch.manual_seed(0)
        with zipfile.ZipFile(folder / f"{make.__name__}.zip", "w", zipfile.ZIP_DEFLATED) as file:
            file.writestr("fixtures.pt", as_bytes(make()).numpy().tobytes())
    interface = {"torch": torch.__version__, "signatures": signatures(), "schemas": schemas()}
    (folder / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
