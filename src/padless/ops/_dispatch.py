"""How a call reaches a kernel.

Going through torch's dispatcher costs about 30 us a call, so eager code calls kernels directly.
Whatever watches or records a call (torch.compile, export, the profiler, a dispatch mode) cannot see
inside a kernel, and gets the same function as a registered op, `torch.ops.padless.<name>`.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

import padless.ops._onnx  # noqa: F401
from padless._backend import backend_for, backend_of
from padless._core.late_errors import raise_deferred
from padless._core.onnx import exporting

P = ParamSpec("P")
R = TypeVar("R")


def wants_reference(tensor: Tensor) -> bool:
    """Whether an op on `tensor` must run as plain PyTorch, which any transform can see through."""
    # An export to ONNX needs the registered op, and never runs it.
    return (backend_of(tensor) in ("reference", "torch") and not exporting()) or _transformed()


def batched(*grads: Tensor | None) -> bool:
    """Whether a backward pass runs under `vmap` or `is_grads_batched=True`. No kernel can."""
    for grad in grads:
        if grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad):
            return True
    return torch._C._are_functorch_transforms_active()


def kernels(package: str, tensor: Tensor) -> ModuleType:
    """The `_cpu` or `_triton` module of an op's package, whichever serves `tensor`."""
    if tensor.is_cpu and backend_for("cpu") != "triton":
        return _load(package, "_cpu")
    raise_deferred()
    return _load(package, "_triton")


def define_op(
    name: str,
    *,
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    mutates: Sequence[str] = (),
    schema: str | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function that launches kernels into an op. Call it with positional arguments only.

    Args:
        name: The op's name under `torch.ops.padless`.
        fake: Takes the same arguments and returns empty results of the right shapes.
        save: `save(ctx, inputs, output)` keeps what `backward` needs.
        backward: `backward(ctx, *grads)` returns a gradient, or None, for each argument.
            Where an argument or the result is a list of tensors, so are its gradients.
        mutates: The arguments that are written in place.
        schema: The op's signature, where the function's annotations do not give it.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        registered = torch.library.custom_op(
            f"padless::{name}", function, mutates_args=mutates, schema=schema
        )
        registered.register_fake(fake)
        direct: Callable[..., R] = function
        if save is not None and backward is not None:
            registered.register_autograd(backward, setup_context=save)
            direct = _differentiable(name, function, save, backward)

        def call(*args: Any) -> R:
            return registered(*args) if _watched() else direct(*args)

        return cast(Callable[P, R], call)

    return decorate


def needs_grad(*args: object) -> bool:
    """Whether autograd will record a call with these arguments."""
    if torch.is_grad_enabled():
        for arg in args:
            if needs_grad(*arg) if type(arg) is list else getattr(arg, "requires_grad", False):
                return True
    return False


def reference_gradients(
    outputs: Sequence[Tensor | None],
    grads: Sequence[Tensor | None],
    inputs: Sequence[object],
    create_graph: bool = True,
) -> list[Tensor | None]:
    """Gradients that can be differentiated again, from `outputs` recomputed by an op's reference.

    An op whose backward kernel has no derivative of its own uses this under `create_graph=True`.
    The `inputs` must be distinct tensors, so pass views of any that the caller may have tied.
    """
    pairs = [(y, g) for y, g in zip(outputs, grads, strict=True) if g is not None and needs_grad(y)]
    wanted = cast(list[Tensor], [x for x in inputs if needs_grad(x)])
    if not pairs:
        return [None] * len(inputs)
    ys, gs = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(ys, wanted, gs, create_graph=create_graph, allow_unused=True))
    return [next(found) if needs_grad(x) else None for x in inputs]


def _differentiable(
    name: str, function: Callable[..., R], save: Callable[..., None], backward: Callable[..., Any]
) -> Callable[..., R]:
    # Autograd does not look inside lists, so their tensors are passed again after the arguments.
    signature = getattr(torch.ops.padless, name).default._schema
    count = len(signature.arguments)
    lists = [i for i, arg in enumerate(signature.arguments) if str(arg.type) == "List[Tensor]"]
    returns_list = [str(result.type) for result in signature.returns] == ["List[Tensor]"]

    def forward(ctx: Any, *args: Any) -> Any:
        args = args[:count]
        output: Any = function(*args)
        save(ctx, args, output)
        if lists:
            ctx.list_sizes = [len(args[i]) for i in lists]
        return tuple(output) if returns_list else output

    def backward_with_lists(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        flat = ctx.needs_input_grad
        nested, start = list(flat[:count]), count
        for i, size in zip(lists, getattr(ctx, "list_sizes", ()), strict=True):
            nested[i], start = list(flat[start : start + size]), start + size
        ctx.needs_input_grad = tuple(nested)
        try:
            found = list(backward(ctx, list(grads)) if returns_list else backward(ctx, *grads))
        finally:
            ctx.needs_input_grad = flat
        for i in lists:
            found += found[i] or [None] * len(nested[i])
            found[i] = None
        return tuple(found)

    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(backward_with_lists if lists or returns_list else backward),
    }
    node: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)

    def call(*args: Any) -> R:
        if not needs_grad(*args):
            return function(*args)
        return node.apply(*args, *[tensor for i in lists for tensor in args[i]])

    return call


def _watched() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
    )


def _transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@functools.cache
def _load(package: str, module: str) -> ModuleType:
    return importlib.import_module(f"{package}.{module}")
