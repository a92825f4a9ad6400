"""Deterministic signal injection.

The interpreter runs signal handlers on entry to a Python function and after a call into C returns. A profile
function numbers these interruption points, and calls a handler at a chosen one.
"""

import gc
import itertools
import sys

from tickwheel._core.cython_shim import in_critical_section


def inject_signal_at(point_index, handler, function):
    """Call `function`, and run `handler` at interruption point `point_index`. False if that point was not reached."""
    point_counter = itertools.count()

    def on_profile_event(frame, event, c_function):
        is_interruption_point = event == "call" or (event == "c_return" and c_function.__name__ != "__enter__")
        if is_interruption_point and next(point_counter) == point_index:
            handler()

    gc.disable()  # a collection would add the interruption points of unrelated finalizers
    sys.setprofile(on_profile_event)
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(point_counter) > point_index


def _raise_keyboard_interrupt():
    # Only the compiled build guarantees that a critical section is atomic with respect to KeyboardInterrupt.
    if not in_critical_section():
        raise KeyboardInterrupt


def inject_keyboard_interrupt_at(point_index, function):
    """Like `inject_signal_at`, with a handler that raises KeyboardInterrupt, which is then suppressed."""
    original_hook = sys.unraisablehook

    def ignore_keyboard_interrupt(unraisable):
        """The point may be inside a finalizer, whose exceptions go to `sys.unraisablehook`."""
        if unraisable.exc_type is not KeyboardInterrupt:
            original_hook(unraisable)

    sys.unraisablehook = ignore_keyboard_interrupt
    try:
        return inject_signal_at(point_index, _raise_keyboard_interrupt, function)
    except KeyboardInterrupt:
        return True
    except RuntimeError as error:
        # At one point in `Thread.start`, the standard library turns a KeyboardInterrupt into this error.
        if str(error) == "release unlocked lock" and type(error.__context__) is KeyboardInterrupt:
            return True
        raise
    finally:
        sys.unraisablehook = original_hook
