"""The service's configuration file. The field names of these structs are its TOML keys."""

import tomllib
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from yarl import URL

from tickwheel._time.durations import parse_positive_ns
from tickwheel.durable._internal import MAX_BATCH_SIZE, check_topic
from tickwheel.service._secrets import decode_webhook_secret


class WebhookConfig(Struct, forbid_unknown_fields=True):
    topic: str
    url: str
    secrets: Annotated[list[str], Meta(max_length=2)] = []
    timeout: float | str = "15s"
    concurrency: Annotated[int, Meta(ge=1, le=MAX_BATCH_SIZE)] = 64

    def __post_init__(self) -> None:
        self.topic = check_topic(self.topic.strip())
        self.url = self.url.strip()
        parse_positive_ns(self.timeout, "timeout")
        for secret in self.secrets:
            decode_webhook_secret(secret)
        if not _is_http_url(self.url):  # the message omits the URL, which may contain a secret
            raise ValueError(f"url of the webhook for {self.topic} must be http://host/path or https://host/path")


class Config(Struct, forbid_unknown_fields=True):
    store: str | None = None
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8474
    webhook: list[WebhookConfig] = []


def read_config(path: Path) -> Config:
    try:
        return msgspec.convert(tomllib.loads(path.read_text("utf-8-sig")), Config)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        hint = "; start each webhook with [[webhook]]" if str(error).endswith("`$.webhook`") else ""
        raise ValueError(f"{path} is not a valid TOML configuration for tickwheel: {error}{hint}") from None


def _is_http_url(text: str) -> bool:
    try:
        url = URL(text)
        return url.scheme in ("http", "https") and bool(url.host)
    except ValueError:
        return False
