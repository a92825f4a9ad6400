"""Operations that scan a topic one page at a time: listing, purging and replaying. Each call runs in one session."""

import reprlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Collection

from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel.durable._models import State
from tickwheel.durable._rows import Row
from tickwheel.durable._stores.protocol import MAX_RESULT_BYTES, ScanScope, Session
from tickwheel.durable._validation import check_prefix

SCAN_PAGE_SIZE = 1000
MAX_SCANS_PER_PAGE = 50  # bounds the duration of a session when few rows match

# The scope that holds the rows in each state. None is any state.
SCOPE_BY_STATE: dict[State | None, ScanScope] = {None: "all", "pending": "live", "running": "running", "dead": "dead"}


def decode_cursor(cursor: str | None) -> str:
    """Convert a client's cursor, which is safe in a URL, to the store's."""
    if not cursor:
        return ""
    if not isinstance(cursor, str):
        raise ArgumentTypeError("cursor", f"cursor must be a string, not {reprlib.repr(cursor)}")
    try:
        store_cursor = check_prefix(urlsafe_b64decode(cursor + "==").decode())
    except ValueError:
        store_cursor = ""
    if not store_cursor:
        raise ArgumentValueError(
            "cursor", f"cursor {reprlib.repr(cursor)} is invalid; use the cursor of the previous page"
        )
    return store_cursor


async def list_page(
    topic: str, state: State | None, prefix: str, store_cursor: str, limit: int, session: Session
) -> tuple[list[Row], str | None]:
    """About `limit` rows, and the client's next cursor, which is None after the last page."""
    rows: list[Row] = []
    for _ in range(MAX_SCANS_PER_PAGE):
        scanned_rows, next_store_cursor = await session.scan_rows(
            topic, SCOPE_BY_STATE[state], prefix, store_cursor, limit - len(rows)
        )
        rows += scanned_rows if state is None else [row for row in scanned_rows if row.state == state]
        if next_store_cursor is None:
            return rows, None
        store_cursor = next_store_cursor
        if len(rows) >= limit or sum([len(row.body) for row in rows]) > MAX_RESULT_BYTES:
            break
    return rows, urlsafe_b64encode(store_cursor.encode()).decode().rstrip("=")


async def purge_page(
    topic: str, scope: ScanScope, states: Collection[State], store_cursor: str, session: Session
) -> tuple[int, str | None]:
    """Delete the rows of one page that are in `states`. Returns their count and the store's next cursor."""
    keys, next_store_cursor = await _scan_keys(session, topic, scope, store_cursor)
    deleted_count = sum(map(bool, await session.delete_timers(topic, keys, states))) if keys else 0
    return deleted_count, next_store_cursor


async def replay_page(topic: str, store_cursor: str, session: Session) -> tuple[int, str | None]:
    """Replay one page of dead letters. Returns the count replayed and the store's next cursor."""
    keys, next_store_cursor = await _scan_keys(session, topic, "dead", store_cursor)
    replayed_count = await session.replay_dead_letters(topic, keys) if keys else 0
    return replayed_count, next_store_cursor


async def _scan_keys(session: Session, topic: str, scope: ScanScope, store_cursor: str) -> tuple[list[str], str | None]:
    """The distinct keys of one page, and the store's next cursor."""
    rows, next_store_cursor = await session.scan_rows(topic, scope, "", store_cursor, SCAN_PAGE_SIZE)
    return list({row.key: None for row in rows}), next_store_cursor
