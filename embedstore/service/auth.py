"""Check the host, origin and token of HTTP requests and WebSockets before they are routed."""

import hmac
import ipaddress
import socket
import time
from collections.abc import Callable, Collection
from urllib.parse import parse_qsl, urlencode, urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from embedstore.option_names import format_command

_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src data:; media-src blob:; frame-ancestors 'none'; "
    "base-uri 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


def is_loopback(host: str) -> bool:
    address = _parse_ip_address(host)
    return host == "localhost" or (address is not None and address.is_loopback)


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


class AuthMiddleware:
    """Rejects unauthorised requests, and adds security headers to every HTTP response.

    `public_paths` need no token: they expose nothing of the store, and a browser cannot attach a
    token when it loads them. The token is a bearer token or the query parameter `token`, since a
    browser cannot add a header to a WebSocket either. `on_response` receives each response's route,
    status and seconds.
    """

    def __init__(
        self,
        app: ASGIApp,
        token: str | None,
        allowed_hosts: Collection[str],
        public_paths: Collection[str],
        on_response: Callable[[str, int, float], None],
    ) -> None:
        self._app = app
        self._token = token
        self._allowed_hosts = {host.lower() for host in (*allowed_hosts, socket.gethostname())}
        self._public_paths = public_paths
        self._on_response = on_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        start_time = time.perf_counter()

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *Headers(_SECURITY_HEADERS).raw]
                # The route's template is reported, because the actual path can contain an id.
                route = getattr(scope.get("route"), "path", "other")
                self._on_response(route, message["status"], time.perf_counter() - start_time)
            await send(message)

        error = self._find_auth_error(scope, _pop_query_token(scope))
        if error is None:
            await self._app(scope, receive, send_with_headers)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": WS_1008_POLICY_VIOLATION})
        else:
            response = JSONResponse({"error": error.detail}, error.status_code, error.headers)
            await response(scope, receive, send_with_headers)

    def _find_auth_error(self, scope: Scope, query_token: str) -> HTTPException | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        if not self._is_allowed_host(host):
            command = format_command("serve", allow_host="NAME")
            return HTTPException(403, f"This host name is not allowed. See {command}.")
        is_public = scope["path"] in self._public_paths and scope.get("method") in ("GET", "HEAD")
        origin = headers.get("origin", f"http://{host}").lower()
        is_cross_origin = origin not in (f"http://{host}", f"https://{host}")
        is_cross_site = headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
        if is_cross_origin or (is_cross_site and not is_public):
            return HTTPException(403, "Requests from other sites are not allowed.")
        if self._token and not is_public and not _has_token(headers, query_token, self._token):
            message = (
                "Send the token, which is in the URL that the server printed or in its "
                "EMBEDSTORE_TOKEN, as `Authorization: Bearer TOKEN`."
            )
            return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return None

    def _is_allowed_host(self, host_header: str) -> bool:
        try:
            hostname = urlsplit(f"//{host_header}").hostname or ""
        except ValueError:
            hostname = ""
        if is_loopback(hostname):
            return True
        # DNS rebinding needs a domain name, so an IP address needs no entry in the allowlist.
        is_known = hostname in self._allowed_hosts or _parse_ip_address(hostname) is not None
        return is_known and bool(self._token)


def _pop_query_token(scope: Scope) -> str:
    """Remove the parameter `token` from the query, so that no route sees it, and return it."""
    # Latin-1 preserves every byte of the other parameters.
    query = scope["query_string"].decode("latin-1")
    parameters = parse_qsl(query, keep_blank_values=True, encoding="latin-1")
    token = dict(parameters).get("token")
    if token is not None:
        other_parameters = [(name, value) for name, value in parameters if name != "token"]
        scope["query_string"] = urlencode(other_parameters, encoding="latin-1").encode()
    return token or ""


def _has_token(headers: Headers, query_token: str, token: str) -> bool:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    bearer_token = credentials if scheme.lower() == "bearer" else ""
    return any(
        hmac.compare_digest(candidate.encode(), token.encode())
        for candidate in (bearer_token, query_token)
    )
