"""The private names of `durable` that `cli` and `service` may use. import-linter forbids importing any others."""

from tickwheel.durable._backend.protocol import Backend
from tickwheel.durable._backup import BACKUP_FILE_PREFIX, import_backup, validate_backup, write_backup
from tickwheel.durable._client import get_backend
from tickwheel.durable._concurrency import run_sync
from tickwheel.durable._http import schemas
from tickwheel.durable._models import STATES, BackupPage, Failure, RescheduleRequest, ScheduleRequest
from tickwheel.durable._receipt import group_receipts
from tickwheel.durable._serialization import encode_delivery, encode_json
from tickwheel.durable._validation import (
    MAX_BATCH_SIZE,
    MAX_LONG_POLL_SECONDS,
    MAX_REQUEST_BYTES,
    check_topic,
    parse_state,
    parse_wait_seconds,
    truncate_error_text,
)
from tickwheel.durable._worker.signals import handle_stop_signals

__all__ = [
    "BACKUP_FILE_PREFIX",
    "MAX_BATCH_SIZE",
    "MAX_LONG_POLL_SECONDS",
    "MAX_REQUEST_BYTES",
    "STATES",
    "Backend",
    "BackupPage",
    "Failure",
    "RescheduleRequest",
    "ScheduleRequest",
    "check_topic",
    "encode_delivery",
    "encode_json",
    "get_backend",
    "group_receipts",
    "handle_stop_signals",
    "import_backup",
    "parse_state",
    "parse_wait_seconds",
    "run_sync",
    "schemas",
    "truncate_error_text",
    "validate_backup",
    "write_backup",
]
