"""Keep web pages from using the server. They can reach loopback too, and without a key nothing else stops them."""

import ipaddress
from contextlib import suppress

from starlette.datastructures import URL
from starlette.requests import Request

from blockzoo.options.serving import ServerOptions
from blockzoo.serving.protocol import ApiError


class Access:
    def __init__(self, options: ServerOptions, address: str) -> None:
        """`address` is the one that the server listens on."""
        self.origins = [origin.lower().rstrip("/") for origin in options.allowed_origins or ()]
        self._checks_origin = bool(self.origins) or not options.api_key
        self._hosts = {_name_in(host) for host in ("localhost", options.host, *(options.allowed_hosts or ()))}
        self._checks_host = bool(options.allowed_hosts) or (is_loopback(address) and not options.api_key)

    def check(self, request: Request) -> None:
        # A page can point its own domain at this machine. Its requests are then of one origin, but name that domain.
        host = _name_in(request.headers.get("host", "localhost"))
        origin = request.headers.get("origin")
        if self._checks_host and not (is_loopback(host) or self._hosts & {host, "*"}):
            raise ApiError(
                f"This server does not answer to the name {host!r}. Start it with --allowed-hosts and that name.",
                403,
                code="host_not_allowed",
            )
        if self._checks_origin and origin is not None and not {origin.lower(), "*"} & {*self.origins}:
            raise ApiError(
                f"This server does not answer pages of {origin!r}. Start it with --allowed-origins and that origin.",
                403,
                code="origin_not_allowed",
            )


def is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return False


def _name_in(host: str) -> str:
    """Without its port."""
    with suppress(ValueError):
        return URL(f"//{host}").hostname or host
    return host
