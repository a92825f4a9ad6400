"""Cleanup for objects that own threads and sockets: after a fork, and when they are garbage collected while open."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from tickwheel._fork import ForkStage, register_fork_handlers


class Resource(Protocol):
    def reset_after_fork(self) -> None:
        """Called in the child process, which has none of the parent's background threads."""

    def close(self) -> None: ...


_open_resources: weakref.WeakSet[Resource] = weakref.WeakSet()


class ResourceOwner:
    """Closes a resource when the owner is garbage collected.

    Background threads keep the resource itself alive, so they must not reference its owner.
    """

    def __init__(self, resource: Resource) -> None:
        _open_resources.add(resource)
        self._resource = resource
        self._finalizer = weakref.finalize(self, close_in_background, resource.close)
        self._finalizer.atexit = False

    def close(self) -> None:
        _open_resources.discard(self._resource)
        self._finalizer.detach()
        self._resource.close()


def close_in_background(close: Callable[[], None]) -> None:
    """Call `close` on a new thread. For a finalizer or a signal handler, whose own thread may hold any lock."""
    with suppress(RuntimeError):  # the interpreter is exiting
        threading.Thread(target=close, name="tickwheel-close", daemon=True).start()


def _reset_resources_after_fork() -> None:
    for resource in list(_open_resources):
        resource.reset_after_fork()


register_fork_handlers(ForkStage.BACKENDS, after_in_child=_reset_resources_after_fork)
