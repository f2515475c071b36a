"""Changes to Triton's interpreter that only the tests need."""

import contextlib
import dataclasses
import itertools
import math
import random
import threading
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

from padless._core.gpu import launch
from padless._core.late_errors import raise_deferred

BUILDER = interpreter.interpreter_builder


def speed_up():
    """Leave out two costs that check nothing.

    The interpreter patches the whole language again at each call of a device function, and works
    out overflow conditions that it asserts only in debug mode.
    """
    BUILDER.options = dataclasses.replace(BUILDER.options, sanitize_overflow=False)
    patched = set()

    def call(self, *args, **kwargs):
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call


@contextlib.contextmanager
def emulate(device):
    """Interpret kernels as `device` would run them, checking every address. Yields the launches.

    The programs of a cooperative launch take turns. Each runs as far ahead as it can, until it has
    to wait, which is the order most likely to show a missing wait or a buffer reused too soon.
    """
    launches = []

    def run(kernel, grid, *args, cooperative=False, **options):
        launches.append((kernel.function.fn.__name__, grid, args))
        assert not cooperative or math.prod(grid) <= device.multiprocessors
        function, count = kernel.function.rewrite(), kernel._constants
        scope = interpreter._patch_lang(function)
        try:
            converted = [*map(interpreter._implicit_cvt, args[:count]), *args[count:]]
            BUILDER.set_grid_dim(*(*grid, 1, 1)[:3])
            places = list(itertools.product(*map(range, BUILDER.grid_dim)))[::-1]
            with bounds_checked([arg for arg in args if isinstance(arg, torch.Tensor)]):
                for group in [places] if cooperative else [[place] for place in places]:
                    take_turns(group, lambda: function(*converted))
        finally:
            scope.restore()
        raise_deferred()

    with (
        mock.patch.object(launch, "_STAND_IN", device),
        mock.patch.object(launch.Kernel, "__call__", run),
    ):
        yield launches


@contextlib.contextmanager
def bounds_checked(tensors):
    spans = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors if t.numel())
    starts, ends = np.array([(0, 0), *spans], dtype=np.uint64).T
    ends = np.maximum.accumulate(ends)

    def checked(access, mask_at):
        def check(pointers, *args):
            used = pointers.data[args[mask_at].data.astype(bool)]
            assert (used < ends[starts.searchsorted(used, "right") - 1]).all(), "out of bounds"
            return access(pointers, *args)

        return check

    with mock.patch.multiple(
        BUILDER,
        create_masked_load=checked(BUILDER.create_masked_load, 0),
        create_masked_store=checked(BUILDER.create_masked_store, 1),
    ):
        yield


def take_turns(places, program):
    """Run `program` at each place in the grid, one at a time, changing over when one is waiting."""
    atomic, order = BUILDER.create_atomic_rmw, random.Random(0)
    turn = {place: threading.Semaphore(0) for place in places}
    unfinished, waiting, errors = set(places), set(), []
    polled = dict.fromkeys(places, 0)

    def switch():
        if ready := sorted(unfinished if errors else unfinished - waiting):
            turn[order.choice(ready)].release()
        elif unfinished:
            errors.append(AssertionError(f"programs {sorted(unfinished)} wait for ever"))
            switch()

    def resume(place):
        turn[place].acquire()
        BUILDER.set_grid_idx(*place)
        if errors:
            raise errors[0]

    def atomic_or_yield(operation, pointers, values, *rest):
        place, polls = BUILDER.grid_idx, not values.data.any()
        if not polls:
            waiting.clear()
        elif polled[place] > 1:  # one poll may have ended the last wait, and one begun this
            waiting.add(place)
            switch()
            resume(place)
            polled[place] = 0
        polled[place] = polled[place] + 1 if polls else 0
        return atomic(operation, pointers, values, *rest)

    def work(place):
        try:
            resume(place)
            with np.errstate(all="ignore"):
                program()
        except Exception as error:
            errors.append(error)
        unfinished.remove(place)
        switch()

    threads = [threading.Thread(target=work, args=(place,)) for place in places]
    with mock.patch.object(BUILDER, "create_atomic_rmw", atomic_or_yield):
        for thread in threads:
            thread.start()
        switch()
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
