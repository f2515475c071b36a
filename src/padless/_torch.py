"""Every private name of torch that padless uses, so that a new release can break only this file.

`tests/test_torch_names.py` checks that each still exists and does what we rely on. If one is
missing, a slower public way takes its place. Where there is none, using it raises an error, and
importing padless does not.
"""

import contextlib
import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

# Each name that was looked for, and whether this release of torch has it.
FOUND: dict[str, bool] = {}


def _find(module: str, name: str, fallback: Any = None) -> Any:
    path = f"{module}.{name}"
    try:
        found = operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        FOUND[path] = False
        return functools.partial(_missing, path) if fallback is None else fallback
    FOUND[path] = True
    return found


def _missing(path: str, *args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        f"padless needs {path} for this, which torch {torch.__version__} no longer has. Upgrade "
        "padless, or use an earlier torch."
    )


def _owner(module: str, name: str, stand_in: object) -> Any:
    """The module that holds the variable `name`, which has to be read anew each time."""
    _find(module, name)
    found = FOUND[f"{module}.{name}"]
    return importlib.import_module(module) if found else SimpleNamespace(**{name: stand_in})


def _assume_true(*args: object) -> bool:
    """For a question to which yes is always safe, and leads to a slower route."""
    return True


# Who is watching or transforming a call.

functorch_active = _find("torch._C", "_are_functorch_transforms_active", _assume_true)
is_legacy_batched = _find("torch._C", "_functorch.is_legacy_batchedtensor", _assume_true)
dispatch_modes = _find("torch._C", "_len_torch_dispatch_stack", _assume_true)
any_autocast = _find("torch._C", "_is_any_autocast_enabled", _assume_true)
jit_tracing = _find("torch._C", "_is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
_forward_ad = _owner("torch.autograd.forward_ad", "_current_level", 0)
_profiler = _owner("torch.autograd.profiler", "_is_profiler_enabled", True)


def transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return functorch_active() or _forward_ad._current_level >= 0


def observed() -> bool:
    """Whether a dispatch mode or the profiler is looking at each op."""
    return dispatch_modes() > 0 or _profiler._is_profiler_enabled


def intercepted() -> bool:
    """Whether ops are being `transformed`, `observed` or recorded by `torch.jit.trace`."""
    return bool(
        functorch_active()
        or dispatch_modes()
        or jit_tracing()
        or _profiler._is_profiler_enabled
        or _forward_ad._current_level >= 0
    )


_dispatch_stack = _find("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack", list)


def flop_registries() -> list[dict[Any, Any]]:
    """The formulas of each active `FlopCounterMode`. Importing that would import Triton."""
    counters = [getattr(mode, "counter", None) for mode in _dispatch_stack()]
    return [each.flop_registry for each in counters if hasattr(each, "flop_registry")]  # type: ignore[union-attr]


_no_dispatch_modes = _find("torch.utils._python_dispatch", "_disable_current_modes")
_no_function_modes = _find("torch._C", "DisableTorchFunction")


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Within it tensors are real, and no tracer or mode sees what is done with them."""
    with _no_function_modes(), _no_dispatch_modes():
        yield


# The compiler and the exporter.


def _check_now(condition: bool) -> None:
    if not condition:
        raise RuntimeError("padless: a size that depends on the data is out of range.")


check = _find("torch", "_check", _check_now)
assert_async = _find("torch", "_assert_async", lambda condition, _: check(condition.item()))
disable_dynamo = _find("torch._compile", "_disable_dynamo", torch.compiler.disable)
FunctionalTensorMode = _find("torch._subclasses.functional_tensor", "FunctionalTensorMode", False)
_frames = _find("torch._C", "_dynamo.eval_frame", False)


def constant_result(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_result
def compiler_saves_nothing() -> bool:
    """Whether a compiled backward pass recomputes everything, random draws included."""
    config = sys.modules.get("torch._functorch.config")
    return getattr(config, "activation_memory_budget", 1) == 0


def assume_general(size: Any) -> int:
    """Have torch.export trace a size that depends on data as it does any other: as if above 1.

    Unlike `check`, this puts no assertion in the graph, which still runs on sizes 0 and 1.
    """
    if isinstance(size, torch.SymInt):
        with contextlib.suppress(AttributeError):  # the export then fails where it needs this
            known = size.node.shape_env
            for special in (0, 1):
                differs: Any = size != special
                known.axioms.update(dict(known.get_implications(differs.node.expr)))
    return size


def only_inlined(function: F) -> F:
    """Keep torch.compile from starting a graph at `function`. It may still trace through it."""
    with contextlib.suppress(AttributeError):
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


_register_pytree = _find("torch.utils._pytree", "register_pytree_node", lambda *_, **__: None)
_AttributeKey = _find("torch.utils._pytree", "GetAttrKey")


def register_pytree(kind: type, name: str, fields: tuple[str, ...], build: Any) -> None:
    """Have torch see a `kind` as its `fields`. Exported programs store the `name`."""

    def with_keys(node: object) -> tuple[list[tuple[Any, Any]], None]:
        return [(_AttributeKey(field), getattr(node, field)) for field in fields], None

    _register_pytree(
        kind,
        lambda node: ([getattr(node, field) for field in fields], None),
        lambda children, _: build(*children),
        serialized_type_name=name,
        flatten_with_keys_fn=with_keys,
    )


# The autograd engine.

queue_callback = _find("torch.autograd", "Variable._execution_engine.queue_callback")
current_graph_task = _find("torch._C", "_current_graph_task_id")
current_node = _find("torch._C", "_current_autograd_node")
will_execute_node = _find("torch._C", "_will_engine_execute_node")


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less the 4 us that it spends preparing for `torch.func`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def gradient_hooks(tensor: Tensor) -> Iterable[Any]:
    return (tensor._backward_hooks or {}).values()


def post_accumulate_hooks(tensor: Tensor) -> Iterable[Any]:
    return (tensor._post_accumulate_grad_hooks or {}).values()


def remove_post_accumulate_hook(tensor: Tensor, hook: object) -> None:
    hooks = tensor._post_accumulate_grad_hooks or {}
    for key in [key for key, each in hooks.items() if each is hook]:
        del hooks[key]


_global_step_hooks = _find("torch.optim.optimizer", "_global_optimizer_pre_hooks", True)


def has_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(_global_step_hooks or getattr(optimizer, "_optimizer_step_pre_hooks", True))


_active_ddp = _find("torch.nn.parallel", "DistributedDataParallel._get_active_ddp_module")


def ddp_parameters() -> Iterable[Tensor]:
    """The parameters that DistributedDataParallel keeps in step, while its forward runs."""
    wrapper = _active_ddp()
    return () if wrapper is None else wrapper._module_parameters


# Tensors.

version = operator.attrgetter("_version")  # the count of writes in place
no_subclass_functions = _find("torch._C", "DisableTorchFunctionSubclass")
from_dlpack = _find("torch._C", "_from_dlpack", torch.utils.dlpack.from_dlpack)
# A view of a new tensor that autograd does not know for one, so it can be detached in place.
unsafe_view = _find("torch", "ops.aten._unsafe_view.default", lambda x, size: x.view(size).clone())
make_subclass = _find("torch", "Tensor._make_subclass", lambda kind, data: data.as_subclass(kind))
has_bfloat16_products = _find("torch.cpu", "_is_avx512_bf16_supported", lambda: False)
_precision = _find("torch._C", "_get_fp32_precision_getter", False)


def rnn_precision() -> str:
    """`torch.backends.cudnn.rnn.fp32_precision`, in a tenth of the time."""
    switches: Any = torch.backends.cudnn
    return _precision("cuda", "rnn") if _precision else switches.rnn.fp32_precision


foreach_zero_ = _find("torch", "_foreach_zero_", lambda tensors: [t.zero_() for t in tensors])
foreach_mul_ = _find("torch", "_foreach_mul_", lambda tensors, x: [t.mul_(x) for t in tensors])

# A sparse tensor's entries as they are stored, whether or not it is coalesced.
sparse_indices = _find("torch", "Tensor._indices", lambda x: x.coalesce().indices())
sparse_values = _find("torch", "Tensor._values", lambda x: x.coalesce().values())
sparse_count = _find("torch", "Tensor._nnz", lambda x: sparse_values(x).shape[0])
set_coalesced = _find("torch", "Tensor._coalesced_", lambda x, coalesced: x)
_new_sparse = _find("torch", "ops.aten._sparse_coo_tensor_with_dims_and_tensors.default", False)
# Whether `torch.sparse_coo_tensor` is known not to warn that its checks are off.
_QUIET_SPARSE = torch.__version__ >= "2.13"


def _is_eager(x: Tensor) -> bool:
    return type(x) is Tensor and not (torch.compiler.is_compiling() or intercepted())


def sparse_rows(
    rows: Tensor, values: Tensor, shape: Iterable[int], coalesced: bool = True
) -> Tensor:
    """A sparse tensor of `rows`, which are not checked. Coalesced rows are distinct and ascend."""
    indices, size = rows.unsqueeze(0), list(shape)
    # The public function takes a third of the time, but no tracer can follow it.
    if _new_sparse is False or (_QUIET_SPARSE and _is_eager(values)):
        options: Any = {"check_invariants": False, "is_coalesced": coalesced}
        return torch.sparse_coo_tensor(indices, values, size, device=values.device, **options)
    kind = {"dtype": values.dtype, "layout": torch.sparse_coo, "device": values.device}
    return _new_sparse(1, len(size) - 1, size, indices, values, **kind, is_coalesced=coalesced)


# For a subclass of Tensor that has no storage of its own.

make_wrapper = _find("torch", "Tensor._make_wrapper_subclass")
no_torch_function = _find("torch._C", "_disabled_torch_function_impl", Tensor.__torch_function__)
to_copy = _find("torch", "ops.aten._to_copy.default")
embedding_bag_ops = [
    _find("torch", f"ops.aten.{name}.default")
    for name in ("_embedding_bag", "_embedding_bag_forward_only")
]


def written(op: Any, args: Iterable[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    """The arguments that an op of the dispatcher writes to, with lists taken apart."""
    if not op._schema.is_mutable:
        return
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | dict(kwargs)
    for each in declared:
        if each.is_write:
            value = given.get(each.name)
            yield from value if isinstance(value, list | tuple) else [value]


def ragged_dim(nested: Tensor) -> int:
    """The ragged dimension of a jagged tensor, whose size alone is symbolic."""
    found = getattr(nested, "_ragged_idx", None)
    return found or [isinstance(size, torch.SymInt) for size in nested.shape].index(True)


# Modules.


def own_parameters(module: torch.nn.Module) -> Mapping[str, Any]:
    """The module's parameters by name, at a tenth of the cost of `getattr`."""
    try:
        return module._parameters
    except AttributeError:
        return dict(module.named_parameters(recurse=False, remove_duplicate=False))


_any_global_hook = _find("torch.nn.modules.module", "_has_any_global_hook", _assume_true)


def only_runs_forward(module: torch.nn.Module) -> bool:
    """Whether a call of the module would run its class's `forward`, and nothing else."""
    try:
        return not (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or module._compiled_call_impl
            or "forward" in module.__dict__
            or _any_global_hook()
        )
    except AttributeError:
        return False


def give_forward_hooks(module: torch.nn.Module, heir: torch.nn.Module) -> None:
    for name, hooks in vars(module).items():
        if name.startswith(("_forward_hooks", "_forward_pre_hooks")):
            vars(heir)[name].update(hooks)


def drop_weight_norm_hook(module: torch.nn.Module) -> None:
    """The parametrization leaves a hook for old state dicts, which cannot be pickled."""
    hooks = getattr(module, "_load_state_dict_pre_hooks", {})
    for key, each in list(hooks.items()):
        if getattr(getattr(each, "hook", each), "__name__", None) == "_weight_norm_compat_hook":
            del hooks[key]


def uncompiled(value: Any) -> Any:
    """The module or function that `torch.compile` made `value` of, or else `value`."""
    if isinstance(value, torch.nn.Module):
        return own_modules(value).get("_orig_mod", value)
    return getattr(value, "_torchdynamo_orig_callable", value)


# Process groups.


def group_timeout(group: Any) -> timedelta:
    """The timeout that a process group was made with, or else torch's default."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return torch.distributed.constants.default_pg_timeout


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    """The module's children by name, as the dict that gives their order."""
    try:
        return module._modules
    except AttributeError:
        return dict(module.named_children())


def with_buffers(state: dict[str, Any], buffers: Mapping[str, Tensor]) -> dict[str, Any]:
    """What a module's `__getstate__` gave, with these buffers in place of its own."""
    return state | {"_buffers": {**state["_buffers"], **buffers}}


def drop_flat_weights(layer: torch.nn.RNNBase, names: Iterable[str]) -> None:
    """Have torch's recurrent layer let go of weights that are no longer its parameters."""
    layer._flat_weights_names = [name for name in layer._flat_weights_names if name not in names]
    layer._init_flat_weights()


def as_torch_layer(layer: torch.nn.RNNBase, kind: type) -> Any:
    """A stand-in for one call of `kind.forward`, with the weights that `layer` computes."""
    stand_in: Any = object.__new__(kind)
    weights = [weight for each in layer.all_weights for weight in each]
    vars(stand_in).update(vars(layer), _flat_weights=weights)
    vars(stand_in).update(_flat_weights_names=[], _flat_weight_refs=[])
    return stand_in


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """The module's buffers by name, as the dict that loaders assign to."""
    try:
        return module._buffers
    except AttributeError:
        return dict(module.named_buffers(recurse=False))
