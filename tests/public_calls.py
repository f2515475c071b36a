"""One valid call of everything public, as a function and its arguments by name."""

import inspect
import os

import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils import _pytree as pytree

import padless
from padless import Ragged, columns, nn, optim
from padless.compat import elasticdl, paddle, pytorch, tensorflow
from padless.distributed import Cluster, shard_embeddings

LENGTHS = [3, 1, 2]


def floats(*shape):
    return torch.randn(shape, requires_grad=True)


def ragged(values):
    return Ragged.from_lengths(values, LENGTHS)


def ids():
    return torch.tensor([4, 0, 1, 1, 3, 2])


def packed():
    return pack_sequence(floats(6, 4).split(LENGTHS), enforce_sorted=False)


def named(name, function, **arguments):
    """A call that stands for the public function `name`."""
    function.__name__ = name
    return function, arguments


def with_arguments(function, **given):
    """`function`, and those of the arguments `given` that it takes."""
    names = inspect.signature(function).parameters
    return function, {name: value for name, value in given.items() if name in names}


def ragged_calls():
    lengths, batch = torch.tensor(LENGTHS), ragged(floats(6, 4))
    given = {"values": floats(6, 4), "offsets": batch.offsets, "lengths": lengths}
    given |= {"x": floats(3, 3, 4), "rows": list(floats(6, 4).split(LENGTHS)), "packed": packed()}
    given |= {"nested": batch.detach().to_nested(), "array": batch.detach().to_arrow()}
    given |= {"self": batch, "fill": 0, "length": 4, "batch_first": True, "ragged_dims": 1}
    yield with_arguments(Ragged, **given)
    for name in dir(Ragged):
        if name.startswith(("from_", "to_", "with_")) or name in ("unbind", "tolist"):
            yield with_arguments(getattr(Ragged, name), **given)
    for key in (1, slice(1, 3), torch.tensor([2, 0]), (slice(None), slice(1, None)), (..., 0)):
        yield Ragged.__getitem__, {"self": batch, "key": key}
    yield (lambda a, b: torch.cat([a + b, b], -1)), {"a": batch, "b": ragged(floats(6, 4))}
    yield Ragged.shift, {"self": batch, "steps": 1, "fill": 0}
    yield Ragged.slice, {"self": batch, "start": torch.tensor([1, 0, 0]), "stop": -1}
    yield Ragged.windows, {"self": batch, "size": 2, "step": 1}
    yield Ragged.row_dropout, {"self": batch, "p": 0.5}
    yield padless.group, {"frame": {"a": [2, 1], "b": [3, 4]}, "by": "a", "order_by": "b"}
    yield Ragged.positions, {"self": batch}
    yield Ragged.row_ids, {"self": batch}
    yield named(
        "group",
        lambda keys, times, items: padless.group({"a": keys, "b": times, "c": items}, "a", "b"),
        keys=ids(),
        times=floats(6).detach(),
        items=floats(6, 2).detach(),
    )

    def batches(epoch, **options):
        sampler = padless.TokenBatchSampler(**options)
        sampler.set_epoch(epoch)
        return [torch.tensor(rows) for rows in sampler]

    given = {"lengths": lengths, "max_tokens": 4, "shuffle": True, "seed": 0}
    yield named("TokenBatchSampler", batches, **given, num_replicas=2, rank=1, epoch=1)
    yield padless.collate, {"samples": [{"a": ids(), "b": 1}, {"a": ids()[:2], "b": 0}]}


def along_row_calls():
    def along(name, **options):
        return named(name, lambda self, **given: getattr(self, name)(**given), self=x, **options)

    x = ragged(floats(6, 2))
    for name in ("softmax", "log_softmax", "argsort"):
        yield along(name, dim=1)
    for name in ("logsumexp", "mean", "max", "any"):
        yield along(name, dim=1, keepdim=False)
    yield along("cumsum", dim=1, dtype=torch.float32)
    yield along("sum", dim=1, dtype=torch.float32)
    yield along("flip", dims=[1])
    yield along("diff", n=1, dim=1, prepend=floats(3, 1, 2))
    yield along("sort", dim=1, descending=True)
    yield along("topk", k=2, dim=1, largest=False)
    yield along("gather", dim=1, index=torch.zeros(3, 2, 2, dtype=torch.int64))
    yield named("cat", lambda a, b: torch.cat([a, b], 1), a=x, b=ragged(floats(6, 2)))
    yield named("__getitem__", lambda table, ids: table[ids], table=floats(5, 4), ids=ragged(ids()))


def op_calls():
    given = {"ids": ragged(ids()), "weight": floats(5, 4), "padding_idx": 0, "sparse": False}
    yield with_arguments(padless.embedding, **given)
    given |= {"weights": floats(6), "max_norm": 1.0, "mode": "mean"}
    yield padless.embedding_bag, given
    yield padless.embedding_bag, {"ids": ids().view(2, 3), "weight": floats(5, 4), "mode": "max"}
    tables = [floats(5, 4), floats(7, 3)]
    yield padless.embedding_bags, {"ids": [ragged(ids()), ragged(ids())], "tables": tables}
    yield padless.pool, {"x": ragged(floats(6, 4)), "mode": "sqrtn", "weights": floats(6)}
    yield padless.pool, {"x": Ragged(ragged(floats(6, 4)), [0, 0, 3]), "mode": "max", "empty": 1.0}
    yield padless.dropout_add, {"x": floats(6, 4), "y": floats(6, 4), "p": 0.5, "training": True}
    yield padless.dropout_add, {"x": ragged(floats(6, 4)), "y": ragged(floats(6, 4))}
    given = {"x": ragged(floats(6, 4)), "weight": floats(5, 4), "bias": floats(5)}
    given |= {"targets": ragged(ids()), "ignore_index": 0, "label_smoothing": 0.1}
    yield padless.linear_cross_entropy, given | {"reduction": "none"}
    given |= {"x": floats(6, 4), "targets": ids(), "negatives": ids()[:4], "log_q": floats(5)}
    yield with_arguments(padless.linear_cross_entropy, **given)
    given |= {"x": floats(3, 4), "k": 3, "exclude": ragged(ids())}
    yield with_arguments(padless.linear_topk, **given)
    given = {name: ragged(floats(6, 2, 4)) for name in "qkv"} | {"causal": True, "window": 2}
    yield padless.attention, given | {"relative_bias": floats(2, 2), "activation": "softmax"}
    yield padless.attention, given | {"q": floats(3, 4, 4), "dropout_p": 0.5}
    yield (
        padless.attention,
        given
        | {
            "k": ragged(floats(6, 1, 4)),
            "v": ragged(floats(6, 1, 3)),
            "scale": 0.5,
            "activation": "silu",
        },
    )
    given = {"init": floats(3, 4), "xs": ragged(floats(6, 4)), "reverse": True}
    yield padless.scan, {"step": lambda h, x: (h, x), **given}

    weight = floats(4, 4)

    def gated(h, c, x, gate):
        def step(state, item):
            c = state[1] + item[1] * (state[0] @ weight + item[0]).tanh()
            return (c.sigmoid(), c), c

        return padless.scan(step, (h, c), (x, gate))

    given = {"h": floats(3, 4), "c": floats(3, 4)}
    yield named("scan", gated, **given, x=ragged(floats(6, 4)), gate=ragged(floats(6, 1)))
    yield padless.accelerate, {"model": torch.nn.Identity()}
    yield padless.undo_accelerate, {"model": torch.nn.Identity()}
    yield padless.freeze, {"model": torch.nn.Identity(), "dtype": torch.int8}
    yield padless.backend, {"device": "meta"}


def module_call(kind, options, **arguments):
    def call(weight, **given):
        module = kind(**{name: given.pop(name) for name in options})
        if name := next((name for name, _ in module.named_parameters()), None):
            module._parameters[name] = weight
        with torch.no_grad():
            inferred = module(**given)
        return inferred, module(**given)

    call.__name__ = kind.__name__
    return call, {"weight": next(kind(**options).parameters(), None), **options, **arguments}


def module_calls():
    sizes = {"input_size": 4, "hidden_size": 5}
    h, c, flags = floats(1, 3, 5), floats(1, 3, 5), ids() == 1
    options = sizes | {"cell_clip": 2.0, "forget_bias": 1.0, "recurrent_dropout": 0.0}
    yield module_call(nn.LSTM, options, input=ragged(floats(6, 4)), hx=(h, c), resets=flags)
    yield module_call(nn.LSTM, sizes, input=floats(2, 3, 4), hx=(h, c))
    yield module_call(nn.GRU, sizes, input=packed(), hx=h)
    yield module_call(nn.GRU, sizes, input=floats(4, 3, 4), lengths=torch.tensor(LENGTHS))
    yield module_call(nn.RNN, sizes, input=ragged(floats(6, 4)), hx=h)
    yield module_call(nn.RNN, sizes | {"nonlinearity": "relu"}, input=packed(), resets=flags)
    yield module_call(nn.LSTM, sizes | {"proj_size": 2}, input=ragged(floats(6, 4)))
    yield module_call(nn.RNNCell, sizes, input=floats(3, 4), hx=h[0])
    yield module_call(nn.LSTMCell, sizes, input=floats(3, 4), hx=(h[0], c[0]))
    yield module_call(nn.GRUCell, sizes, input=floats(3, 4), hx=h[0])
    table = {"num_embeddings": 5, "embedding_dim": 4, "padding_idx": 0}
    yield module_call(nn.Embedding, table, input=ids())
    bags = {"input": ids(), "offsets": torch.tensor([0, 3, 4]), "per_sample_weights": floats(6)}
    yield module_call(nn.EmbeddingBag, table | {"mode": "sum"}, **bags)
    yield module_call(nn.Pool, {"mode": "last"}, x=ragged(floats(6, 4)))
    yield module_call(nn.DropoutAdd, {"p": 0.5}, x=floats(3), y=floats(3))


def attention_calls():
    def calls(module, *arguments):
        def call(**given):
            return module(**given)

        call.__name__ = type(module).__name__
        return [(call, given) for given in arguments]

    x, padded, lengths = ragged(floats(6, 4)), floats(3, 3, 4), torch.tensor(LENGTHS)
    given = {"query": floats(2, 3, 4), "key": x, "value": x, "need_weights": False}
    weighed = dict.fromkeys(["query", "key", "value"], padded)
    weighed |= {"attn_mask": floats(3, 3), "is_causal": False, "lengths": lengths}
    yield from calls(nn.MultiheadAttention(4, 2), given, weighed)
    layer = nn.TransformerEncoderLayer(4, 2, 3, dropout=0.0)
    yield from calls(layer, {"src": x, "src_mask": floats(3, 3)}, {"src": x, "is_causal": True})
    masked = {"src": padded, "src_key_padding_mask": torch.arange(3) >= lengths[:, None]}
    yield from calls(nn.TransformerEncoder(layer, 1), {"src": padded, "lengths": lengths}, masked)


def frozen_calls():
    def call(layer, dtype, **arguments):
        served = padless.freeze(layer, dtype)
        given = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        function, given = named(type(layer).__name__, lambda **given: served(**given), **given)
        # Only the kernels round a recurrent layer's activations to int8 too.
        function.rounds = dtype is torch.int8 and hasattr(layer, "hidden_size")
        return function, given

    h, c, lengths = floats(1, 3, 5), floats(1, 3, 5), torch.tensor(LENGTHS)
    bags = {"input": ids(), "offsets": torch.tensor([0, 3, 4]), "per_sample_weights": floats(6)}
    for dtype in (None, torch.int8):
        yield call(nn.LSTM(4, 5), dtype, input=ragged(floats(6, 4)), hx=(h, c))
        yield call(nn.GRU(4, 5), dtype, input=floats(4, 3, 4), hx=h, lengths=lengths)
        yield call(nn.GRU(4, 5), dtype, input=packed())
        yield call(nn.LSTMCell(4, 5), dtype, input=floats(3, 4), hx=(h[0], c[0]))
        yield call(nn.Embedding(5, 4), dtype, input=ragged(ids()))
        yield call(nn.EmbeddingBag(5, 4, mode="sum"), dtype, **bags)
        yield call(
            nn.TransformerEncoderLayer(4, 2, 3), dtype, src=ragged(floats(6, 4)), is_causal=True
        )

    table = padless.freeze(nn.Embedding(5, 4), torch.int8).weight
    given = {"x": torch.randn(3, 4), "k": 3, "bias": torch.randn(5), "exclude": ragged(ids())}
    yield named("linear_topk", lambda **given: padless.linear_topk(weight=table, **given), **given)


def optimizer_call(kind, **options):
    def call(table, rows, values, state, **options):
        table = torch.nn.Parameter(table.detach().clone())
        optimizer = kind([table], **options)
        for _ in range(2):
            shape = table.shape
            table.grad = torch.sparse_coo_tensor(rows, values, shape, check_invariants=False)
            optimizer.step()
            if kind is optim.Adam:
                optimizer.state[table]["exp_avg"] = state.detach().clone()
        return table.detach()

    call.__name__ = kind.__name__
    given = {"table": floats(5, 4), "rows": torch.tensor([[0, 3]]), "values": torch.randn(2, 4)}
    return call, given | {"state": torch.zeros(5, 4), "lr": 0.1} | options


def optimizer_calls():
    for kind in (optim.SGD, optim.Adagrad, optim.RowwiseAdagrad, optim.Adam, optim.AdamW):
        yield optimizer_call(kind)
    options = {"learning_rate_power": -0.5, "initial_accumulator_value": 0.1, "beta": 0.1}
    yield optimizer_call(optim.Ftrl, **options, l1_regularization_strength=0.01)

    def clip_grad_norm_(grad, max_norm, norm_type):
        parameter = torch.zeros_like(grad, requires_grad=True)
        parameter.grad = grad.detach().clone()
        return optim.clip_grad_norm_([parameter], max_norm, norm_type), parameter.grad

    yield clip_grad_norm_, {"grad": floats(5, 4), "max_norm": 1.0, "norm_type": 2.0}

    def clip_grad_value_(grad, clip_value):
        parameter = torch.zeros_like(grad, requires_grad=True)
        parameter.grad = grad.detach().clone()
        optim.clip_grad_value_([parameter], clip_value)
        return parameter.grad

    yield clip_grad_value_, {"grad": floats(5, 4), "clip_value": 0.5}


def column_call(function, feature, **given):
    """Makes a column, and runs a layer of it on `feature`."""

    def call(feature, **arguments):
        made = function(**arguments)
        made = made if isinstance(made, list) else [made]
        if not isinstance(made[0], columns.DenseColumn | columns.SequenceNumericColumn):
            made = [columns.embedding_column(made[0], 2)]
        sequence = function.__name__.startswith("sequence")
        layer = (columns.SequenceFeatures if sequence else columns.DenseFeatures)(made)
        return layer({"a": feature, "b": ragged(ids().float())})

    call.__name__ = function.__name__
    return call, with_arguments(function, **given)[1] | {"feature": feature}


def column_calls():
    identity = columns.categorical_column_with_identity("a", 5)
    given = {"key": "a", "hash_bucket_size": 7, "num_buckets": 5, "num_oov_buckets": 1}
    given |= {"vocabulary_list": [3, 1], "categorical_column": identity, "dimension": 2}
    given |= {"vocabulary_file": os.path.join(os.path.dirname(__file__), "vocabulary.txt")}
    given |= {"keys": ["a", identity], "categorical_columns": [identity], "max_norm": 1.0}
    given |= {"source_column": columns.numeric_column("a"), "boundaries": [0.0, 1.0]}
    given |= {"weight_feature_key": "b", "shape": (1,)}
    for name in columns.__all__:
        if name.islower() and name not in ("ancestry", "build_vocabulary"):
            plain = name in ("numeric_column", "bucketized_column")
            dtype = {"dtype": torch.int64} if "_with_" in name else {}
            feature = torch.randn(3) if plain else ragged(ids())
            yield column_call(getattr(columns, name), feature, **given, **dtype)
    yield columns.build_vocabulary, {"values": ragged(ids()), "min_count": 1, "max_size": 3}


def compat_calls():
    rows, lengths, padded = floats(6, 4).split(LENGTHS), torch.tensor(LENGTHS), floats(3, 3, 4)
    given = {"sequences": list(rows), "input": padded, "padded_sequences": padded}
    given |= {"sequence": packed(), "packed_sequences": packed(), "lengths": lengths}
    for name in filter(str.islower, pytorch.__all__):
        yield with_arguments(getattr(pytorch, name), **given, enforce_sorted=False, total_length=4)

    table = {"size": [5, 4], "param_attr": floats(5, 4), "padding_idx": 0}
    yield paddle.fused_embedding_seq_pool, {"input": ragged(ids()[:, None]), **table}
    yield paddle.sequence_pool, {"input": ragged(floats(6, 4)), "pool_type": "max"}
    yield paddle.create_lod_tensor, {"data": floats(6, 4), "recursive_seq_lens": [LENGTHS]}
    yield paddle.fused_dropout_add, {"x": floats(3), "y": floats(3), "p": 0.5}

    for name in tensorflow.__all__:
        steps = (2,) if name.startswith("block") else ()
        per_step = ["i", "cs", "f", "o", "ci", "co", "h", "cs_grad", "h_grad", "r", "u", "c", "d_h"]
        shapes = dict.fromkeys(per_step, (*steps, 3, 5)) | {"x": (*steps, 3, 4)}
        shapes |= {"cs_prev": (3, 5), "h_prev": (3, 5), "w": (9, 20), "b": (20,), "b_ru": (10,)}
        shapes |= {"w_ru": (9, 10), "w_c": (9, 5)}
        shapes |= dict.fromkeys(["wci", "wcf", "wco", "b_c"], (5,))
        if name.islower() and "block" in name:
            given = {key: floats(*shape) for key, shape in shapes.items()}
            function = getattr(tensorflow, name)
            yield with_arguments(function, **given, seq_len_max=2, use_peephole=True)
    for function in (tensorflow.lstm_from_keras, tensorflow.gru_from_keras):
        gates = 20 if function is tensorflow.lstm_from_keras else 15
        yield function, {"layer": [floats(4, gates), floats(5, gates), floats(gates)]}
    given = {"embedding_weights": floats(5, 4), "default_id": 0, "sparse_ids": ragged(ids())}
    yield tensorflow.safe_embedding_lookup_sparse, given | {"sparse_weights": ragged(floats(6))}


def table_calls():
    def trained(layer, cluster, ids, **given):
        for _ in range(2):
            rows = layer(ids, **given)
            (rows.flat_values if isinstance(rows, Ragged) else rows).sum().backward()
            cluster.step()
        return layer.eval()(ids, **given)

    def embedding(ids, **options):
        cluster = Cluster.local(2)
        return trained(cluster.embedding("a", 4, **options), cluster, ids)

    policies = {"admit_after": 2, "ttl": 2, "capacity": 3, "max_candidates": 4}
    yield named("Cluster.embedding", embedding, ids=ids(), **policies, initializer="ones")

    def embedding_bag(ids, weights, **options):
        cluster = Cluster.local(2)
        layer = cluster.embedding_bag("a", 4, "sum", optimizer="ftrl", **options)
        return trained(layer, cluster, ids, weights=weights)

    given = {"ids": ragged(ids()), "weights": torch.rand(6), "lr": 0.1, "beta": 0.1}
    yield named("Cluster.embedding_bag", embedding_bag, **given)

    def write(ids, rows, deleted):
        table = Cluster.local(2).embedding("a", 4, capacity=3).table
        table.write(ids, rows)
        table.delete(deleted)
        return table.read(ids)

    given = {"ids": torch.arange(6), "rows": torch.randn(6, 4), "deleted": ids()[:2]}
    yield named("ShardedTable", write, **given)

    def compatible(input, **options):
        layer, cluster = elasticdl.Embedding(**options), Cluster.local()
        return trained(shard_embeddings(layer, cluster), cluster, input)

    given = {
        "output_dim": 4,
        "input_dim": 5,
        "mask_zero": True,
        "input_length": 3,
        "embeddings_initializer": "ones",
    }
    yield named("elasticdl.Embedding", compatible, input=ids().view(2, 3), **given, combiner="sum")


def public_calls():
    groups = [ragged_calls, along_row_calls, op_calls, module_calls, attention_calls]
    groups += [optimizer_calls, column_calls, compat_calls, table_calls, frozen_calls]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return [call for group in groups for call in group()]
