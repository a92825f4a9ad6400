"""An in-memory model of one topic. A timer is either already due or at least a day away, so it needs no clock."""

import dataclasses

MAX_ATTEMPTS = 3


@dataclasses.dataclass
class Timer:
    payload: int
    is_due: bool
    is_repeat: bool
    attempt: int = 0


@dataclasses.dataclass
class Lease:
    receipt: str
    timer: Timer
    is_expired: bool = False


class Model:
    """Each dictionary is indexed by key."""

    def __init__(self):
        self.live_timers = {}
        self.dead_letters = {}
        self.leases = {}
        self.is_paused = False
        self.claim_count = 0

    def get_state(self, key):
        is_running = key in self.leases and self.leases[key].timer is self.live_timers.get(key)
        return "running" if is_running else "pending"

    def list_records(self):
        """Sorted (key, state, payload, attempt) tuples."""
        records = [(key, self.get_state(key), timer.payload, timer.attempt) for key, timer in self.live_timers.items()]
        records += [(key, "dead", timer.payload, timer.attempt) for key, timer in self.dead_letters.items()]
        return sorted(records)

    def holds_lease(self, key, receipt):
        return key in self.leases and self.leases[key].receipt == receipt

    def schedule(self, key, timer, replace):
        """Return the payload that the key then has."""
        existing = self.live_timers.get(key)
        if existing and replace and existing.is_repeat and timer.is_repeat:
            existing.payload = timer.payload
        elif replace or not existing:
            self.live_timers[key] = timer
        return self.live_timers[key].payload

    def reset(self, key, is_due):
        if key not in self.live_timers or self.get_state(key) != "pending":
            return False
        self.live_timers[key].is_due = is_due
        self.live_timers[key].attempt = 0
        return True

    def cancel(self, key):
        state = self.get_state(key)
        timer = self.live_timers.pop(key, None)
        if timer is None:
            self.dead_letters.pop(key, None)
            return False
        return state == "pending" or timer.is_repeat

    def replay(self):
        free_keys = self.dead_letters.keys() - self.live_timers.keys()
        for key in free_keys:
            self.live_timers[key] = Timer(self.dead_letters.pop(key).payload, is_due=True, is_repeat=False)
        return len(free_keys)

    def purge(self, state):
        """Return the number of timers deleted. `state` may be "all" only if there are no leases."""
        live_keys = [key for key in self.live_timers if state in ("all", self.get_state(key))]
        dead_keys = list(self.dead_letters) if state in ("all", "dead") else []
        for key in live_keys:
            del self.live_timers[key]
        for key in dead_keys:
            del self.dead_letters[key]
        if state == "all" and not self.is_paused:
            self.claim_count = 0
        return len(live_keys) + len(dead_keys)

    def has_expired_lease(self):
        return any(lease.is_expired for lease in self.leases.values())

    def start_claim(self):
        """End the expired leases, and return the keys that can be claimed."""
        if self.is_paused:
            return set()
        for key, lease in list(self.leases.items()):
            if lease.is_expired:
                # A timer whose last attempt expired is claimed once more, to become a dead letter.
                self.claim_count += self.get_state(key) == "running" and lease.timer.attempt == MAX_ATTEMPTS
                self.end_lease(key, lease.receipt, "fail")
        return {key for key, timer in self.live_timers.items() if timer.is_due and key not in self.leases}

    def lease(self, key, receipt):
        """Return the timer."""
        timer = self.live_timers[key]
        timer.attempt += 1
        self.claim_count += 1
        self.leases[key] = Lease(receipt, timer)
        return timer

    def renew(self, key, receipt, expires_immediately):
        """Return the stale receipts."""
        if not self.holds_lease(key, receipt):
            return [receipt]
        self.leases[key].is_expired = expires_immediately
        return []

    def end_lease(self, key, receipt, outcome):
        """Return the stale receipts."""
        if not self.holds_lease(key, receipt):
            return [receipt]
        is_superseded = self.get_state(key) != "running"
        timer = self.leases.pop(key).timer
        will_retry = outcome == "fail" and timer.attempt < MAX_ATTEMPTS
        if is_superseded or will_retry:
            return []
        if outcome == "release":
            timer.attempt -= 1
            return []
        if outcome != "ack":
            self.dead_letters[key] = dataclasses.replace(timer)
        timer.is_due = False
        timer.attempt = 0
        if not timer.is_repeat:
            del self.live_timers[key]
        return []
