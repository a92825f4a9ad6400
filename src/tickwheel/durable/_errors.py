"""Exceptions raised by durable timers."""

from typing import Any

from tickwheel._errors import ArgumentTypeError, ArgumentValueError

CLIENT_CLOSED_MESSAGE = "this Timers instance is closed"


class StoreError(Exception):
    """A store operation failed."""


class StoreUnavailable(StoreError):
    """The store is unreachable, locked or full. The outcome of the call is unknown, and a retry may succeed."""


class StoreRefused(StoreError):
    """The store is misconfigured or incompatible, so a retry will not succeed. The message gives the fix."""


class NonJsonPayloadError(ArgumentTypeError, ArgumentValueError):
    """A payload would not survive a round trip through JSON unchanged."""


def raise_first_error(results: list[Any]) -> list[Any]:
    """Return `results`, unless one of them is an exception."""
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
