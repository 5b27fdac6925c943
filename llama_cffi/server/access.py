"""Access control: checks of the listening address, `Host`, `Origin` and API key."""

import hmac
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from llama_cffi.server.errors import ApiError
from llama_cffi.server.settings import Settings

_FORWARDING_HEADERS = ("forwarded", "via", "x-real-ip", "true-client-ip", "cf-connecting-ip")


def check_request_source(connection: HTTPConnection, settings: Settings) -> None:
    """Reject unauthenticated remote clients, DNS rebinding and cross-origin browser requests."""
    if not settings.may_be_exposed and (evidence := _describe_remote_source(connection)):
        raise ApiError(
            403,
            "forbidden",
            f"this request is remote ({evidence}), so the server needs api_key (--api-key) "
            "or allow_unauthenticated (--allow-unauthenticated)",
        )
    host = connection.headers.get("host", "localhost").lower()
    if not _is_allowed_host(host, settings):
        raise ApiError(403, "forbidden", f"Host {host!r} is not in allowed_hosts (--allow-host)")
    origin = connection.headers.get("origin")
    allowed_origins = (f"http://{host}", f"https://{host}", *settings.allowed_origins)
    if not (origin is None or origin.lower() in allowed_origins or "*" in allowed_origins):
        message = f"Origin {origin!r} is not in allowed_origins (--allow-origin)"
        raise ApiError(403, "forbidden", message)


def authenticate(connection: HTTPConnection, settings: Settings) -> str | None:
    """Return the API key that the client presented, or None if the server has no keys."""
    if not settings.api_keys:
        return None
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    header_values = [
        token if scheme.lower() == "bearer" else "",
        connection.headers.get("x-api-key", ""),  # Anthropic's clients
    ]
    client_keys = [value.strip().encode("latin-1") for value in header_values]
    # Browsers cannot set the headers of a WebSocket handshake.
    if not any(client_keys) and connection.scope["type"] == "websocket":
        client_keys = [connection.query_params.get("api_key", "").encode()]
    for api_key in settings.api_keys:
        if any(hmac.compare_digest(key, api_key.encode()) for key in client_keys):
            return api_key
    raise ApiError(401, "invalid_api_key", "the API key is missing or invalid")


def is_external_address(local_address: str) -> bool:
    """Return True if `local_address` is an IP address other than loopback."""
    address = _parse_ip_address(local_address)
    return address is not None and not address.is_loopback


def _describe_remote_source(connection: HTTPConnection) -> str | None:
    """Return why the request counts as remote, or None if it is local."""
    local_address, _ = connection.scope.get("server") or ("", None)
    if is_external_address(local_address):
        return "it did not arrive on loopback"
    # A reverse proxy on this machine connects over loopback on behalf of remote clients.
    for name in connection.headers:
        if name in _FORWARDING_HEADERS or name.startswith("x-forwarded-"):
            return f"it has the proxy header {name!r}"
    return None


def _is_allowed_host(host: str, settings: Settings) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    # DNS rebinding requires a host name, so every IP address is safe.
    allowed_names = ["localhost", *map(str.lower, settings.allowed_hosts)]
    return name in allowed_names or "*" in allowed_names or _parse_ip_address(name) is not None


def _parse_ip_address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
