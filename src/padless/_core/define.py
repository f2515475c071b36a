"""`define_op`: what makes a function that launches kernels into an op.

Going through torch's dispatcher costs about 30 us a call, so eager code calls the function itself.
Whatever records or watches a call (torch.compile, export, the profiler, a dispatch mode) cannot see
inside a kernel, and gets it as `torch.ops.padless.<name>`. Both have the same backward pass.

Exported programs store an op's schema. A released op may therefore gain fields only at its end,
and only with defaults.
"""

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from padless import _torch
from padless._core.fields import REQUIRED, Argument, Fields, is_record, schema_type
from padless._core.onnx import decompose_on_export, refuse
from padless._core.route import needs_reference_backward, tracing

P = ParamSpec("P")
R = TypeVar("R")


class BackwardPass(NamedTuple):
    """What an op's `backward` is given.

    Attributes:
        call: The op's argument, as `save` left it.
        saved: The other tensors that `save` kept.
        grads: Shaped like the op's result. It has None for a part that was not used.
        wanted: Shaped like `call`, with a bool for each tensor: whether it needs a gradient.
            `backward` returns `wanted._replace(...)`, with a gradient or None for each True.
        node: The autograd node of an eager call, or None for the registered op.
    """

    call: Any
    saved: Sequence[Any]
    grads: Any
    wanted: Any
    node: Any


def define_op(
    name: str,
    *,
    fake: Callable[..., Any],
    backward: Callable[[BackwardPass], Any] | None = None,
    save: Callable[[Any, Any], tuple[Any, Sequence[Tensor | None]]] | None = None,
    constants: Callable[[Any, Any], Sequence[Tensor | None]] | None = None,
    reference: Callable[[Any], Any] | None = None,
    onnx: Callable[..., Any] | None = None,
    flops: Callable[..., int] | None = None,
    mutates: Sequence[str] = (),
    contiguous: bool = False,
) -> Callable[[Callable[P, R]], "Op[P, R]"]:
    """Make an op, whose schema comes from the function's annotations as `fields.py` describes.

    It returns nothing, a tensor, or a NamedTuple of tensors, optional tensors and lists of tensors.
    A differentiable op takes one NamedTuple. If that has a field `for_backward`, it is set to True
    when autograd records the call.

    Args:
        name: The op's name under `torch.ops.padless`.
        fake: Takes the same arguments, and returns empty results of the right shapes.
        backward: Gives the gradients.
        save: `save(call, result)` returns the call, with None for each tensor that `backward` does
            not need, and other tensors to keep. By default the whole call is kept.
        constants: `constants(call, result)` gives the results that are there for `backward`
            alone, and through which no gradient flows.
        reference: The op in plain PyTorch. It stands in for `backward` under `create_graph=True`
            and `vmap`, and needs the whole call to have been kept.
        onnx: Takes the same arguments, and computes the result from operators that ONNX has.
        flops: Takes the same arguments, and counts the operations for `FlopCounterMode`.
        mutates: The arguments that are written in place.
        contiguous: Whether the function needs contiguous tensors. Eager callers see to that, but a
            recorded graph may be run on other strides.
    """
    return lambda function: Op(
        name, function, fake, backward, save, constants, reference, onnx, flops, mutates, contiguous
    )


class Op(Generic[P, R]):
    """See `define_op`. Pass the arguments by position."""

    def __init__(
        self,
        name: str,
        function: Callable[P, R],
        fake: Callable[..., Any],
        backward: Any,
        save: Any,
        constants: Any,
        reference: Any,
        onnx: Callable[..., Any] | None,
        flops: Any,
        mutates: Sequence[str],
        contiguous: bool,
    ) -> None:
        hints = typing.get_type_hints(function)
        returns = hints.pop("return")
        self._function: Callable[..., Any] = function
        self._backward, self._save, self._reference = backward, save, reference
        self._name, self._flops, self._constants = name, flops, constants
        parameters = inspect.signature(function).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._signature = Fields(_as_tuple, hints, defaults)
        self._arguments = _with_trailing_defaults(self._signature.arguments)
        self._result = Fields.of(returns) if is_record(returns) else None

        declared = ", ".join(_declaration(argument, mutates) for argument in self._arguments)
        self.registered = torch.library.custom_op(
            f"padless::{name}",
            self._on_flat(self._on_contiguous if contiguous else function),
            mutates_args=mutates,
            schema=f"({declared}) -> {self._returns(returns)}",
        )
        self.registered.register_fake(self._on_flat(fake))
        translate = onnx or (lambda *_: refuse("padless", f"the op {name}"))
        decompose_on_export(f"padless::{name}", self._on_flat(translate))
        if backward is not None:
            (self.fields,) = self._signature.nodes
            names = self.fields.make._fields
            self._flag_at = names.index("for_backward") if "for_backward" in names else None
            self.registered.register_autograd(self._traced_backward, setup_context=self._set_up)
            methods = {
                "forward": staticmethod(self._eager_forward),
                "backward": staticmethod(self._eager_backward),
            }
            node = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
            self._apply = _torch.quick_apply(node)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if kwargs:
            raise TypeError(f"{self._name} takes its arguments by position, got {list(kwargs)}")
        if self._backward is not None and torch.is_grad_enabled():
            tensors: list[Any] = []
            rest = self.fields.split(args[0], tensors)
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    return self._record(args[0], rest, tensors)
        if tracing() or _torch.observed():
            return self._dispatch(args)
        try:
            return self._function(*args)
        except ValueError:
            # No kernel can read a subclass that wraps other tensors, but it may unwrap itself.
            if not any(hasattr(each, "__tensor_flatten__") for each in self.flatten(*args)):
                raise
        return self._dispatch(args)

    def flatten(self, *args: Any) -> list[Any]:
        """The arguments as `registered` takes them."""
        return self._signature.flatten(args)

    def _dispatch(self, args: Sequence[Any]) -> Any:
        if self._flops is not None and not tracing():
            for formulas in _torch.flop_registries():
                formulas[getattr(torch.ops.padless, self._name)] = lambda *_, **__: self._flops(
                    *args
                )
        return self._unflatten_result(self.registered(*self._signature.flatten(args)))

    def _record(self, call: Any, rest: list[Any], tensors: list[Any]) -> Any:
        if (at := self._flag_at) is not None:
            call, rest[at] = self.fields.make(*call[:at], True, *call[at + 1 :]), True
        if tracing():
            return self._dispatch((call,))
        # Autograd does not look inside a NamedTuple, so its tensors are passed again after it.
        shape: list[Any] = []
        output = self._apply((call, rest, shape), *tensors)
        return output if self._result is None else self._result.join(shape[0], iter(output))

    def _eager_forward(self, ctx: Any, given: Any, *tensors: Any) -> Any:
        call, rest, shape = given
        result = self._dispatch((call,)) if _torch.observed() else self._function(call)
        self._keep(ctx, call, result, rest, tensors)
        if self._result is None:
            return result
        output: list[Any] = []
        ctx.result = self._result.split(result, output)
        shape.append(ctx.result)
        return tuple(output)

    def _eager_backward(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        upstream = grads[0] if self._result is None else self._result.join(ctx.result, iter(grads))
        return None, *self._gradients(ctx, upstream, ctx.needs_input_grad[1:], ctx)

    def _set_up(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        (call,), tensors = self._signature.unflatten(iter(inputs)), list[Any]()
        rest = self.fields.split(call, tensors)
        result = self._unflatten_result(output)
        self._keep(ctx, call, result, rest, tensors)
        if self._constants is not None:
            constants = self._constants(call, result)
            ctx.mark_non_differentiable(*(each for each in constants if each is not None))
        ctx.wanted = [tensor is not None and tensor.requires_grad for tensor in tensors]
        places = (None if tensor is None else at for at, tensor in enumerate(tensors))
        ctx.places = self.fields.flatten(self.fields.join(rest, places))

    def _traced_backward(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        upstream = grads[0] if self._result is None else self._result.unflatten(iter(grads))
        found, flat = self._gradients(ctx, upstream, ctx.wanted, None), list[Any]()
        for argument, place in zip(self._arguments, ctx.places, strict=True):
            if argument.type == "Tensor[]" or (isinstance(place, list) and not place):
                flat.append([found[at] for at in place])
            else:
                is_tensor = argument.type.startswith("Tensor") and place is not None
                flat.append(found[place] if is_tensor else None)
        return tuple(flat[: len(ctx.needs_input_grad)])  # the dispatcher drops trailing defaults

    def _keep(self, ctx: Any, call: Any, result: Any, rest: list[Any], tensors: Any) -> None:
        kept, others = (call, ()) if self._save is None else self._save(call, result)
        if kept is not call:
            tensors = []
            rest = self.fields.split(kept, tensors)
        ctx.rest = rest
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *others)

    def _gradients(self, ctx: Any, grads: Any, wanted: Sequence[bool], node: Any) -> list[Any]:
        """A gradient or None for each of the call's places for a tensor."""
        saved = ctx.saved_tensors
        if self._result is None and grads is None:
            return [None] * len(wanted)
        call = self.fields.join(ctx.rest, iter(saved))
        if self._reference is not None:
            upstream = self._tensors_of(grads)
            if needs_reference_backward(*upstream):
                return self._by_autograd(self._reference, call, upstream, wanted)
        flags = self.fields.join(ctx.rest, iter(wanted))
        found: list[Any] = []
        given = BackwardPass(call, saved[len(wanted) :], grads, flags, node)
        self.fields.split(self._backward(given), found)
        return [grad if is_wanted else None for grad, is_wanted in zip(found, wanted, strict=True)]

    def differentiate(
        self, function: Callable[[Any], Any], call: Any, grads: Any, wanted: Any
    ) -> Any:
        """What `backward` returns, found by running `function(call)` again under autograd."""
        flags: list[Any] = []
        rest = self.fields.split(wanted, flags)
        found = self._by_autograd(function, call, self._tensors_of(grads), flags)
        return self.fields.join(rest, iter(found))

    def _by_autograd(self, function: Any, call: Any, grads: Any, wanted: Any) -> list[Any]:
        tensors: list[Any] = []
        rest, twice = self.fields.split(call, tensors), torch.is_grad_enabled()
        # Inside a registered op autograd is switched off more deeply than by `no_grad`.
        with torch.inference_mode(False), torch.enable_grad():
            # Each input is a tensor of its own, even if the caller passed one twice.
            for at in (at for at, is_wanted in enumerate(wanted) if is_wanted):
                tensor = tensors[at]
                connected = twice and tensor.requires_grad
                # Unlike `view`, this alias passes a sparse gradient on.
                tensors[at] = tensor[...] if connected else tensor.detach().requires_grad_()
            outputs = self._tensors_of(function(self.fields.join(rest, iter(tensors))))
            pairs = zip(outputs, grads, strict=True)
            used = [(y, g) for y, g in pairs if y is not None and g is not None and y.requires_grad]
            inputs = [
                tensor for tensor, is_wanted in zip(tensors, wanted, strict=True) if is_wanted
            ]
            if not used or not inputs:
                return [None] * len(wanted)
            ys, gs = zip(*used, strict=True)
            found = iter(torch.autograd.grad(ys, inputs, gs, create_graph=twice, allow_unused=True))
        return [next(found) if is_wanted else None for is_wanted in wanted]

    def _tensors_of(self, result: Any) -> list[Any]:
        if self._result is None:
            return [result]
        tensors: list[Any] = []
        self._result.split(result, tensors)
        return tensors

    def _unflatten_result(self, output: Any) -> Any:
        if self._result is None:
            return output
        return self._result.unflatten(iter(output if len(self._result.nodes) > 1 else [output]))

    def _on_contiguous(self, *args: Any) -> Any:
        return self._function(*self._signature.map(Tensor.contiguous, args))

    def _on_flat(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with the arguments and the results of the schema."""

        def on_flat(*given: Any, **named: Any) -> Any:
            rest = [named.get(each.name, each.default) for each in self._arguments[len(given) :]]
            result = function(*self._signature.unflatten(iter([*given, *rest])))
            if self._result is None:
                return result
            return tuple(result) if len(result) > 1 else result[0]

        return on_flat

    def _returns(self, hint: Any) -> str:
        if self._result is not None:
            return f"({', '.join(argument.type for argument in self._result.arguments)})"
        return "()" if hint is type(None) else schema_type(hint)


def needs_grad(*args: object) -> bool:
    """Whether autograd will record a call with these arguments."""
    return torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args)


def _declaration(argument: Argument, mutates: Sequence[str]) -> str:
    kind, name, default = argument
    if name in mutates:
        kind = kind.replace("Tensor", f"Tensor(a{list(mutates).index(name)}!)")
    return f"{kind} {name}" if default is REQUIRED else f"{kind} {name}={default!r}"


def _as_tuple(*args: Any) -> tuple[Any, ...]:
    return args


def _with_trailing_defaults(arguments: list[Argument]) -> list[Argument]:
    """A schema allows no default before a required argument."""
    last = max((at for at, each in enumerate(arguments) if each.default is REQUIRED), default=-1)
    return [each._replace(default=REQUIRED) for each in arguments[: last + 1]] + arguments[
        last + 1 :
    ]
