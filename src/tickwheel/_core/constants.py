"""Values of a timer's integer fields. They are not enums, so that compiled modules can declare them as C integers."""

# Timer.state. A timer is active while state < DONE.
PENDING = 0
RUNNING = 1  # only for a timer with a ScheduleState; any other goes directly from PENDING to DONE
DONE = 2
CANCELLED = 3

# Timer.callback_kind
FUNCTION = 0
COROUTINE = 1
HANDLE = 2  # replaces an asyncio.TimerHandle, and keeps its semantics

# Timer.location: the container that holds the timer. A value from 0 up is an index into TimingWheel.slots.
IN_SORTED_BATCH = -5
IN_EXECUTOR_QUEUE = -4
IN_PRIORITY_HEAP = -3
IN_CURRENT_TICK_HEAP = -2
NOT_QUEUED = -1
PARKED = 0  # active, but not waiting for a time: running, waiting for its task to start, or with deadline NEVER
NEXT_PASS = 1  # due, but scheduled during the current dispatch pass, and so postponed to the next
FIRST_LEVEL_SLOT = 2  # slots from this index on belong to the levels of the wheel
