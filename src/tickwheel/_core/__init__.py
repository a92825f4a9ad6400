"""The timer engine. Times are integer nanoseconds, and nothing here sleeps or starts a thread.

From the top down:
- `scheduler_base`: the public scheduling methods, which validate arguments and create timers.
- `driver`: dispatches due timers. Subclasses supply the wait mechanism.
- `shard`: makes each state transition of a timer atomic.
- `timer_queue`: returns due timers in exact order.
- `timing_wheel`: stores timers by deadline, with O(1) insertion and removal.

The modules that `setup.py` lists are compiled by Cython, with C types from the `.pxd` file beside them. Each also
runs uncompiled.
"""
