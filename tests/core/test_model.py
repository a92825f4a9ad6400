"""Model-based tests: `Wheel` must behave like a sorted list, and keep its internal invariants after every step."""

import random
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import pytest

from tickwheel import Wheel
from tickwheel._core.constants import PENDING
from tickwheel._time.units import NEVER
from tickwheel.testing import ManualClock

DEFAULT_TICK_NS = 2**20


def format_duration(duration_ns):
    """A duration string that is exact, which a float number of seconds would not be."""
    return "inf" if duration_ns == NEVER else f"{duration_ns // 1000}.{duration_ns % 1000:03}us"


@dataclass(eq=False)
class ModelTimer:
    model: "ListModel"
    callback: object
    key: object
    priority: int
    interval_ns: int
    deadline_ns: int = 0
    sequence: int = 0

    def cancel(self):
        was_active = self in self.model.timers
        if was_active:
            self.model.timers.remove(self)
        return was_active


class ListModel:
    """The reference implementation: a list that is searched for the next timer to run."""

    def __init__(self, start_ns, on_error):
        self.now_ns = start_ns
        self.on_error = on_error
        self.timers = []
        self.last_sequence = 0

    def __len__(self):
        return len(self.timers)

    def add_timer(self, delay_ns, callback, *, interval_ns=0, key=None, priority=0):
        self.cancel_key(key)
        timer = ModelTimer(self, callback, key, priority, interval_ns)
        self.timers.append(timer)
        self.reset_timer(timer, delay_ns)
        return timer

    def reset_timer(self, timer, delay_ns):
        if timer not in self.timers:
            return False
        self.last_sequence += 1
        timer.sequence = self.last_sequence
        timer.deadline_ns = min(self.now_ns + delay_ns, NEVER)
        return True

    def cancel_key(self, key):
        return key is not None and any(timer.key == key and timer.cancel() for timer in self.timers[:])

    def stall(self, duration_ns):
        """Move the clock in one jump, then run one dispatch pass. Timers scheduled during a pass wait for the next."""
        self.now_ns += duration_ns
        sequence_limit = self.last_sequence
        while due_timers := [
            timer for timer in self.timers if timer.deadline_ns <= self.now_ns and timer.sequence <= sequence_limit
        ]:
            self._run_timer(min(due_timers, key=lambda timer: (-timer.priority, timer.deadline_ns, timer.sequence)))

    def advance(self, duration_ns):
        """Move the clock, stopping at each deadline to run a dispatch pass."""
        end_ns = self.now_ns + duration_ns
        while (deadline_ns := min((timer.deadline_ns for timer in self.timers), default=NEVER)) <= end_ns:
            self.stall(max(deadline_ns - self.now_ns, 0))
        self.now_ns = end_ns

    def check_invariants(self):
        """A list has none."""

    def _run_timer(self, timer):
        sequence = timer.sequence
        lateness_ns = self.now_ns - timer.deadline_ns
        if not timer.interval_ns:
            timer.cancel()
        try:
            timer.callback()
        except KeyError as error:
            self.on_error(timer, error)
        was_reset = timer.sequence != sequence
        if timer.interval_ns and not was_reset:
            self.reset_timer(timer, timer.interval_ns - lateness_ns % timer.interval_ns)


class WheelUnderTest:
    """A `Wheel` on a manual clock, with the interface of `ListModel`."""

    def __init__(self, start_ns, on_error, **geometry):
        self.clock = ManualClock()
        self.clock.stall(format_duration(start_ns))
        self.wheel = Wheel(**geometry, clock=self.clock, on_error=on_error)

    def __len__(self):
        return len(self.wheel)

    @property
    def now_ns(self):
        return self.clock.now_ns()

    def add_timer(self, delay_ns, callback, *, interval_ns=0, key=None, priority=0):
        delay = format_duration(delay_ns)
        if interval_ns:
            return self.wheel.call_every(
                format_duration(interval_ns), callback, first=delay, key=key, priority=priority
            )
        return self.wheel.call_later(delay, callback, key=key, priority=priority)

    def reset_timer(self, timer, delay_ns):
        return timer.reset(format_duration(delay_ns))

    def cancel_key(self, key):
        return self.wheel.cancel(key)

    def stall(self, duration_ns):
        self.clock.stall(format_duration(duration_ns))

    def advance(self, duration_ns):
        self.clock.advance(format_duration(duration_ns))

    def check_invariants(self):
        queue = self.wheel._driver.shard.queue
        stored_count = (
            check_heap(queue.current_tick_heap, lambda timer: (timer.deadline_ns, timer.sequence))
            + check_heap(queue.priority_heap, lambda timer: (-timer.priority, timer.deadline_ns, timer.sequence))
            + check_sorted_batch(queue.sorted_batch)
            + check_timing_wheel(queue.wheel)
        )
        assert stored_count == len(self.wheel)


def check_heap(heap, get_sort_key):
    """Assert the heap property and each timer's index. Returns the timer count."""
    sort_keys = [get_sort_key(timer) for timer in heap.timers]
    assert all(sort_keys[(index - 1) // 2] < sort_keys[index] for index in range(1, len(sort_keys)))
    assert [timer.index for timer in heap.timers] == list(range(len(sort_keys)))
    return len(sort_keys)


def check_sorted_batch(batch):
    """Assert the order and each timer's index. Returns the timer count."""
    timers = list(filter(None, batch.timers))
    assert timers == sorted(timers, key=lambda timer: (timer.deadline_ns, timer.sequence))
    assert all(batch.timers[timer.index] is timer for timer in timers)
    return batch.count


def check_timing_wheel(timing_wheel):
    """Assert that each timer is in a valid slot, and that the occupancy records match. Returns the timer count."""
    timer_count = 0
    for slot in filter(None, timing_wheel.slots):
        assert not any(slot.timers[slot.count :])
        timer_count += slot.count
        for index, timer in enumerate(slot.timers[: slot.count]):
            assert timer.location == slot.index
            assert timer.index == index
            assert timer.state == PENDING
            assert slot.earliest_ns <= timer.deadline_ns
        if level := slot.level:
            assert timing_wheel.occupied[slot.index] == bool(slot.count)
            if slot.count:
                span_index = max(slot.earliest_ns, timing_wheel.cursor_ns) >> level.shift
                assert timing_wheel.earliest_ns <= slot.earliest_ns
                assert span_index % level.slot_count == slot.index - level.offset
                assert level.upper is None or span_index - (timing_wheel.cursor_ns >> level.shift) < level.slot_count
    for level in timing_wheel.levels:
        assert level.occupied_count == timing_wheel.occupied[level.offset : level.offset + level.slot_count].count(1)
    return timer_count


def run_random_operations(create_scheduler, seed):
    """Apply random operations, from callbacks too, and return a trace of every observable result.

    For one `seed`, two implementations receive the same operations for as long as their results agree.
    """
    rng = random.Random(seed)
    trace, timers = [], []
    remaining_nested_operations = 600
    start_ns = rng.choice([0, 1, 2**20 - 1, 2**40 - 3, rng.getrandbits(50), 2**62 - 5])
    scheduler = create_scheduler(start_ns, lambda timer, error: trace.append(("error", *error.args)))
    duration_bits = rng.choice([12, 24, 32, 44])
    priorities = rng.choice([[0], [0, 0, 0, 1, -1, 7]])

    def choose_duration_ns():
        return rng.choice([0, 2 ** rng.randrange(duration_bits) + rng.randint(-1, 1), rng.getrandbits(duration_bits)])

    def apply_random_operation():
        selector = rng.random()
        key = rng.choice([None, None, rng.randrange(8)])
        delay_ns = NEVER if rng.random() < 0.02 else choose_duration_ns()
        if selector < 0.55 or not timers:
            interval_ns = 2 ** (duration_bits - 3) + choose_duration_ns() if rng.random() < 0.1 else 0
            callback = partial(on_timer, len(timers))
            priority = rng.choice(priorities)
            timers.append(scheduler.add_timer(delay_ns, callback, interval_ns=interval_ns, key=key, priority=priority))
        elif selector < 0.8:
            trace.append(scheduler.reset_timer(rng.choice(timers[-30:]), delay_ns))
        elif key is None:
            trace.append(rng.choice(timers[-30:]).cancel())
        else:
            trace.append(scheduler.cancel_key(key))

    def on_timer(timer_id):
        nonlocal remaining_nested_operations
        trace.append((timer_id, scheduler.now_ns))
        while remaining_nested_operations and rng.random() < 0.4:
            remaining_nested_operations -= 1
            apply_random_operation()
        if rng.random() < 0.1:
            raise KeyError(timer_id)

    for _ in range(200):
        if rng.random() < 0.75:
            apply_random_operation()
        else:
            rng.choice([scheduler.advance, scheduler.stall])(choose_duration_ns())
        trace.append(len(scheduler))
        scheduler.check_invariants()
    return trace


GEOMETRIES = [
    {},
    {"slots": (512,)},
    {"slots": (512, 64, 64)},
    {"tick": 1e-9, "slots": (2, 2, 2)},
    {"tick": 1e-6, "slots": (1,)},
    {"tick": 1e-7, "slots": (3, 5, 7, 2)},
    {"tick": "1h", "slots": (4, 4)},
    {"tick": 1e-9, "slots": (8,) * 30},
]


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 25), marks=pytest.mark.stress)], ids=["short", "long"]
)
def test_random_operations_match_the_model(geometry, seeds):
    callback_event_count = 0
    for seed in seeds:
        expected = run_random_operations(ListModel, seed)
        actual = run_random_operations(partial(WheelUnderTest, **geometry), seed)
        assert actual == expected, f"seed={seed}"
        callback_event_count += sum(isinstance(event, tuple) for event in actual)
    assert callback_event_count > 40 * len(seeds)


def test_large_slot_cascades_early_in_bounded_steps():
    subject = WheelUnderTest(0, None)
    wheel, clock = subject.wheel, subject.clock
    rng = random.Random(1)
    fire_times_ns = []
    timers = [
        wheel.call_later(rng.uniform(52, 53), lambda: fire_times_ns.append(clock.now_ns())) for _ in range(20_000)
    ]
    for timer in timers[::10]:
        timer.reset(rng.uniform(52.5, 900))
    upper_level_counts = [wheel.stats().levels[2].timers]
    while clock.now() < 51:
        clock.stall(wheel.timeout())
        upper_level_counts.append(wheel.stats().levels[2].timers)
    subject.check_invariants()
    assert upper_level_counts[0] == 20_000
    assert upper_level_counts[-1] <= 2000
    assert max(before - after for before, after in pairwise(upper_level_counts)) <= 2048
    clock.advance(900)
    assert fire_times_ns == sorted(timer.deadline_ns for timer in timers)


@pytest.mark.parametrize("start_ns", [0, 1, 2**20 - 1, 2**28 + 5, 2**35 - 1, 123_456_789_012_345])
@pytest.mark.parametrize("slots", [(512,), (512, 64, 64), (256, 64, 64, 64, 64, 64, 64)], ids=str)
def test_delays_at_level_boundaries_fire_once_at_their_deadlines(start_ns, slots):
    subject = WheelUnderTest(start_ns, None, slots=slots)
    elapsed_ns = []
    spans_ns = [DEFAULT_TICK_NS * 512, *(round(level.width * 1e9) for level in subject.wheel.stats().levels)]
    delays_ns = [
        span_ns * rotation_count + tick_offset * DEFAULT_TICK_NS
        for span_ns in spans_ns
        for rotation_count in (1, 2, 3)
        for tick_offset in (-1, 0, 1)
    ]
    for delay_ns in delays_ns:
        subject.add_timer(delay_ns, lambda: elapsed_ns.append(subject.now_ns - start_ns))
    subject.advance(max(delays_ns))
    assert elapsed_ns == sorted(delays_ns)


@pytest.mark.parametrize("deadline_range_ns", [0, 1, 3, 1000, 900_000])
def test_many_timers_in_one_tick_match_the_model(deadline_range_ns):
    def record_trace(create_scheduler):
        rng = random.Random(deadline_range_ns)
        scheduler = create_scheduler(2**30, None)
        trace = []

        def choose_delay_ns():
            return 50_000 + rng.choice([0, rng.randint(0, deadline_range_ns)])

        def on_timer(timer_id):
            trace.append((timer_id, scheduler.now_ns))
            if rng.random() < 0.2:
                operations = [rng.choice(timers).cancel, partial(scheduler.reset_timer, timers[timer_id - 9], 5)]
                trace.append(rng.choice(operations)())

        timers = [scheduler.add_timer(choose_delay_ns(), partial(on_timer, timer_id)) for timer_id in range(600)]
        for timer in rng.sample(timers, 300):
            scheduler.reset_timer(timer, choose_delay_ns())
        for duration_ns in (50_000, 2, 10**7):
            scheduler.advance(duration_ns)
            scheduler.check_invariants()
        return trace

    assert record_trace(WheelUnderTest) == record_trace(ListModel)
