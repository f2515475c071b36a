"""How a frozen recurrent layer or cell holds, stores and packs its weights.

Float weights stay the module's parameters, and the kernel has a packed copy. An int8 `weight_hh_l0`
becomes the buffer `weight_hh_l0_int8` and the parameter `weight_hh_l0_max`. In memory that buffer
is in the kernels' order, so that there is no second copy. In a state dict or a pickle it is plain.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from padless import _torch
from padless.nn._recurrent_base import RecurrentModule, weight_names
from padless.ops.recurrent import CELLS, Weights
from padless.ops.recurrent.frozen import (
    Stack,
    blocked,
    dequantize,
    frozen_build,
    pack,
    quantize,
    unblocked,
)


class FrozenWeights(RecurrentModule):
    # The gates, rows and depth of each matrix that is int8, by the name that it had.
    _int8_shapes: Mapping[str, tuple[int, int, int]] = {}
    # The CPU build, and the kernel that it packed. Threads replace the pair as one.
    _packed_kernel: tuple[str, Any] = ("", None)

    def _frozen_form(self) -> tuple[str, int, list[list[str]]]:
        """The cell, `proj_size`, and the suffix of each direction of each layer."""
        raise NotImplementedError

    def _frozen_names(self) -> list[list[Any]]:
        _, proj_size, suffixes = self._frozen_form()
        has = self.bias, proj_size > 0, self.peephole
        return [weight_names(suffix, *has) for each in suffixes for suffix in each]

    def _has_plain_weights(self) -> bool:
        own = _torch.own_parameters(self)
        weights = [own.get(name) for names in self._frozen_names() for name in names if name]
        return not self._has_unusual_weights() and all(
            w is not None and w.is_floating_point() and not w.is_sparse and w.numel() > 0
            for w in weights
        )

    def _freeze_in_int8(self) -> None:
        gates, shapes = CELLS[self._frozen_form()[0]].gates, {}
        for each in self._frozen_names():
            names: Any = Weights(*each)
            for name, blocks in (names.input, gates), (names.hidden, gates), (names.projection, 1):
                if name:
                    values, maxima = quantize(getattr(self, name))
                    shapes[name] = blocks, *values.shape
                    delattr(self, name)
                    self.register_buffer(f"{name}_int8", blocked(values, blocks))
                    self.register_parameter(f"{name}_max", nn.Parameter(maxima, False))
        self._int8_shapes = shapes  # type: ignore[assignment]

    def _frozen_kernel(self) -> Any:
        """The kernel for the weights as they are now, or None where there is none."""
        if (build := frozen_build()) is None:
            return None
        packed_by, kernel = self._packed_kernel
        if packed_by != build or not kernel.is_current():
            stack = self._frozen_stack()
            kernel = None if stack is None else pack(stack, build)
            vars(self)["_packed_kernel"] = ("", None) if kernel is None else (build, kernel)
        return kernel

    def _frozen_stack(self) -> Stack | None:
        own: Any = _torch.own_parameters(self)
        buffers, int8 = _torch.own_buffers(self), self._int8_shapes
        sources = []

        def read(owner: dict[str, Any], name: str) -> Tensor:
            sources.append((owner, name))
            return owner[name].contiguous()

        if not self._has_kernel_weights():
            return None
        weights, maxima = [], []
        try:
            for names in self._frozen_names():
                found = [
                    n and (read(buffers, f"{n}_int8") if n in int8 else read(own, n)) for n in names
                ]
                weights.append(Weights(*found))
                if int8:
                    maxima.append(Weights(*[n in int8 and read(own, f"{n}_max") for n in names]))  # type: ignore[arg-type]
        except KeyError:  # a weight has since become a computed one
            return None
        cell, proj_size, suffixes = self._frozen_form()
        sizes = self.input_size, self.hidden_size, proj_size, len(suffixes[0])
        options = float(self.cell_clip or 0), float(self.forget_bias)
        return Stack(cell, *sizes, *options, weights, maxima, sources)

    def _has_kernel_weights(self) -> bool:
        weights = [w for w in _torch.own_parameters(self).values() if w is not None]
        usable = all(w.is_cpu and w.dtype is torch.float32 for w in weights)
        return usable and not self._has_unusual_weights()

    def _plain_values(self, name: str) -> Tensor:
        return unblocked(getattr(self, f"{name}_int8"), *self._int8_shapes[name])

    def __getattr__(self, name: str) -> Any:
        if name in self._int8_shapes:
            return dequantize(self._plain_values(name), getattr(self, f"{name}_max"))
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._int8_shapes:
            raise AttributeError(
                f"{type(self).__name__}: {name} is frozen in int8, and cannot be set. Set it on "
                "the original model, and call padless.freeze again."
            )
        super().__setattr__(name, value)
        if name in _PACKED_OPTIONS:
            vars(self).pop("_packed_kernel", None)

    def extra_repr(self) -> str:
        return super().extra_repr() + (", int8" if self._int8_shapes else "")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        vars(self).pop("_packed_kernel", None)
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        plain = {f"{name}_int8": self._plain_values(name) for name in self._int8_shapes}
        state = _torch.with_buffers(super().__getstate__(), plain)
        state.pop("_packed_kernel", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, (gates, _, _) in self._int8_shapes.items():
            setattr(self, f"{name}_int8", blocked(getattr(self, f"{name}_int8"), gates))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._int8_shapes:
            destination[f"{prefix}{name}_int8"] = self._plain_values(name)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """An int8 layer also takes the float weights of the model that it was made from."""
        state_dict, errors = dict(state_dict), []
        for name, (gates, *shape) in self._int8_shapes.items():
            key, floats = f"{prefix}{name}_int8", state_dict.get(prefix + name)
            if isinstance(floats, Tensor) and floats.is_floating_point() and key not in state_dict:
                if list(floats.shape) != shape or not (floats.is_meta or floats.isfinite().all()):
                    wrong = (
                        "a NaN or an infinity"
                        if list(floats.shape) == shape
                        else list(floats.shape)
                    )
                    errors.append(f"{prefix}{name} must be finite and {shape}, got {wrong}.")
                    continue
                del state_dict[prefix + name]
                state_dict[key], state_dict[f"{prefix}{name}_max"] = quantize(floats.detach())
            if (values := state_dict.get(key)) is None:
                continue
            found = getattr(values, "dtype", type(values)), list(getattr(values, "shape", ()))
            if found == (torch.int8, shape):
                state_dict[key] = blocked(values, gates)
            else:
                errors.append(f"{key} must be torch.int8 {shape}, got {found[0]} {found[1]}.")
        if errors:
            rest[-1].extend(errors)  # torch raises them together
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)
            vars(self).pop("_packed_kernel", None)


# What a kernel was made with, beside its weights.
_PACKED_OPTIONS = {"cell_clip", "forget_bias", "reset_after", "nonlinearity", "mode", "peephole"}
