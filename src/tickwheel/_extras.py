"""Reports a missing optional dependency with the command that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of the packages that `tickwheel[extra]` installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"the optional dependency {error.name} is missing; install it with: pip install 'tickwheel[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from None
