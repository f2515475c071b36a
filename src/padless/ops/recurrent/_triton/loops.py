"""The time loop, forward and backward, for every cell and layout.

The grid is (members, directions, teams), as `team` describes. Blocks are `[tile, units]`. All of a
tile's sequences are at the same position `t`, so in reverse the shorter ones join later. Those that
have no token at `t` keep their state and touch no memory.

A step's loads come before its wait and its stores after its send, so that both overlap with the
exchange. Tensors are contiguous and shaped as in `_layer`. Arguments that end in 0 and 1 belong to
the two directions. The functions among the constants are those of a `TritonCell`.
"""

import triton
import triton.language as tl

from padless._core.gpu.launch import kernel
from padless._core.gpu.numbers import load, store
from padless.ops.recurrent._triton.schedule import step_offset, take_tile
from padless.ops.recurrent._triton.team import (
    join_team,
    own_units,
    receive_gradient,
    receive_products,
    send_gradient,
    send_state,
    wait,
)


@kernel(unaligned=["RESETS"])
def forward_loop(
    OUTPUT,
    H,
    C,
    STATES,
    GATES,  # arrives holding the input products, which the gates replace if SAVE
    H_INITIAL,
    C_INITIAL,
    MASKS,
    RESETS,
    W0,
    W1,
    BIAS0,  # b_hh, if `project` has left out that of the separate gates
    BIAS1,
    PEEPHOLE0,
    PEEPHOLE1,
    SCHEDULE,
    EXCHANGE,
    batch: tl.int64,
    stride: tl.int64,
    waves: tl.int32,
    clip: tl.float32,
    forget_bias: tl.float32,
    PACKED: tl.constexpr,
    SAVE: tl.constexpr,
    FORWARD: tl.constexpr,
    RESET: tl.constexpr,
    S: tl.constexpr,
):
    # The gates whose recurrent product takes h itself.
    FIRST: tl.constexpr = S.cell.summed_gates if S.cell.reset_before else S.cell.gates
    SAVED: tl.constexpr = S.cell.saved_gates * S.hidden
    reverse = tl.program_id(1) if S.directions == 2 else 0
    increment = 1 - 2 * reverse
    unit = own_units(S)[None, :]
    owned = unit < S.hidden
    W = tl.where(reverse == 0, W0, W1)
    team = join_team(SCHEDULE, EXCHANGE, W, S.tile * S.members * S.units, True, S)
    peephole = _vectors(PEEPHOLE0, PEEPHOLE1, reverse, unit, S.cell.peepholes, S)
    bias = _vectors(BIAS0, BIAS1, reverse, unit, S.cell.gates, S)
    sent = tl.zeros((), tl.int64)

    for wave in range(waves):
        number, start, length = take_tile(SCHEDULE, wave, batch, S.tile)
        rows = (SCHEDULE, start, batch, stride)
        own, present = (reverse * batch + number) * S.hidden + unit, (number >= 0) & owned
        h, c = _given(H_INITIAL, own, present, S), _given(C_INITIAL, own, present, S)
        mask = 1.0 if MASKS is None else load(MASKS + own, present)
        longest = tl.max(length)
        origin = reverse * (longest - 1)
        if RESETS is not None:
            reset = _is_reset(RESETS, rows, origin, reverse, length, PACKED)
            h, c = tl.where(reset, 0.0, h), tl.where(reset, 0.0, c)
        sent, local = send_state(team, sent, h * mask, S)

        # With an exchange buffer there is no pipelining, which would read it before it is written.
        for step in tl.range(longest, num_stages=1 if S.exchanges else S.stages):
            t = origin + increment * step
            live = (t < length) & owned
            token = _row(rows, t, PACKED) * S.directions + reverse
            x = _load_slots(GATES + token * SAVED + unit, live, S.cell.gates, S)
            if RESETS is not None:
                reset = _is_reset(RESETS, rows, t + increment, reverse, length, PACKED)

            products = receive_products(team, sent, local, 0, FIRST, S)
            if S.cell.reset_before:
                r = RESET(x[0] + products[0])
                sent, local = send_state(team, sent, tl.where(live, r * (h * mask), 0.0), S)
                products += receive_products(team, sent, local, FIRST, S.cell.gates - FIRST, S)
            slots = _slots(x, products, bias, forget_bias, S)
            output, state, gates = FORWARD(slots, c if S.cell.has_c else h, peephole, clip)
            if S.cell.has_c:
                c = tl.where(live, state, c)
            h = tl.where(live, output, h)
            if RESETS is not None:
                h, c = tl.where(reset, 0.0, h), tl.where(reset, 0.0, c)
            sent, local = send_state(team, sent, h * mask, S)

            store(OUTPUT + token * S.hidden + unit, output, live)
            if STATES is not None:
                store(STATES + token * S.hidden + unit, state, live)
            if SAVE:
                _store_slots(GATES + token * SAVED + unit, gates, live, S)

        wait(team, sent, S)
        store(H + own, h, present)
        if C is not None:
            store(C + own, c, present)


@kernel(unaligned=["RESETS"])
def backward_loop(
    GATES_GRAD,
    H_INITIAL_GRAD,
    C_INITIAL_GRAD,
    # For the gradient of W_hh, [rows, D, operands, H]: the masked h that it multiplied. Then that
    # times r if the cell resets before the product, or else the separate products' gradients.
    OPERANDS,
    # For the other weights, [teams, D, slots + peepholes, H] float32: each team's sums of the
    # slots' gradients, and then of the peepholes'.
    SUMS,
    STATES,
    GATES,
    OUTPUT_GRAD,
    H_GRAD,
    C_GRAD,
    STATES_GRAD,
    H_INITIAL,
    C_INITIAL,
    MASKS,
    RESETS,
    W0,
    W1,
    PEEPHOLE0,
    PEEPHOLE1,
    SCHEDULE,
    EXCHANGE,
    batch: tl.int64,
    stride: tl.int64,
    waves: tl.int32,
    clip: tl.float32,
    PACKED: tl.constexpr,
    BACKWARD: tl.constexpr,
    OUTPUT: tl.constexpr,
    RESET_BACKWARD: tl.constexpr,
    S: tl.constexpr,
):
    SAVED: tl.constexpr = S.cell.saved_gates * S.hidden
    reverse = tl.program_id(1) if S.directions == 2 else 0
    increment = 1 - 2 * reverse
    unit = own_units(S)[None, :]
    owned = unit < S.hidden
    W = tl.where(reverse == 0, W0, W1)
    team = join_team(SCHEDULE, EXCHANGE, W, S.members * S.tile * S.members * S.units, False, S)
    peephole = _vectors(PEEPHOLE0, PEEPHOLE1, reverse, unit, S.cell.peepholes, S)
    sent = tl.zeros((), tl.int64)
    zeros = tl.zeros((S.tile, S.units), tl.float32)
    sums = ()
    for _ in tl.static_range(S.cell.slots + len(peephole)):
        sums += (zeros,)

    for wave in range(waves):
        number, start, length = take_tile(SCHEDULE, wave, batch, S.tile)
        rows = (SCHEDULE, start, batch, stride)
        own, present = (reverse * batch + number) * S.hidden + unit, (number >= 0) & owned
        h0, c0 = _given(H_INITIAL, own, present, S), _given(C_INITIAL, own, present, S)
        mask = 1.0 if MASKS is None else load(MASKS + own, present)
        # `dh` lacks the part through W_hh, which is received a step later and added where `passes`.
        dh, dc = _given(H_GRAD, own, present, S), _given(C_GRAD, own, present, S)
        passes, local = zeros != 0, zeros
        longest = tl.max(length)
        origin = (1 - reverse) * (longest - 1)

        for step in tl.range(longest, num_stages=1 if S.exchanges else S.stages):
            t = origin - increment * step
            live = (t < length) & owned
            follows = live & _has_step(length, t - increment)
            token = _row(rows, t, PACKED) * S.directions + reverse
            last = _row(rows, t - increment, PACKED) * S.directions + reverse
            gates = _load_slots(GATES + token * SAVED + unit, live, S.cell.saved_gates, S)
            before = load(STATES + last * S.hidden + unit, follows)
            upstream = _given(OUTPUT_GRAD, token * S.hidden + unit, live, S)
            state = load(STATES + token * S.hidden + unit, live)
            if S.cell.has_c:
                c_upstream = _given(STATES_GRAD, token * S.hidden + unit, live, S)
                o_at = (last * S.cell.saved_gates + S.cell.output_gate) * S.hidden
                o = load(GATES + o_at + unit, follows)
            kept = live
            if RESETS is not None:
                kept &= ~_is_reset(RESETS, rows, t, reverse, length, PACKED)

            dh += tl.where(passes, receive_gradient(team, sent, local, S) * mask, 0.0)
            before = tl.where(kept, tl.where(follows, before, c0 if S.cell.has_c else h0), 0.0)
            dc_total = dc + c_upstream if S.cell.has_c else zeros
            grads, d_before = BACKWARD(
                gates, state, before, dh + upstream, dc_total, peephole, clip
            )
            if S.cell.has_c:
                dc, h_back = tl.where(kept, d_before, tl.where(live, 0.0, dc)), zeros
                masked_h = tl.where(kept, tl.where(follows, OUTPUT(before, o), h0) * mask, 0.0)
            else:
                h_back, masked_h = d_before, before * mask
            separate = _part(grads, S.cell.gates, S.cell.slots)
            if S.cell.reset_before:
                sent, local = send_gradient(team, sent, separate, S.cell.summed_gates, S)
                d_reset = tl.where(live, receive_gradient(team, sent, local, S), 0.0)
                r = gates[0]
                grads = (RESET_BACKWARD(r, masked_h, d_reset),) + _part(grads, 1, len(grads))  # noqa: RUF005
                sent, local = send_gradient(team, sent, _part(grads, 0, S.cell.summed_gates), 0, S)
                h_back += d_reset * r * mask
                operands = (masked_h, r * masked_h)
            else:
                summed = _part(grads, 0, S.cell.summed_gates)
                sent, local = send_gradient(team, sent, summed + separate, 0, S)
                operands = (masked_h,) + separate  # noqa: RUF005 - Triton has no unpacking
            dh = tl.where(kept, h_back, tl.where(live, 0.0, dh))
            passes = kept

            gates_at = GATES_GRAD + token * (S.cell.gates * S.hidden) + unit
            _store_slots(gates_at, _part(grads, 0, S.cell.gates), live, S)
            if OPERANDS is not None:
                _store_slots(
                    OPERANDS + token * (len(operands) * S.hidden) + unit, operands, live, S
                )
                sums = _add_where(live, sums, grads)

        dh += tl.where(passes, receive_gradient(team, sent, local, S) * mask, 0.0)
        store(H_INITIAL_GRAD + own, dh, present)
        if C_INITIAL_GRAD is not None:
            store(C_INITIAL_GRAD + own, dc, present)

    if SUMS is not None:
        WIDTH: tl.constexpr = (S.cell.slots + S.cell.peepholes) * S.hidden
        at = SUMS + (tl.program_id(2) * S.directions + reverse) * WIDTH + unit
        for i in tl.static_range(len(sums)):
            tl.store(at + i * S.hidden, tl.sum(sums[i], 0)[None, :], owned)


@triton.jit
def _slots(x, products, bias, forget_bias, S: tl.constexpr):
    """A step's pre-activations, from each gate's input product and recurrent product."""
    slots = ()
    for gate in tl.static_range(S.cell.gates):
        slot = x[gate] + products[gate] if gate < S.cell.summed_gates else x[gate]
        slots += (slot + forget_bias if gate == S.cell.forget_gate else slot,)
    for gate in tl.static_range(S.cell.summed_gates, S.cell.gates):
        slots += (products[gate] + bias[gate] if len(bias) > 0 else products[gate],)
    return slots


@triton.jit
def _part(values, BEGIN: tl.constexpr, END: tl.constexpr):
    part = ()
    for i in tl.static_range(BEGIN, END):
        part += (values[i],)
    return part


@triton.jit
def _given(TENSOR, at, mask, S: tl.constexpr):
    return tl.zeros((S.tile, S.units), tl.float32) if TENSOR is None else load(TENSOR + at, mask)


@triton.jit
def _vectors(TENSOR0, TENSOR1, reverse, unit, COUNT: tl.constexpr, S: tl.constexpr):
    """Own units of this direction's `[COUNT, H]` tensor, or nothing."""
    found = ()
    if TENSOR0 is not None:
        at = tl.where(reverse == 0, TENSOR0, TENSOR1) + unit
        found = _load_slots(at, unit < S.hidden, COUNT, S)
    return found


@triton.jit
def _row(rows, t, PACKED: tl.constexpr):
    SCHEDULE, start, batch, stride = rows
    return start + step_offset(SCHEDULE, t, batch, stride, PACKED)


@triton.jit
def _is_reset(RESETS, rows, t, reverse, length, PACKED: tl.constexpr):
    """Whether the state is zeroed before step `t`. In reverse, the flag is on the later token."""
    row = _row(rows, t + reverse, PACKED)
    return tl.load(RESETS + row, _has_step(length, t) & _has_step(length, t + reverse), 0) != 0


@triton.jit
def _has_step(length, t):
    return t.to(tl.uint64) < length.to(tl.uint64)  # a negative step wraps around


@triton.jit
def _load_slots(pointers, mask, COUNT: tl.constexpr, S: tl.constexpr):
    found = ()
    for slot in tl.static_range(COUNT):
        found += (load(pointers + slot * S.hidden, mask),)
    return found


@triton.jit
def _store_slots(pointers, values, mask, S: tl.constexpr):
    for slot in tl.static_range(len(values)):
        store(pointers + slot * S.hidden, values[slot], mask)


@triton.jit
def _add_where(mask, sums, terms):
    added = ()
    for i in tl.static_range(len(sums)):
        added += (sums[i] + tl.where(mask, terms[i], 0.0),)
    return added
