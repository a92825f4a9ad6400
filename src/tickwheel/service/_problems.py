"""Converts exceptions to RFC 9457 problem responses."""

import re
from collections.abc import Mapping
from http import HTTPStatus

import msgspec
from starlette.responses import Response

from tickwheel._errors import ArgumentError
from tickwheel.durable import StoreError
from tickwheel.durable._internal import schemas, truncate_error_text

PROBLEM_MEDIA_TYPE = "application/problem+json"


class HttpError(Exception):
    """An error response. `field` names the invalid part of the request."""

    def __init__(self, status: int, detail: str, field: str | None = None, headers: Mapping[str, str] | None = None):
        title = HTTPStatus(status).phrase
        self.problem = schemas.Problem("about:blank", title, status, truncate_error_text(detail), field)
        self.headers = headers


def build_unavailable_error(detail: str) -> HttpError:
    return HttpError(503, detail, headers={"Retry-After": "1"})


def build_problem_response(error: Exception) -> Response:
    """An `HttpError` keeps its status and a `StoreError` becomes 503. Any other error is an invalid request: 400."""
    if isinstance(error, StoreError):
        error = build_unavailable_error(str(error))
    elif isinstance(error, RecursionError):
        error = HttpError(400, "payload is nested too deeply", "payload")
    elif not isinstance(error, HttpError):
        error = HttpError(400, str(error), _get_field_path(error))
    return Response(msgspec.json.encode(error.problem), error.problem.status, error.headers, PROBLEM_MEDIA_TYPE)


def _get_field_path(error: Exception) -> str:
    if isinstance(error, ArgumentError):
        return schemas.format_field_path(error)
    if isinstance(error, msgspec.ValidationError):
        return _parse_field_path(truncate_error_text(str(error))) or "body"
    return "body"


def _parse_field_path(message: str) -> str:
    """msgspec reports the path of an invalid value only in the text of its `ValidationError`."""
    path_match = re.search(r" - at `\$([^`]*)`$", message)
    path = path_match[1] if path_match else ""
    if name_match := re.match(r"Object (?:contains unknown|missing required) field `([^`]*)", message):
        path += f".{name_match[1]}"
    return path.lstrip(".")
