"""The base class of `Wheel` and `Scheduler`."""

from typing import Self

from tickwheel._core.scheduler_base import SchedulerBase


class ClosableScheduler(SchedulerBase):
    """A scheduler that owns its driver. Its length is the count of active timers, but it is truthy even when empty."""

    def __len__(self) -> int:
        return self._driver.count_pending()

    def __bool__(self) -> bool:
        return True

    def close(self) -> int:
        """Cancel the pending timers, and return the count."""
        return self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
