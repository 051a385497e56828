"""Who may use the server."""

import hashlib
import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from codegen.runtime.serving.server.errors import ApiError
from codegen.runtime.serving.server.settings import Settings


class Access:
    """Without a key, any program that reaches the port may, but no web page that the user has open."""

    def __init__(self, settings: Settings) -> None:
        self._key = settings.api_key and hashlib.sha256(settings.api_key.encode()).digest()
        self._host, self._is_loopback = settings.address.host.lower(), settings.address.is_loopback

    def check(self, headers: Mapping[str, str]) -> None:
        if self._key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            digest = hashlib.sha256(given.strip().encode("latin-1")).digest()  # which hides the key's length too
            if not (hmac.compare_digest(digest, self._key) and scheme.lower() == "bearer"):
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        elif "origin" in headers:
            raise ApiError(403, "a server without an API key takes no requests from web pages")
        elif self._is_loopback and not self._is_own(headers.get("host", "localhost")):
            # A page's own name can be made to lead here, and the browser then sees no other origin.
            raise ApiError(403, "a server on loopback without an API key answers only to a loopback Host header")

    def _is_own(self, header: str) -> bool:
        try:
            name = urlsplit(f"//{header}").hostname or ""
            return name in ("localhost", self._host) or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False
