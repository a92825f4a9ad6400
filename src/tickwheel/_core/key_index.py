"""A chained hash table from key to timer.

A key's `__hash__` and `__eq__` are user code, which may raise, block or schedule another timer. Timers are therefore
chained by their stored hash: only `find` compares keys, and it restarts if `version` changed during the search.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tickwheel._core.constants import DONE

if TYPE_CHECKING:
    from tickwheel._core.timer import ExtendedTimer


class KeyIndex:
    def __init__(self) -> None:
        self.chains: dict[int | None, Any] = {}  # key hash -> first timer of the chain
        self.version = 0
        self.peak_size = 0

    def find(self, key: object, key_hash: int | None) -> ExtendedTimer | None:
        while True:
            version = self.version
            timer: ExtendedTimer | None = self.chains.get(key_hash)
            while timer is not None and not (timer.state < DONE and (timer.user_key is key or timer.user_key == key)):
                timer = timer.next_in_chain
            if version == self.version:
                return timer

    def insert(self, timer: ExtendedTimer) -> ExtendedTimer | None:
        """Add `timer`. Returns the active timer with an equal key, if any, which the caller must deactivate."""
        while True:
            version = self.version
            replaced = self.find(timer.user_key, timer.key_hash)
            timer.next_in_chain = self.chains.get(timer.key_hash)
            if version == self.version:
                self.chains[timer.key_hash] = timer
                self.version += 1
                self.peak_size = max(self.peak_size, len(self.chains))
                return replaced

    def remove(self, timer: ExtendedTimer) -> None:
        self.version += 1
        previous = self.chains[timer.key_hash]
        if previous is not timer:
            while previous.next_in_chain is not timer:
                previous = previous.next_in_chain
            previous.next_in_chain = timer.next_in_chain
        elif timer.next_in_chain is None:
            del self.chains[timer.key_hash]
        else:
            self.chains[timer.key_hash] = timer.next_in_chain
        timer.next_in_chain = None
        if self.peak_size > 8 * len(self.chains) + 256:  # deleting from a dict never shrinks its table
            version = self.version
            compacted = dict(self.chains)
            if version == self.version:
                self.chains = compacted
                self.peak_size = len(compacted)
