"""Creates the store that a location (a path or a URL) names."""

import os
import re
from urllib.parse import unquote

from tickwheel._drivers.manual_clock import ManualClock
from tickwheel._errors import ArgumentValueError
from tickwheel._extras import needs_extra
from tickwheel.durable._stores.protocol import Store

_SCHEME_PATTERN = r"([a-z][a-z0-9+]*)://|(sqlite|rediss?|https?):"
_SCHEMELESS_ADDRESS_PATTERN = r"(.*@)?[^/\\]*:\d+(/\d*)?(\?.*)?"  # [credentials@]host:port[/database][?options]


def get_url_scheme(location: str) -> str:
    """Return the URL scheme in lower case, or the empty string for a path."""
    match = re.match(_SCHEME_PATTERN, location, re.IGNORECASE)
    return (match[1] or match[2]).lower() if match else ""


def open_store(location: str, clock: ManualClock | None, create: bool) -> Store:
    """Does no I/O: a store connects on first use. Errors omit `location`, because it may contain a password."""
    scheme = get_url_scheme(location)
    if scheme.startswith("redis"):
        if clock is not None:
            raise ArgumentValueError("clock", "clock works only with SQLite; a Redis store uses the server's clock")
        with needs_extra("redis"):
            from tickwheel.durable._stores.redis.store import RedisStore
        return RedisStore(location, create)

    path = _resolve_sqlite_path(location, scheme)
    from tickwheel.durable._stores.sqlite.store import SqliteStore  # deferred: importing apsw enables the GIL

    return SqliteStore(path, clock, create)


def _resolve_sqlite_path(location: str, scheme: str) -> str:
    """Return an absolute path, or ":memory:"."""
    if scheme == "sqlite":
        if not location.lower().startswith("sqlite:///") or "?" in location:
            raise ArgumentValueError(
                "store", "store: a SQLite URL must be sqlite:///abs/path, with no options; or pass a plain path"
            )
        path = unquote(location[len("sqlite://") :])
        if path == "/:memory:":
            path = ":memory:"
    elif scheme or not location or "://" in location or re.fullmatch(_SCHEMELESS_ADDRESS_PATTERN, location):
        # Treating a mistyped server address as a path would silently create a local database.
        raise ArgumentValueError(
            "store",
            "store must be a file's path, sqlite:///abs/path, redis://, rediss://, redis+cluster://, "
            "redis+sentinel:// or http(s)://, without quotes",
        )
    else:
        path = location
    return path if path == ":memory:" else os.path.abspath(os.path.expanduser(path))
