"""The packed loop, which calls a step on the sequences that reach each time, and its safeguard."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from padless import _torch
from padless.ops import segments
from padless.ops.scan._call import Rows

# From the parts of the state and of an item to those of the next state and of the output.
FlatStep = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]

_REFUSALS = (RuntimeError, ValueError, IndexError, AssertionError)


def packed_loop(
    step: FlatStep, initial: list[Tensor], inputs: list[Tensor], rows: Rows
) -> tuple[list[Tensor], list[Tensor]]:
    """The final state, and the outputs laid out like the inputs. It is linear in the tokens."""
    outer, device = inputs[0].shape[: rows.dims], inputs[0].device
    like = torch.empty(*outer, 0, device="cpu")
    by_length = segments.length_order("scan", rows.layout, rows.index, rows.batch, like)
    places = by_length.rows(*by_length.tokens(), rows.reverse).to(device)
    order, sizes = by_length.order.to(device), by_length.batch_sizes.tolist()
    state = [segments.gather_items(part, order) for part in initial]
    items = [segments.gather_items(x.flatten(0, rows.dims - 1), places) for x in inputs]

    ended, outputs = [], []
    if not sizes:
        # A made-up item gives the outputs' shapes, and ties them to what the step closes over.
        _, ys = step(*([_one_row(part) for part in parts] for parts in (state, items)))
        outputs.append([y[:0] for y in ys])
    for count, *now in zip(sizes, *(x.split(sizes or 1) for x in items), strict=False):
        if state and count < state[0].shape[0]:
            ended.append([part[count:] for part in state])
            state = [part[:count] for part in state]
        # The step gets copies, which it may write to.
        state, ys = step([part.clone() for part in state], [x.clone() for x in now])
        outputs.append(ys)

    rank = segments.invert(order)
    final = [torch.cat(parts) for parts in zip(state, *reversed(ended), strict=True)]
    joined = [torch.cat(parts) for parts in zip(*outputs, strict=True)]
    return (
        [segments.gather_items(part, rank) for part in final],
        [segments.scatter_items(y, places, outer.numel()).unflatten(0, outer) for y in joined],
    )


def _one_row(part: Tensor) -> Tensor:
    return torch.cat([part[:0], part.new_ones(1, *part.shape[1:])])


def refuse_mixing(
    step: FlatStep, initial: list[Tensor], inputs: list[Tensor], batch: int, cause: str
) -> None:
    """Raise if a row's result changes with the rows beside it, or when it is alone.

    Only a step that was not recorded needs this. `inputs` are `[N, ...]`, and `cause` says what
    stopped the recording, if that is known.
    """
    device, count = inputs[0].device, inputs[0].shape[0]
    if count == 0 or device.type == "meta":
        return

    def sample(part: Tensor, noise: float) -> Tensor:
        found = part[torch.linspace(0, part.shape[0] - 1, 7, device=device).long()]
        if not part.is_floating_point():
            return found
        # Rows must differ, and an initial state is often zeros. This keeps numbers in [0, 1] there.
        weight = torch.arange(1, found.numel() + 1, device=device).sin().abs().view(found.shape)
        return (found * (1 - weight / 2) + weight * noise).to(part.dtype)

    def run(chosen: list[int]) -> tuple[list[Tensor], bool]:
        """The results for row 0, and whether the step drew random numbers."""
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type):
            before = _random_state(device)
            new, ys = step([part[chosen] for part in state], [x[chosen] for x in items])
            drew = _random_state(device) != before
        return [part[chosen.index(0)] for part in (*new, *ys)], drew

    def works_on(rows: int) -> bool:
        with contextlib.suppress(*_REFUSALS):
            return bool(run([0] * rows))
        return False

    with torch.no_grad():
        state, items = [sample(part, 0.5) for part in initial], [sample(x, 0) for x in inputs]
        try:
            first, drew = run([1, 0, 2, 3])
            if _differ(first, run([1, 0, 2, 3])[0]):
                return  # it has a generator of its own
            mixes = _differ(first, run([4, 0, 5, 6])[0])
            mixes = mixes or (not drew and _differ(first, run([0])[0]))
        except _REFUSALS:
            # Made-up rows may upset a step. If real ones do too, the loop will raise the error.
            mixes = batch > 0 and works_on(batch) and not works_on(batch + 1)
            cause = f"it works only on all {batch} at once"
    if mixes:
        raise ValueError(
            f"scan: step mixes rows{f' ({cause})' if cause else ''}. Each row is another sequence, "
            "and they are reordered and end at different steps, so a row's results may depend on "
            "that row alone. Carry what differs between sequences in init or xs."
        )


def _random_state(device: torch.device) -> list[bytes]:
    with _torch.unobserved():
        states = [torch.get_rng_state()]
        with contextlib.suppress(AttributeError):  # the CPU's module has none
            states.append(torch.get_device_module(device).get_rng_state(device))
        return [state.numpy().tobytes() for state in states]


def _differ(these: list[Tensor], those: list[Tensor]) -> bool:
    """By more than rounding, which depends on the number of rows, could explain."""
    for a, b in zip(these, those, strict=True):
        if a.numel() and (a.is_floating_point() or a.is_complex()):
            coarse = a.element_size() <= 2 or _torch.any_autocast() or not a.is_cpu
            a, b = a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)
            if (a - b).abs().max() > (5e-2 if coarse else 1e-4) * (a.abs().max() + 1e-2):
                return True
        elif not torch.equal(a, b):
            return True
    return False
