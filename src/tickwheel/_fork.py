"""Fork handling: one ordered registry of handlers, and a check for forks that bypass them."""

# Imported so that its fork hooks are registered first. It then takes its lock after this module's `before` handlers,
# which wait for threads that may still log.
import logging  # noqa: F401
import os
from collections.abc import Callable
from enum import IntEnum, auto
from functools import partial
from operator import methodcaller
from types import SimpleNamespace
from typing import TypeAlias

Handler: TypeAlias = Callable[[], object]

_NO_OP: Handler = tuple  # any C callable without side effects


class ForkStage(IntEnum):
    """One module owns each stage. Handlers run in this order after a fork, and in reverse before it."""

    CRITICAL_SECTION = auto()  # hold the uncompiled build's global lock across the fork
    ALARMS = auto()  # replace the timerfds that the child shares with its parent
    SCHEDULERS = auto()  # drop the parent's timers and threads
    RUNNING_LOOP = auto()  # clear the cached asyncio driver
    ID_GENERATORS = auto()  # reseed, so that parent and child generate different ids
    BACKENDS = auto()  # drop the parent's request queues, threads and HTTP sessions
    SIGNALS = auto()  # restore the signal handlers that a worker replaced
    SQLITE = auto()  # close database files before the fork, and hold their locks across it


_HOOK_NAMES = ("before", "after_in_parent", "after_in_child")
_handlers_by_stage = {stage: SimpleNamespace(**dict.fromkeys(_HOOK_NAMES, _NO_OP)) for stage in ForkStage}

# No Python frame may run between the interpreter and a handler: a signal handler could raise in it, and the lock that
# the fork handler releases would stay held. `partial` and `methodcaller` are implemented in C.
if hasattr(os, "register_at_fork"):
    for _handlers in _handlers_by_stage.values():
        os.register_at_fork(**{name: partial(methodcaller(name), _handlers) for name in _HOOK_NAMES})


def register_fork_handlers(
    stage: ForkStage, *, before: Handler = _NO_OP, after_in_parent: Handler = _NO_OP, after_in_child: Handler = _NO_OP
) -> None:
    """Set the handlers of `stage`. Like `os.register_at_fork`, but ordered by stage instead of by import order."""
    vars(_handlers_by_stage[stage]).update(
        before=before, after_in_parent=after_in_parent, after_in_child=after_in_child
    )


_inherited_objects: list[object] = []


def keep_inherited(inherited_object: object) -> None:
    """Keep an object of the parent alive in a forked child, where its finalizers would disturb the parent's sockets."""
    _inherited_objects.append(inherited_object)


class ForkDetector:
    """Compares process ids, so it also detects a fork made in C without Python's hooks, as uWSGI's is by default."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    def has_forked(self) -> bool:
        """True if the caller is not the process that created this detector."""
        return self._pid != os.getpid()
