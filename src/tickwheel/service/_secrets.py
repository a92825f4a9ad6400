"""API tokens and webhook secrets: reading, generating and persisting them. No error message contains a secret."""

import os
import re
import secrets
import tempfile
from base64 import b64decode, b64encode
from contextlib import suppress
from pathlib import Path

WEBHOOK_SECRET_PREFIX = "whsec_"
MIN_SIGNING_KEY_BYTES = 16
GENERATED_SECRET_BYTES = 32

_SECRET_PATTERN = re.compile("[!-~]+")  # printable ASCII without spaces


def generate_token() -> str:
    return secrets.token_urlsafe(GENERATED_SECRET_BYTES)


def generate_webhook_secret() -> str:
    return WEBHOOK_SECRET_PREFIX + b64encode(secrets.token_bytes(GENERATED_SECRET_BYTES)).decode()


def decode_webhook_secret(secret: str) -> bytes:
    """Return the HMAC key. The prefix and the base64 padding are optional."""
    encoded_key = secret.strip().removeprefix(WEBHOOK_SECRET_PREFIX)
    padding = "=" * (-len(encoded_key) % 4)
    with suppress(ValueError):
        key = b64decode(encoded_key + padding, validate=True)
        if len(key) >= MIN_SIGNING_KEY_BYTES:
            return key
    raise ValueError(
        f"a webhook secret must be {WEBHOOK_SECRET_PREFIX} followed by at least {MIN_SIGNING_KEY_BYTES} bytes"
        " in base64; generate them with `openssl rand -base64 32`"
    )


def read_environment_secret(variable_name: str) -> str | None:
    """Return None if the environment variable is unset or blank."""
    secret = os.environ.get(variable_name, "").strip()
    if secret and not _SECRET_PATTERN.fullmatch(secret):
        raise ValueError(f"{variable_name} must be printable ASCII, without spaces")
    return secret or None


def load_or_create_secret(file_name: str, new_secret: str) -> tuple[str, Path]:
    """Return the secret in the user's configuration directory, and its path. A missing file gets `new_secret`."""
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "tickwheel", file_name)
    if not path.exists():
        _create_secret_file(path, new_secret)
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise ValueError(
            f"{path} is accessible to other users; run chmod 600 on it, or delete it to generate a new secret"
        )
    secret = path.read_text("utf-8-sig").strip()
    if not _SECRET_PATTERN.fullmatch(secret):
        raise ValueError(f"{path} does not contain a valid secret; delete it to generate a new one")
    return secret, path


def _create_secret_file(path: Path, secret: str) -> None:
    """Create `path` atomically, with mode 0600."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file:
        print(secret, file=temporary_file, flush=True)
        os.fsync(temporary_file.fileno())
        # link() never overwrites, so services that start concurrently all read the secret that was linked first.
        with suppress(FileExistsError):
            os.link(temporary_file.name, path)
