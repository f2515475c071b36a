"""Changes to Triton's interpreter that only the tests need."""

import dataclasses

from triton.runtime import interpreter


def speed_up():
    """Leave out two costs that check nothing.

    The interpreter patches the whole language again at each call of a device function, and works
    out overflow conditions that it asserts only in debug mode.
    """
    builder, patch = interpreter.interpreter_builder, interpreter._patch_lang
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patched = set()

    def call(self, *args, **kwargs):
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            patch(self.fn)
        return self.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
