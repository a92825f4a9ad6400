"""Bearer token authentication."""

import hmac
from collections.abc import Mapping

from tickwheel.service._problems import HttpError


class TokenAuthenticator:
    """`token` authorizes every request, and `read_token` only GET requests."""

    def __init__(self, token: str, read_token: str | None) -> None:
        self._token = token.encode()
        self._read_token = None if read_token is None else read_token.encode()

    def authorize_request(self, headers: Mapping[bytes, bytes], method: str) -> None:
        """Raise `HttpError` with status 401 or 403 unless the Authorization header permits `method`."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer":
            token = token.strip()
            if hmac.compare_digest(token, self._token):
                return
            if self._read_token is not None and hmac.compare_digest(token, self._read_token):
                if method == "GET":
                    return
                raise HttpError(403, f"the token is read-only and does not permit {method}", "Authorization")
        raise HttpError(
            401,
            "the token is missing or invalid; send 'Authorization: Bearer TOKEN', or set TICKWHEEL_TOKEN"
            " (a service that generated its own token printed the path of the token file at startup)",
            "Authorization",
            {"WWW-Authenticate": "Bearer"},
        )
