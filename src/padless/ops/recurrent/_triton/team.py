"""The recurrent products, which are all that the members of a team need from one another.

A team takes a tile of sequences through every step. Each member owns some hidden units, and the
rows of W_hh for them. Forward, a member mails its part of the state and reads all of it. Backward,
it mails its gates' share of the state's gradient and adds up the shares for its own units.

A member sends (writes, then adds one to the team's counter) and later receives (waits for the
counter, then reads). Every send is followed by a wait before the next send, so nobody is more than
one round ahead and two mailboxes, used in turn, suffice. `sent` counts the rounds, and is the same
for all members because they all follow the same plan. A cooperative launch keeps them all resident,
so a wait always ends.

A lone member whose weights are on chip sends nothing: it carries the `letter` in registers.
"""

import triton
import triton.language as tl

from padless.ops.recurrent._triton.arithmetic import dot, operand


@triton.jit
def join_team(PLAN, MAIL, W, BOX: tl.constexpr, TRANSPOSED: tl.constexpr, S: tl.constexpr):
    """A member's counter, mailboxes of `BOX` items each, W_hh, and its part of that if resident."""
    team = tl.program_id(2) * S.directions + tl.program_id(1)
    held = ()
    if S.resident:
        for chunk in tl.static_range(S.chunks):
            for gate in tl.static_range(S.gates):
                held += (_weights(W, gate, chunk, TRANSPOSED, S),)
    mail = MAIL + team.to(tl.int64) * (2 * BOX) if S.mailed else W
    return PLAN + 16 * team, mail, W, held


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
def _box(team, sent, SENDERS: tl.constexpr, S: tl.constexpr):
    """The rows of the mailbox for round `sent`: `[SENDERS, tile, members * units]`."""
    WIDTH: tl.constexpr = S.members * S.units
    return team[1] + (sent & 1) * (SENDERS * S.tile * WIDTH) + tl.arange(0, S.tile)[:, None] * WIDTH


@triton.jit
def send_state(team, sent, state, S: tl.constexpr):
    letter = operand(state, team[2].dtype.element_ty, S.precision)
    if S.mailed:
        tl.store(_box(team, sent + 1, 1, S) + own_units(S)[None, :], letter)
        _arrive(team, S)
    return sent + 1, letter


@triton.jit
def _state_chunk(team, sent, chunk, S: tl.constexpr):
    column = chunk * S.chunk + tl.arange(0, S.chunk)[None, :]
    inside = column < S.members * S.units
    return tl.load(_box(team, sent, 1, S) + column, inside, 0.0, cache_modifier=".cg")


@triton.jit
def receive_products(team, sent, letter, FIRST: tl.constexpr, COUNT: tl.constexpr, S: tl.constexpr):
    """The state last sent, times the weights of `COUNT` gates from `FIRST`, for own units."""
    wait(team, sent, S)
    totals = ()
    for _ in tl.static_range(COUNT):
        totals += (tl.zeros((S.tile, S.units), tl.float32),)
    if S.resident:
        parts = ()  # all are asked for before any is used, so that their latencies overlap
        for chunk in tl.static_range(S.chunks):
            parts += (_state_chunk(team, sent, chunk, S) if S.mailed else letter,)
        for chunk in tl.static_range(S.chunks):
            totals = _add_products(team, parts[chunk], chunk, totals, FIRST, S)
    else:
        for chunk in tl.range(S.chunks, num_stages=S.stages):
            part = _state_chunk(team, sent, chunk, S)
            totals = _add_products(team, part, chunk, totals, FIRST, S)
    if S.mailed:
        totals = _in_memory_layout(totals)
    return totals


@triton.jit
def _in_memory_layout(totals):
    """The same numbers, past an operation that the compiler's choice of layouts does not cross.

    Otherwise it works out the cell in the tensor cores' layout, and takes each of a step's ten
    loads and stores through shared memory, with two barriers each, instead of these few blocks.
    """
    moved = ()
    for i in tl.static_range(0, len(totals) - 1, 2):
        moved += _moved(tl.join(totals[i], totals[i + 1])).split()
    if len(totals) % 2 == 1:
        moved += (_moved(totals[len(totals) - 1]),)
    return moved


@triton.jit
def _moved(x):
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
        w = team[3][chunk * S.gates + gate]
    else:
        w = _weights(team[2], gate, chunk, TRANSPOSED, S)
    return w


@triton.jit
def send_gradient(team, sent, grads, FIRST: tl.constexpr, S: tl.constexpr):
    """Send `grads`, of the recurrent products of the gates from `FIRST`, back through W_hh."""
    parts = ()
    for i in tl.static_range(len(grads)):
        parts += (operand(grads[i], team[2].dtype.element_ty, S.precision),)
    if S.mailed:
        if S.resident:
            for chunk in tl.static_range(S.chunks):
                _mail_share(team, sent + 1, parts, chunk, FIRST, S)
        else:
            for chunk in tl.range(S.chunks, num_stages=S.stages):
                _mail_share(team, sent + 1, parts, chunk, FIRST, S)
        _arrive(team, S)
        letter = grads[0]  # never read
    else:
        letter = _share(team, parts, 0, FIRST, S)
    return sent + 1, letter


@triton.jit
def _share(team, parts, chunk, FIRST: tl.constexpr, S: tl.constexpr):
    total = tl.zeros((S.tile, S.chunk), tl.float32)
    for i in tl.static_range(len(parts)):
        total = dot(parts[i], _block(team, FIRST + i, chunk, False, S), total, S.precision)
    return total


@triton.jit
def _mail_share(team, sent, parts, chunk, FIRST: tl.constexpr, S: tl.constexpr):
    WIDTH: tl.constexpr = S.members * S.units
    column = chunk * S.chunk + tl.arange(0, S.chunk)[None, :]
    at = _box(team, sent, S.members, S) + tl.program_id(0) * (S.tile * WIDTH) + column
    tl.store(at, _share(team, parts, chunk, FIRST, S), column < WIDTH)


@triton.jit
def receive_gradient(team, sent, letter, S: tl.constexpr):
    """The gradient of own units of the state, through the products last sent."""
    wait(team, sent, S)
    if S.mailed:
        unit = own_units(S)[None, :]
        at = _box(team, sent, S.members, S) + unit
        letter = tl.zeros((S.tile, S.units), tl.float32)
        # The order is fixed, so the sum is the same on every run.
        for first in tl.range(0, S.members, 16, num_stages=1):
            for i in tl.static_range(min(S.members, 16)):
                share = at + (first + i) * (S.tile * S.members * S.units)
                inside = unit < tl.where(first + i < S.members, S.hidden, 0)
                letter += tl.load(share, inside, 0.0, cache_modifier=".cg")
    return letter
