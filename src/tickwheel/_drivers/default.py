"""The process-wide schedulers: one behind the functions of `tickwheel`, and one per NUMA node."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from tickwheel._drivers.threaded import Scheduler

MAX_THREADS = 64
NUMA_NODE_DIRECTORY = Path("/sys/devices/system/node")

shared_scheduler = Scheduler(threads=MAX_THREADS)

_schedulers_by_cpus: dict[frozenset[int] | None, Scheduler] = {}


def node_scheduler() -> Scheduler:
    """Return the shared scheduler of the NUMA node on which the caller is running, pinned to that node's CPUs."""
    topology = _read_numa_topology()
    cpus = topology.get(_load_sched_getcpu()()) if topology else None
    scheduler = _schedulers_by_cpus.get(cpus)
    if scheduler is None or scheduler._driver.shard.closed:
        new_scheduler = Scheduler(threads=MAX_THREADS, cpus=cpus)
        if scheduler is not None:
            _schedulers_by_cpus[cpus] = new_scheduler
        scheduler = _schedulers_by_cpus.setdefault(cpus, new_scheduler)  # racing first callers all get the same one
    return scheduler


@cache
def _read_numa_topology() -> dict[int, frozenset[int]]:
    """Map each CPU to the CPUs of its node. Empty if the system does not report its nodes."""
    topology: dict[int, frozenset[int]] = {}
    for node_directory in NUMA_NODE_DIRECTORY.glob("node[0-9]*"):
        cpus = frozenset(int(path.name.removeprefix("cpu")) for path in node_directory.glob("cpu[0-9]*"))
        topology.update(dict.fromkeys(cpus, cpus))
    return topology


@cache
def _load_sched_getcpu() -> Callable[[], int]:
    import ctypes

    return ctypes.PyDLL(None).sched_getcpu
