"""The time loop, forward and backward, for every cell and layout.

The grid is (members, directions, teams), as `team` describes. Blocks are `[tile, units]`. All of a
tile's sequences are at the same position `t`, so in reverse the shorter ones join later. Those that
have no token at `t` keep their state and touch no memory.

A step's loads come before its wait and its stores after its send, which hides both behind the time
that the mail takes. Tensors are contiguous and shaped as in `_layer`. Arguments that end in 0 and 1
belong to the two directions.
"""

import triton
import triton.language as tl

from padless._core.gpu.launch import kernel
from padless._core.gpu.numbers import load, store
from padless.ops.recurrent._triton import cells
from padless.ops.recurrent._triton.arithmetic import tanh
from padless.ops.recurrent._triton.cells import GRU, LSTM
from padless.ops.recurrent._triton.plan import step_offset, take_tile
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
    BIAS0,  # b_hh, for the GRU that resets after the product
    BIAS1,
    PEEPHOLE0,
    PEEPHOLE1,
    PLAN,
    MAIL,
    batch: tl.int64,
    stride: tl.int64,
    turns: tl.int32,
    clip: tl.float32,
    forget_bias: tl.float32,
    PACKED: tl.constexpr,
    SAVE: tl.constexpr,
    S: tl.constexpr,
):
    reverse = tl.program_id(1) if S.directions == 2 else 0
    onward = 1 - 2 * reverse
    unit = own_units(S)[None, :]
    owned = unit < S.hidden
    W = tl.where(reverse == 0, W0, W1)
    team = join_team(PLAN, MAIL, W, S.tile * S.members * S.units, True, S)
    peephole = _vectors(PEEPHOLE0, PEEPHOLE1, reverse, unit, S)
    bias = _vectors(BIAS0, BIAS1, reverse, unit, S)
    sent = tl.zeros((), tl.int64)

    for turn in range(turns):
        number, start, length = take_tile(PLAN, turn, batch, S.tile)
        own, present = (reverse * batch + number) * S.hidden + unit, (number >= 0) & owned
        h, c = _given(H_INITIAL, own, present, S), _given(C_INITIAL, own, present, S)
        mask = 1.0 if MASKS is None else load(MASKS + own, present)
        longest = tl.max(length)
        origin = reverse * (longest - 1)
        if RESETS is not None:
            cut = _cut(RESETS, PLAN, origin, reverse, start, length, batch, stride, PACKED)
            h, c = tl.where(cut, 0.0, h), tl.where(cut, 0.0, c)
        sent, letter = send_state(team, sent, h * mask, S)

        # Prefetching is for a lone member only: it would read mail before that has been sent.
        for step in tl.range(longest, num_stages=1 if S.mailed else S.stages):
            t = origin + onward * step
            live = (t < length) & owned
            token = (start + step_offset(PLAN, t, batch, stride, PACKED)) * S.directions + reverse
            x = _load_slots(GATES + token * (S.slots * S.hidden) + unit, live, S.gates, S)
            if RESETS is not None:
                cut = _cut(RESETS, PLAN, t + onward, reverse, start, length, batch, stride, PACKED)

            if S.cell == LSTM:
                products = receive_products(team, sent, letter, 0, 4, S)
                output, state, gates = cells.lstm(x, products, c, peephole, clip, forget_bias)
                c = tl.where(live, state, c)
            elif S.cell == GRU:
                products = receive_products(team, sent, letter, 0, 3, S)
                r, z = cells.gru_gates(x, products)
                product = products[2] + bias[2] if len(bias) > 0 else products[2]
                output, n = cells.gru(x, r * product, z, h)
                state, gates = output, (r, z, n, product)
            else:
                r, z = cells.gru_gates(x, receive_products(team, sent, letter, 0, 2, S))
                sent, letter = send_state(team, sent, tl.where(live, r * (h * mask), 0.0), S)
                output, n = cells.gru(x, receive_products(team, sent, letter, 2, 1, S)[0], z, h)
                state, gates = output, (r, z, n)
            h = tl.where(live, output, h)
            if RESETS is not None:
                h, c = tl.where(cut, 0.0, h), tl.where(cut, 0.0, c)
            sent, letter = send_state(team, sent, h * mask, S)

            store(OUTPUT + token * S.hidden + unit, output, live)
            if STATES is not None:
                store(STATES + token * S.hidden + unit, state, live)
            if SAVE:
                _store_slots(GATES + token * (S.slots * S.hidden) + unit, gates, live, S)

        wait(team, sent, S)
        store(H + own, h, present)
        if C is not None:
            store(C + own, c, present)


@kernel(unaligned=["RESETS"])
def backward_loop(
    GATES_GRAD,
    H_INITIAL_GRAD,
    C_INITIAL_GRAD,
    # For the gradient of W_hh, [rows, D, 1 or 2, H]: the state that its product saw. Then the
    # gradient of the candidate's product if the reset comes after it, or else what that one saw.
    SEEN,
    # For the other weights, [teams, D, 7, H] float32: each team's sums of the gates' gradients, and
    # then of the peepholes' (LSTM) or of the candidate's recurrent bias's (GRU).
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
    PLAN,
    MAIL,
    batch: tl.int64,
    stride: tl.int64,
    turns: tl.int32,
    clip: tl.float32,
    PACKED: tl.constexpr,
    S: tl.constexpr,
):
    reverse = tl.program_id(1) if S.directions == 2 else 0
    onward = 1 - 2 * reverse
    unit = own_units(S)[None, :]
    owned = unit < S.hidden
    W = tl.where(reverse == 0, W0, W1)
    team = join_team(PLAN, MAIL, W, S.members * S.tile * S.members * S.units, False, S)
    peephole = _vectors(PEEPHOLE0, PEEPHOLE1, reverse, unit, S)
    sent = tl.zeros((), tl.int64)
    zeros = tl.zeros((S.tile, S.units), tl.float32)
    sums = ()
    for _ in tl.static_range(4 + len(peephole)):
        sums += (zeros,)

    for turn in range(turns):
        number, start, length = take_tile(PLAN, turn, batch, S.tile)
        own, present = (reverse * batch + number) * S.hidden + unit, (number >= 0) & owned
        h0, c0 = _given(H_INITIAL, own, present, S), _given(C_INITIAL, own, present, S)
        mask = 1.0 if MASKS is None else load(MASKS + own, present)
        # `dh` lacks what is still in the mail, which counts where `passes`.
        dh, dc = _given(H_GRAD, own, present, S), _given(C_GRAD, own, present, S)
        passes, letter = zeros != 0, zeros
        longest = tl.max(length)
        origin = (1 - reverse) * (longest - 1)

        for step in tl.range(longest, num_stages=1 if S.mailed else S.stages):
            t = origin - onward * step
            live = (t < length) & owned
            follows = live & _has_step(length, t - onward)
            token = (start + step_offset(PLAN, t, batch, stride, PACKED)) * S.directions + reverse
            last = start + step_offset(PLAN, t - onward, batch, stride, PACKED)
            last = last * S.directions + reverse
            gates = _load_slots(GATES + token * (S.slots * S.hidden) + unit, live, S.slots, S)
            before = load(STATES + last * S.hidden + unit, follows)
            upstream = _given(OUTPUT_GRAD, token * S.hidden + unit, live, S)
            if S.cell == LSTM:
                c = load(STATES + token * S.hidden + unit, live)
                c_upstream = _given(STATES_GRAD, token * S.hidden + unit, live, S)
                o = load(GATES + (last * 4 + 3) * S.hidden + unit, follows)
            kept = live
            if RESETS is not None:
                kept &= ~_cut(RESETS, PLAN, t, reverse, start, length, batch, stride, PACKED)

            dh += tl.where(passes, receive_gradient(team, sent, letter, S) * mask, 0.0)
            before = tl.where(kept, tl.where(follows, before, c0 if S.cell == LSTM else h0), 0.0)
            if S.cell == LSTM:
                grads, c_back = cells.lstm_backward(
                    gates, c, before, dh + upstream, dc + c_upstream, peephole, clip
                )
                sent, letter = send_gradient(team, sent, grads, 0, S)
                dc = tl.where(kept, c_back, tl.where(live, 0.0, dc))
                h_back = zeros
                seen = (tl.where(kept, tl.where(follows, o * tanh(before), h0) * mask, 0.0),)
                terms = grads
                if len(peephole) > 0:
                    terms += (grads[0] * before, grads[1] * before, grads[3] * c)
            else:
                r = gates[0]
                dz, dn, h_back = cells.gru_backward(gates, before, dh + upstream)
                if S.cell == GRU:
                    dr, d_product = cells.reset_backward(r, gates[3], dn), dn * r
                    sent, letter = send_gradient(team, sent, (dr, dz, d_product), 0, S)
                    seen = (before * mask, d_product)
                else:
                    sent, letter = send_gradient(team, sent, (dn,), 2, S)
                    d_reset = tl.where(live, receive_gradient(team, sent, letter, S), 0.0)
                    dr, d_product = cells.reset_backward(r, before * mask, d_reset), dn
                    sent, letter = send_gradient(team, sent, (dr, dz), 0, S)
                    h_back += d_reset * r * mask
                    seen = (before * mask, r * (before * mask))
                grads, terms = (dr, dz, dn), (dr, dz, dn, d_product)
            dh = tl.where(kept, h_back, tl.where(live, 0.0, dh))
            passes = kept

            _store_slots(GATES_GRAD + token * (S.gates * S.hidden) + unit, grads, live, S)
            if SEEN is not None:
                _store_slots(SEEN + token * (len(seen) * S.hidden) + unit, seen, live, S)
                sums = _add_where(live, sums, terms)

        dh += tl.where(passes, receive_gradient(team, sent, letter, S) * mask, 0.0)
        store(H_INITIAL_GRAD + own, dh, present)
        if C_INITIAL_GRAD is not None:
            store(C_INITIAL_GRAD + own, dc, present)

    if SUMS is not None:
        at = SUMS + (tl.program_id(2) * S.directions + reverse) * (7 * S.hidden) + unit
        for i in tl.static_range(len(sums)):
            tl.store(at + i * S.hidden, tl.sum(sums[i], 0)[None, :], owned)


@triton.jit
def _given(TENSOR, at, mask, S: tl.constexpr):
    return tl.zeros((S.tile, S.units), tl.float32) if TENSOR is None else load(TENSOR + at, mask)


@triton.jit
def _vectors(TENSOR0, TENSOR1, reverse, unit, S: tl.constexpr):
    """Own units of this direction's `[3, H]` tensor, or nothing."""
    found = ()
    if TENSOR0 is not None:
        found = _load_slots(tl.where(reverse == 0, TENSOR0, TENSOR1) + unit, unit < S.hidden, 3, S)
    return found


@triton.jit
def _cut(RESETS, PLAN, t, reverse, start, length, batch, stride, PACKED: tl.constexpr):
    """Whether the state is zeroed before step `t`. In reverse, the flag is on the later token."""
    row = start + step_offset(PLAN, t + reverse, batch, stride, PACKED)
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
