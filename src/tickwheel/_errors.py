"""Exceptions shared by every layer."""

from typing import Any


class TooManyTimers(RuntimeError):
    """The scheduler already holds `max_pending` timers. Nothing was changed."""


class ArgumentError(Exception):
    """An argument is invalid. Each instance is also a `ValueError` or a `TypeError`.

    field: the name of the parameter.
    item_index: in a batch call, the zero-based index of the invalid item; otherwise None.
    """

    def __init__(self, field: str, message: str, item_index: int | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.item_index = item_index

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.field, *self.args), self.__dict__


class ArgumentValueError(ArgumentError, ValueError):
    """An argument has an invalid value."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument has an invalid type."""
