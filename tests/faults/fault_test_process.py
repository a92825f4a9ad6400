"""A child process of `ProcessGroup`: `fault_test_process.py ROLE STORE LOG_DIRECTORY LEASE_SECONDS`.

Roles:
    producer  schedules one-shots until it is killed, and cancels every fourth
    worker    sleeps for each delivery's payload in seconds; "poison" kills the process, and "suspend" stops it
    declarer  forks; both processes then schedule the same repeat and act as workers

Events, one per line in LOG_DIRECTORY/PID.events:
    accepted KEY                    schedule() returned
    cancelling KEY                  cancel() is about to be called
    cancelled KEY                   cancel() returned True
    too_late KEY                    cancel() returned False
    unknown KEY                     schedule() or cancel() raised StoreUnavailable
    ready PID                       a worker is about to start
    ran KEY ATTEMPT WAS_DUE ID      a handler started
"""

import itertools
import os
import random
import signal
import sys
import time

from tickwheel.durable import StoreUnavailable, Timers, Worker

role, store, log_directory, lease_seconds = sys.argv[1:]


def open_event_log():
    return os.open(f"{log_directory}/{os.getpid()}.events", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def log_event(*fields):
    """Use one unbuffered write, so that SIGKILL cannot lose an event or interleave two."""
    os.write(log_fd, " ".join(map(str, fields)).encode() + b"\n")


def run_producer():
    for index in itertools.count():
        key = f"{os.getpid()}-{index}"
        try:
            timers.schedule("t", key=key, delay=0 if index % 8 == 0 else random.random() / 5)
            log_event("accepted", key)
            if index % 4 == 0:
                time.sleep(random.random() / 200)  # so that a worker may claim it first
                log_event("cancelling", key)
                log_event("cancelled" if timers.cancel("t", key) else "too_late", key)
        except StoreUnavailable:
            log_event("unknown", key)
        time.sleep(0.002)


def handle_delivery(delivery):
    was_due = time.time() >= delivery.due.timestamp()
    log_event("ran", delivery.key, delivery.attempt, was_due, delivery.id)
    if delivery.payload == "poison":
        signal.raise_signal(signal.SIGKILL)
    elif delivery.payload == "suspend":
        signal.raise_signal(signal.SIGSTOP)
    else:
        time.sleep(delivery.payload or 0)


def run_worker():
    worker = Worker(timers, lease=float(lease_seconds))
    worker.handler("t")(handle_delivery)
    log_event("ready", os.getpid())
    worker.run()


timers = Timers(store)
log_fd = open_event_log()
if role == "producer":
    run_producer()
if role == "declarer":
    timers.ping()  # connect first, so that the child inherits an open connection
    if os.fork() == 0:
        log_fd = open_event_log()
    timers.schedule("t", key="repeat", every=0.1, on_missed="all")
run_worker()
