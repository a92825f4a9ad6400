"""Helpers for testing programs that use timers."""

from tickwheel._drivers.manual_clock import ManualClock

__all__ = ["ManualClock"]
