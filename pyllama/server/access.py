"""Who may ask: the keys, and which web pages."""

import functools
import hashlib
import hmac
import ipaddress
import re
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from pyllama._base import checks
from pyllama.dialects.errors import Refusal
from pyllama.errors import InvalidArgumentError
from pyllama.server.refusals import response_for

_NAME = r"[\w.-]+|\[[\da-f:.]+\]"
_HOST = re.compile(rf"({_NAME})(?::\d+)?", re.ASCII)
_ORIGIN = re.compile(rf"[a-z][a-z\d+.-]*://{_HOST.pattern}", re.ASCII)
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
_Header = Annotated[str | None, Depends(APIKeyHeader(name="x-api-key", auto_error=False))]
_TENANT = "pyllama.tenant"


def checked_keys(keys: str | Iterable[str]) -> list[str]:
    """A key that was read from a file may end with a line break."""
    given = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    if not given or not all(
        isinstance(k, str) and re.fullmatch(r"[!-~]+", k.strip()) for k in given
    ):
        raise InvalidArgumentError("the API key must be ASCII, with no spaces, and not empty")
    return list(dict.fromkeys(key.strip() for key in given))


def checked_origins(origins: str | Iterable[str]) -> list[str]:
    """Spelled as a browser sends them."""
    spelled = [origin.lower().rstrip("/") for origin in checks.texts("allow_origins", origins)]
    for origin in spelled:
        if origin != "*" and not _ORIGIN.fullmatch(origin):
            raise checks.invalid("an origin", "* or such as https://example.com:8443", origin)
    return [_DEFAULT_PORT.sub(r"\1\2", origin) for origin in spelled]


def checked_hosts(hosts: str | Iterable[str]) -> list[str]:
    spelled = [host.lower().rstrip(".") for host in checks.texts("allow_hosts", hosts)]
    for host in spelled:
        if not re.fullmatch(rf"\*|{_NAME}", host, re.ASCII):
            raise checks.invalid("a host", "* or a name such as example.com, with no port", host)
    return spelled


def tenants(keys: Collection[str]) -> list[str]:
    """One for each key, if there are several."""
    return [_digest(key).hex() for key in keys] if len(keys) > 1 else [""]


def tenant_of(request: Request) -> str:
    return str(request.scope.get(_TENANT, ""))


def key_check(keys: Collection[str]) -> Callable[[Request, _Bearer, _Header], Awaitable[None]]:
    known = list(zip(map(_digest, keys), tenants(keys), strict=True))

    async def require_key(request: Request, bearer: _Bearer, header: _Header) -> None:
        sent = [_digest(bearer.credentials if bearer else ""), _digest(header or "")]
        found = [who for each in sent for digest, who in known if hmac.compare_digest(each, digest)]
        if not found:
            raise Refusal(
                401,
                "the API key is missing or wrong: send 'Authorization: Bearer KEY' or 'x-api-key: KEY'",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        request.scope[_TENANT] = found[0]

    return require_key


def _digest(key: str) -> bytes:
    """Digests are of one length, so the time to compare them does not give away the key's."""
    return hashlib.sha256(key.encode()).digest()


class OwnOriginOnly:
    """CORS only hides an answer from a page, after the work is done. This refuses the request."""

    def __init__(self, app: ASGIApp, origins: Collection[str], hosts: Collection[str]) -> None:
        self._app = app
        self._origins = origins
        self._hosts = hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (objection := self._objection(scope)):
            app = response_for(Refusal(403, objection, code="origin_not_allowed"), scope)
        await app(scope, receive, send)

    def _objection(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        site = headers.get("sec-fetch-site")
        # A page that points its own name at this machine has the same origin. Only Host tells.
        if not self._is_ours(host) and (origin or site or is_loopback(_local_address(scope))):
            return f"the host {host!r} is not allowed: see --allow-host, or allow_hosts="
        if origin is None:
            is_link = scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
            is_allowed = site in (None, "none", "same-origin") or is_link
        else:
            is_allowed = origin.lower().endswith(f"://{host}") or origin in self._origins
        if is_allowed or "*" in self._origins:
            return None
        pages = f"pages from {origin or 'other sites'}"
        return f"{pages} are not allowed: see --allow-origin, or allow_origins="

    def _is_ours(self, host: str) -> bool:
        """No stranger's name server can answer for an address, or for these reserved names."""
        name = found[1].rstrip(".") if (found := _HOST.fullmatch(host)) else ""
        return (
            not host
            or not {name, "*"}.isdisjoint(self._hosts)
            or name.rpartition(".")[2] in ("localhost", "internal")  # as in host.docker.internal
            or _address(name.strip("[]")) is not None
        )


def is_loopback(text: str) -> bool:
    address = _address(text.removeprefix("::ffff:"))
    return address is not None and address.is_loopback


@functools.lru_cache(64)
def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def _local_address(scope: Scope) -> str:
    return str((scope.get("server") or [""])[0])
