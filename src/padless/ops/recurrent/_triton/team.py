"""The recurrent products, which are all that the members of a team need from one another.

A team takes a tile of sequences through every step. Each member owns some hidden units, and the
rows of W_hh for them. Forward, a member writes its part of the state to the team's exchange buffer
and reads all of it. Backward, it writes its gates' partial sum of the state's gradient, and adds up
all the members' for its own units.

A member sends (writes, then adds one to the team's counter) and later receives (waits for the
counter, then reads). Every send is followed by a wait before the next send, so no member is more
than one round ahead, and two alternating buffers suffice. `sent` counts the rounds, and is the same
for all members because they all follow the same schedule. A cooperative launch keeps them all
resident, so a wait always ends.

A team of one whose weights are on chip has no buffer. What it sends stays in registers, as `local`.
"""

import triton
import triton.language as tl

from padless._core.gpu.numbers import INTERPRETED
from padless._core.gpu.products import dot, operand


@triton.jit
def join_team(SCHEDULE, EXCHANGE, W, SIZE: tl.constexpr, TRANSPOSED: tl.constexpr, S: tl.constexpr):
    """The counter, two buffers of `SIZE` items, W_hh, and this member's part of it if resident."""
    team = tl.program_id(2) * S.directions + tl.program_id(1)
    held = ()
    if S.resident:
        for chunk in tl.static_range(S.chunks):
            for gate in tl.static_range(S.cell.gates):
                held += (_weights(W, gate, chunk, TRANSPOSED, S),)
    exchange = EXCHANGE + team.to(tl.int64) * (2 * SIZE) if S.exchanges else W
    return SCHEDULE + 16 * team, exchange, W, held


@triton.jit
def own_units(S: tl.constexpr):
    return tl.program_id(0) * S.units + tl.arange(0, S.units)


@triton.jit
def _weights(W, gate: tl.constexpr, chunk, TRANSPOSED: tl.constexpr, S: tl.constexpr):
    unit, column = own_units(S), chunk * S.chunk + tl.arange(0, S.chunk)
    if TRANSPOSED:
        unit, column = unit[None, :], column[:, None]
    else:
        unit, column = unit[:, None], column[None, :]
    at = (gate * S.hidden + unit).to(tl.int64) * S.hidden + column
    w = tl.load(W + at, (unit < S.hidden) & (column < S.hidden), 0.0)
    return operand(w, w.dtype, S.precision)


@triton.jit
def _arrive(team, S: tl.constexpr):
    # One thread adds to the counter. The barrier puts every thread's writes before its release.
    tl.debug_barrier()
    if S.members > 1:
        tl.atomic_add(team[0], 1, sem="release", scope="gpu")


@triton.jit
def wait(team, sent, S: tl.constexpr):
    if S.members > 1:
        arrived = tl.atomic_add(team[0], 0, sem="acquire", scope="gpu")
        while arrived < sent * S.members:
            arrived = tl.atomic_add(team[0], 0, sem="acquire", scope="gpu")
        tl.debug_barrier()


@triton.jit
def _buffer(team, sent, SENDERS: tl.constexpr, S: tl.constexpr):
    """The rows of the buffer for round `sent`: `[SENDERS, tile, members * units]`."""
    WIDTH: tl.constexpr = S.members * S.units
    return team[1] + (sent & 1) * (SENDERS * S.tile * WIDTH) + tl.arange(0, S.tile)[:, None] * WIDTH


@triton.jit
def send_state(team, sent, state, S: tl.constexpr):
    local = operand(state, team[2].dtype.element_ty, S.precision)
    if S.exchanges:
        tl.store(_buffer(team, sent + 1, 1, S) + own_units(S)[None, :], local)
        _arrive(team, S)
    return sent + 1, local


@triton.jit
def _state_chunk(team, sent, chunk, S: tl.constexpr):
    column = chunk * S.chunk + tl.arange(0, S.chunk)[None, :]
    inside = column < S.members * S.units
    return tl.load(_buffer(team, sent, 1, S) + column, inside, 0.0, cache_modifier=".cg")


@triton.jit
def receive_products(team, sent, local, FIRST: tl.constexpr, COUNT: tl.constexpr, S: tl.constexpr):
    """The state last sent, times the weights of `COUNT` gates from `FIRST`, for own units."""
    wait(team, sent, S)
    totals = ()
    for _ in tl.static_range(COUNT):
        totals += (tl.zeros((S.tile, S.units), tl.float32),)
    if S.resident:
        parts = ()  # all are loaded before any is used, so that their latencies overlap
        for chunk in tl.static_range(S.chunks):
            parts += (_state_chunk(team, sent, chunk, S) if S.exchanges else local,)
        if S.chunks > 1 and not INTERPRETED:
            parts = _after_all_loads(parts)
        for chunk in tl.static_range(S.chunks):
            totals = _add_products(team, parts[chunk], chunk, totals, FIRST, S)
    else:
        for chunk in tl.range(S.chunks, num_stages=S.stages):
            part = _state_chunk(team, sent, chunk, S)
            totals = _add_products(team, part, chunk, totals, FIRST, S)
    if S.exchanges:
        totals = _in_memory_layout(totals)
    return totals


@triton.jit
def _after_all_loads(parts):
    """`parts` unchanged, through a move that the compiler must assume to have side effects.

    Triton 3.6 otherwise hoists each part's copy into shared memory up to its load. The barriers of
    that copy then keep the next load from starting, and the latencies add up.
    """
    PACK: tl.constexpr = 32 // parts[0].dtype.primitive_bitwidth
    moved = ()
    for i in tl.static_range(len(parts)):
        x = parts[i]
        moved += (tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, PACK),)
    return moved


@triton.jit
def _in_memory_layout(totals):
    """`totals` unchanged, through a reshape that stops the compiler from propagating their layout.

    Otherwise it computes the cell in the tensor cores' layout, and converts each of a step's ten
    loads and stores through shared memory, with two barriers each, instead of these few blocks.
    """
    moved = ()
    for i in tl.static_range(0, len(totals) - 1, 2):
        moved += _layout_barrier(tl.join(totals[i], totals[i + 1])).split()
    if len(totals) % 2 == 1:
        moved += (_layout_barrier(totals[len(totals) - 1]),)
    return moved


@triton.jit
def _layout_barrier(x):
    return (x.expand_dims(0) + 0.0).reshape(x.shape)


@triton.jit
def _add_products(team, part, chunk, totals, FIRST: tl.constexpr, S: tl.constexpr):
    added = ()
    for i in tl.static_range(len(totals)):
        added += (dot(part, _block(team, FIRST + i, chunk, True, S), totals[i], S.precision),)
    return added


@triton.jit
def _block(team, gate: tl.constexpr, chunk, TRANSPOSED: tl.constexpr, S: tl.constexpr):
    if S.resident:
        w = team[3][chunk * S.cell.gates + gate]
    else:
        w = _weights(team[2], gate, chunk, TRANSPOSED, S)
    return w


@triton.jit
def send_gradient(team, sent, grads, FIRST: tl.constexpr, S: tl.constexpr):
    """Send `grads`, of the recurrent products of the gates from `FIRST`, back through W_hh."""
    parts = ()
    for i in tl.static_range(len(grads)):
        parts += (operand(grads[i], team[2].dtype.element_ty, S.precision),)
    if S.exchanges:
        if S.resident:
            for chunk in tl.static_range(S.chunks):
                _write_partial(team, sent + 1, parts, chunk, FIRST, S)
        else:
            for chunk in tl.range(S.chunks, num_stages=S.stages):
                _write_partial(team, sent + 1, parts, chunk, FIRST, S)
        _arrive(team, S)
        local = grads[0]  # never read
    else:
        local = _partial(team, parts, 0, FIRST, S)
    return sent + 1, local


@triton.jit
def _partial(team, parts, chunk, FIRST: tl.constexpr, S: tl.constexpr):
    total = tl.zeros((S.tile, S.chunk), tl.float32)
    for i in tl.static_range(len(parts)):
        total = dot(parts[i], _block(team, FIRST + i, chunk, False, S), total, S.precision)
    return total


@triton.jit
def _write_partial(team, sent, parts, chunk, FIRST: tl.constexpr, S: tl.constexpr):
    WIDTH: tl.constexpr = S.members * S.units
    column = chunk * S.chunk + tl.arange(0, S.chunk)[None, :]
    at = _buffer(team, sent, S.members, S) + tl.program_id(0) * (S.tile * WIDTH) + column
    tl.store(at, _partial(team, parts, chunk, FIRST, S), column < WIDTH)


@triton.jit
def receive_gradient(team, sent, local, S: tl.constexpr):
    """The gradient of own units of the state, through the products last sent."""
    wait(team, sent, S)
    if S.exchanges:
        unit = own_units(S)[None, :]
        at = _buffer(team, sent, S.members, S) + unit
        local = tl.zeros((S.tile, S.units), tl.float32)
        # The order is fixed, so the sum is the same on every run.
        for first in tl.range(0, S.members, 16, num_stages=1):
            for i in tl.static_range(min(S.members, 16)):
                partial = at + (first + i) * (S.tile * S.members * S.units)
                inside = unit < tl.where(first + i < S.members, S.hidden, 0)
                local += tl.load(partial, inside, 0.0, cache_modifier=".cg")
    return local
