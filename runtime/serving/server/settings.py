"""What the command line decides about a server. It imports no torch, so that a mistake is reported at once."""

import ipaddress
import socket

import attrs

from codegen.plan.errors import PlanError


@attrs.frozen
class Limits:
    """`context` and `cache_tokens` are None until the model and the device decide them."""

    body_bytes: int = 2 << 20
    context: int | None = None
    batch: int = 32
    queue: int = 256
    cache_tokens: int | None = None


@attrs.frozen
class Address:
    host: str
    port: int

    def resolved(self) -> tuple[socket.AddressFamily, tuple[str, int]]:
        """IPv4 where the name has both kinds."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise PlanError(f"--host {self.host[:80]!r} is no address: {error}") from None
        family, *_, address = min(found, key=lambda entry: entry[0])
        return family, (str(address[0]), self.port)

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.resolved()[1][0]).is_loopback

    def bind(self) -> socket.socket:
        """It does not listen yet, so nobody connects to a server that is still loading."""
        family, address = self.resolved()
        bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)  # asyncio sets TCP_NODELAY only for this
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            bound.bind(address)
        except OSError as error:
            bound.close()
            raise self.refusal(error) from None
        return bound

    def refusal(self, error: OSError) -> PlanError:
        return PlanError(f"cannot listen on port {self.port} of {self.host}: {error.strerror}")


@attrs.frozen
class Settings:
    name: str  # of the model, as clients give it
    address: Address
    limits: Limits = Limits()
    api_key: str | None = attrs.field(default=None, repr=False)
