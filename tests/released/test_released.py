"""What a release stored still opens and gives its results, and calls written for it still bind."""

import functools
import inspect
import io
import json
import pkgutil
import re
import zipfile

import pytest
import torch
from released import record
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import padless
from padless import Ragged
from padless import columns as fc
from padless.compat import paddle

INTERFACES = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(record.HERE.glob("*/interface.json"))
}
each_release = pytest.mark.parametrize("version", INTERFACES)


@functools.cache
def fixtures(version, kind):
    with zipfile.ZipFile(record.HERE / version / f"{kind}.zip") as file:
        return torch.load(io.BytesIO(file.read("fixtures.pt")))


def each(kind):
    found = {f"{v}-{name}": case for v in INTERFACES for name, case in fixtures(v, kind).items()}
    return pytest.mark.parametrize("case", found.values(), ids=found)


def as_file(tensor):
    return io.BytesIO(tensor.numpy().tobytes())


def load(tensor, weights_only=False):
    return torch.load(as_file(tensor), weights_only=weights_only)


@each("models")
def test_a_pickled_model_gives_its_results_and_goes_on_training(case):
    model, (args, kwargs) = load(case["pickle"]), load(case["call"])
    assert_close(record.observe_model(model, args, kwargs), case["expected"])

    # It is a whole model of today: it prints, takes its old state dict, and can be stored again.
    repr(model)
    model.load_state_dict(load(case["state_dict"], weights_only=True))
    model.zero_grad()
    again = load(record.as_bytes(model))
    assert_close(record.observe_model(again, args, kwargs), case["expected"])
    with_dropout = record.observe_model(again.train(), args, kwargs)
    assert all(result.isfinite().all() for result in with_dropout)


@each("optimizers")
def test_a_pickled_optimizer_takes_the_same_next_steps(case):
    model, optimizer = load(case["pickle"])
    assert_close(record.observe_optimizer(model, optimizer), case["expected"])
    assert (model[0].weight.grad is None) == case["step_in_backward"]


@each("optimizers")
def test_an_optimizers_state_dict_gives_the_same_next_steps(case):
    model = record.small_model()
    cls = getattr(padless.optim, case["class"])
    optimizer = cls(model.parameters(), step_in_backward=case["step_in_backward"])
    weights, state = load(case["state_dict"], weights_only=True)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_close(record.observe_optimizer(model, optimizer), case["expected"])


@each_release
def test_raggeds_load_as_weights(version):
    one, two = (load(fixtures(version, "data")[key], True) for key in ("one_level", "two_levels"))
    assert isinstance(one, Ragged)
    assert (one * 2).tolist() == [[3.0, 5.0], [], [7.0]]
    assert two.tolist() == [[[1, 2], []], [], [[3]]]
    assert two.values.lengths.tolist() == [2, 0, 1]


@each_release
def test_an_encoded_batch_fits_old_and_new_layers(version):
    data = fixtures(version, "data")
    encoded, old = load(data["encoded"], weights_only=True), load(data["layers"])
    rebuilt = [type(layer).from_state_dict(layer.state_dict()) for layer in old]
    for layers in (old, rebuilt):
        assert_close(record.floats([layer(encoded) for layer in layers]), data["features"])

    dense, sequence = load(data["encoders"])
    today = dense(record.FRAME) | sequence(record.FRAME)
    assert list(today) == list(encoded)
    assert_close(pytree.tree_leaves(today), pytree.tree_leaves(encoded))


@each_release
def test_a_layer_is_rebuilt_from_its_state_dict(version):
    case = fixtures(version, "models")["dense_features"]
    layer = fc.DenseFeatures.from_state_dict(load(case["state_dict"], weights_only=True))
    assert_close(record.observe_model(layer, (record.FRAME,), {}), case["expected"])


@each_release
def test_a_pickled_scope_keeps_its_tables(version):
    data = fixtures(version, "data")
    scope, bags = load(data["scope"])
    with paddle.scope_guard(scope):
        pooled = paddle.fused_embedding_seq_pool(bags, [6, 3], param_attr="words")
    assert_close(pooled, data["pooled"])


@each("programs")
def test_an_exported_program_gives_its_results_and_trains(case):
    program = torch.export.load(as_file(case["program"])).module()
    assert_close(record.observe_model(program, load(case["call"]), {}), case["expected"])


@each_release
def test_every_op_resolves_and_is_in_a_stored_program(version):
    stored = b"".join(as_file(c["program"]).read() for c in fixtures(version, "programs").values())
    for schema in INTERFACES[version]["schemas"]:
        name = re.match(r"padless::(\w+)", schema)[1]
        assert getattr(torch.ops.padless, name).default
        # No public call exports a lookup's gradient.
        assert f"torch.ops.padless.{name}.default".encode() in stored or name == "lookup_backward"


def broken_calls(old, function):
    """Why a call that fits the signature `old` might not fit `function`, or mean something else."""
    new = dict(inspect.signature(function).parameters)
    new.pop("self", None)
    kinds = {parameter.kind.name for parameter in new.values()}
    for position, (name, kind, default) in enumerate(record.parameters_of(old)):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                yield f"*{name} is gone"
        elif name not in new:
            yield f"{name} is gone"
        elif new[name].kind.name not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is now {new[name].kind.description}"
        elif kind != "KEYWORD_ONLY" and list(new).index(name) != position:
            yield f"{name} has moved"
        elif default is not None and default != shown(new[name].default):
            yield f"the default of {name} was {default}"
    known = {name for name, _, _ in record.parameters_of(old)}
    for name, parameter in new.items():
        optional = parameter.default is not parameter.empty or "VAR_" in parameter.kind.name
        if name not in known and not optional:
            yield f"{name} is new and has no default"


def shown(value):
    return value.__name__ if isinstance(value, type) else repr(value)


@each_release
def test_every_public_call_still_binds(version):
    broken = {}
    for name, signature in INTERFACES[version]["signatures"].items():
        value = pkgutil.resolve_name(name)
        if signature and (reasons := list(broken_calls(signature, value))):
            broken[name] = reasons
    assert not broken


@pytest.mark.parametrize(
    ("today", "reason"),
    [
        (lambda a, b=1, d=0, c=2, *, e=0: None, None),
        (lambda a, b=1: None, "c is gone"),
        (lambda a, d=0, b=1, *, c=2: None, "b has moved"),
        (lambda a, *, b=1, c=2: None, "b is now keyword-only"),
        (lambda a, b=3, *, c=2: None, "the default of b was 1"),
        (lambda a, b, *, c=2: None, "the default of b was 1"),
        (lambda a, b=1, *, c=2, d: None, "d is new and has no default"),
    ],
)
def test_a_signature_may_grow_but_not_change(today, reason):
    assert next(broken_calls("(a, b=1, *, c=2)", today), None) == reason


def contents(data):
    """`data`, and every member of the archives within it."""
    yield data
    if data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                yield from contents(archive.read(name))


@each_release
def test_no_fixture_names_a_path(version):
    for path in (record.HERE / version).iterdir():
        for data in contents(path.read_bytes()):
            assert not re.findall(rb"/[\w.-]{3,}/[\w./-]+\.(?:py|txt)|site-packages", data), path
