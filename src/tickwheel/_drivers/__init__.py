"""Drivers: how a scheduler waits for the next deadline, and on which thread its callbacks run."""
