"""Classifies Redis errors as retryable or permanent, and translates them to `StoreError`s."""

from redis import exceptions

from tickwheel.durable._errors import StoreError, StoreRefused, StoreUnavailable
from tickwheel.durable._stores.redis.config import RedisConfig

_AUTH_ERRORS = (exceptions.AuthenticationError, exceptions.AuthorizationError)
_RETRYABLE_RESPONSE_ERRORS = (
    exceptions.AskError,  # and its subclass MovedError
    exceptions.ClusterDownError,
    exceptions.NoScriptError,
    exceptions.ReadOnlyError,
    exceptions.TryAgainError,
)
_RETRYABLE_ERROR_CODES = ("BUSY", "NOREPLICAS", "MASTERDOWN", "UNBLOCKED")


class TopologyChangeError(Exception):
    """A server is starting or changing roles, so there is no usable primary yet. Retryable."""


class LayoutChangedError(StoreUnavailable):
    """A shard's copy of the format marker is not the client's, so the script did nothing."""


class ReplicationTimeoutError(Exception):
    """Too few replicas acknowledged a write before WAIT timed out. Retryable."""


CONNECTION_ERRORS = (exceptions.RedisError, OSError, TopologyChangeError)


def is_retryable(error: Exception) -> bool:
    if isinstance(error, (*_AUTH_ERRORS, StoreRefused)):
        return False
    if isinstance(error, exceptions.ResponseError):
        return isinstance(error, _RETRYABLE_RESPONSE_ERRORS) or str(error).startswith(_RETRYABLE_ERROR_CODES)
    return "CERTIFICATE_VERIFY_FAILED" not in str(error)


def is_node_failure(error: Exception) -> bool:
    """True if the whole node is unavailable. A cut connection is not that: a resend recovers a claim's lost reply."""
    node_errors = (TimeoutError, ConnectionRefusedError, TopologyChangeError, exceptions.BusyLoadingError)
    return isinstance(error, node_errors) or str(error).startswith("BUSY")


def is_slot_migrating(reply: object) -> bool:
    return type(reply) in (exceptions.AskError, exceptions.TryAgainError)  # not MovedError, which a refresh resolves


def translate_error(error: Exception, config: RedisConfig) -> StoreError:
    """Return the exception to raise for an error that is not retryable, or that outlasted the call's deadline."""
    if isinstance(error, StoreRefused):
        return error
    message = _redact_passwords(str(error) or "timed out", config)
    if message.startswith("LAYOUT"):
        return LayoutChangedError(f"{config} has lost its data again")
    if is_retryable(error):
        return StoreUnavailable(f"{config} is unavailable: {message}")
    if isinstance(error, exceptions.OutOfMemoryError):
        return StoreUnavailable(f"{config} is out of memory, and rejects new timers until existing ones have run")
    if message.startswith("MISCONF"):
        return StoreUnavailable(f"{config} cannot write to its disk: {message}")
    if isinstance(error, _AUTH_ERRORS):
        return StoreRefused(f"{config} rejected the username and password: {message}")
    return StoreRefused(f"{config} refused the request: {message}")


def _redact_passwords(message: str, config: RedisConfig) -> str:
    """An "unknown command" error echoes the command's arguments, including those of AUTH."""
    for password in (config.credentials.password, config.sentinel_credentials.password):
        if password:
            message = message.replace(password, "***")
    return message
