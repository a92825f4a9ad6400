"""Runs a session's operations in rounds, so that their calls of the same procedure share one statement."""

from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import apsw
from msgspec import json

from tickwheel._time.units import NEVER, NS_PER_MICROSECOND
from tickwheel.durable._errors import StoreError
from tickwheel.durable._stores.interleaving import run_interleaved, wait_for_round
from tickwheel.durable._stores.protocol import MAX_RESULT_BYTES
from tickwheel.durable._stores.sqlite.database import Database
from tickwheel.durable._stores.sqlite.procedures.common import Procedure

T = TypeVar("T")


class _Step:
    """A function of the connection. It is called again if the database is locked."""

    result: Any = None
    error: StoreError | None = None

    def __init__(self, function: Callable[[apsw.Connection], Any], is_write: bool) -> None:
        self.function = function
        self.is_write = is_write

    async def wait_for_result(self) -> Any:
        await wait_for_round()
        if self.error is not None:
            raise self.error
        return self.result


class _Batch:
    """Consecutive calls of one procedure."""

    def __init__(self, procedure: Procedure, encoded_calls: bytes, call_count: int, input_blob: bytes | None) -> None:
        self.procedure = procedure
        self.encoded_calls = bytearray(encoded_calls)  # a JSON array
        self.call_count = call_count
        self.input_blob = input_blob


class Pipeline:
    def __init__(self, database: Database, wall_ns: Callable[[], int], is_durable: bool) -> None:
        self.notifications: dict[str, int] = {}  # topic -> available_at_us; to be sent after the commit
        self.is_interleaving = False  # while there is only one operation, its steps run at once
        self._database = database
        self._wall_ns = wall_ns
        self._is_durable = is_durable
        self._steps: list[_Step] = []
        self._open_batch: _Batch | None = None  # the batch of the last step

    def get_now_us(self) -> int:
        return self._wall_ns() // NS_PER_MICROSECOND

    def add_notification(self, topic: str, available_at_us: int) -> None:
        if available_at_us < self.notifications.get(topic, NEVER):
            self.notifications[topic] = available_at_us

    def run_operations(self, operations: Sequence[Callable[[T], Coroutine[Any, Any, Any]]], argument: T) -> list[Any]:
        """Return the result or the Exception of each operation."""
        self.is_interleaving = len(operations) != 1
        main = run_interleaved(operations, argument) if self.is_interleaving else operations[0](argument)
        while True:
            try:
                main.send(None)
            except StopIteration as stop:
                results: list[Any] = [stop.value] if len(operations) == 1 else stop.value
                return results
            except Exception as error:
                return [error]
            self._run_round()

    async def call_function(self, function: Callable[[apsw.Connection], T], is_write: bool = False) -> T:
        if not self.is_interleaving:
            return self._database.run_step(function, is_write)
        self._open_batch = None
        self._steps.append(_Step(function, is_write))
        result: T = await self._steps[-1].wait_for_result()
        return result

    async def call_procedure(
        self, procedure: Procedure, calls: Sequence[Sequence[object]], input_blob: bytes | None = None
    ) -> list[Any]:
        """Each call is a topic and then the other arguments. Returns the result of each."""
        if not calls:
            return []
        encoded_calls = json.encode(calls)
        batch = self._open_batch
        if batch is not None and batch.procedure is procedure and len(batch.encoded_calls) < MAX_RESULT_BYTES:
            start = batch.call_count
            batch.encoded_calls[-1:] = b"," + encoded_calls[1:]
            batch.call_count += len(calls)
        else:
            start = 0
            batch = _Batch(procedure, encoded_calls, len(calls), input_blob)
            if not self.is_interleaving:
                return self._database.run_step(partial(self._run_batch, batch), True)
            self._open_batch = batch if input_blob is None else None
            self._steps.append(_Step(partial(self._run_batch, batch), is_write=True))
        results: list[Any] = await self._steps[-1].wait_for_result()
        return results[start : start + len(calls)]

    def _run_round(self) -> None:
        """Each step commits or fails by itself, unless a transaction lets several share a sync."""
        steps, self._steps, self._open_batch = self._steps, [], None
        if self._is_durable and sum([step.is_write for step in steps]) > 1:
            self._run_in_transactions(steps)
            return
        for step in steps:
            try:
                step.result = self._database.run_step(step.function, step.is_write)
            except StoreError as error:
                step.error = error

    def _run_in_transactions(self, steps: list[_Step]) -> None:
        """An error fails every step that has not been committed."""
        try:
            while steps:
                results = self._database.run_transaction([step.function for step in steps])
                for step, result in zip(steps, results, strict=False):
                    step.result = result
                steps = steps[len(results) :]
        except StoreError as error:
            for step in steps:
                step.error = error

    def _run_batch(self, batch: _Batch, connection: apsw.Connection) -> list[Any]:
        self._database.define_once(batch.procedure.definition)
        calls = batch.encoded_calls.decode()
        # The clock is read for each attempt, so that waiting for the write lock does not shorten a new lease.
        parameters = {
            "calls": calls,
            "call_count": batch.call_count,
            "now_us": self.get_now_us(),
            "input_blob": batch.input_blob,
        }
        statement = batch.procedure.single_invocation if batch.call_count == 1 else batch.procedure.invocation
        encoded_results, notifications, output_blob = connection.execute(statement, parameters).get
        for topic, available_at_us in json.decode(notifications):
            self.add_notification(topic, available_at_us)
        results: list[Any] = json.decode(encoded_results)
        if batch.procedure.has_output_blob:
            _fill_from_blob(results, output_blob or b"")
        return results


def _fill_from_blob(results: list[Any], blob: bytes) -> None:
    """Each result ends with a list of lengths. Replace them with the consecutive parts of `blob`."""
    offset = 0
    for result in results:
        offsets = list(accumulate(result[-1], initial=offset))
        result[-1] = [blob[start:end] for start, end in pairwise(offsets)]
        offset = offsets[-1]
