"""Keeps the pages of other sites from using the server through their visitor's browser.

Such a page has two ways in. It can send a request that needs no CORS preflight, which carries its
`Origin`. Or it can point its own name at this machine (DNS rebinding), which shows in `Host`.
"""

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from tokenmill.server.http.endpoint import JSON
from tokenmill.server.settings import ServerSettings
from tokenmill.utils.unicode import excerpt

# Nobody can register a name under these. Routers and Kubernetes hand out the second row.
_PRIVATE_DOMAINS = (
    *(".localhost", ".local", ".internal", ".home.arpa"),
    *(".localdomain", ".lan", ".home", ".corp", ".svc"),
)


def site_refusal(settings: ServerSettings, method: str, headers: Mapping[str, str]) -> str | None:
    """Why the request may not be answered, if it may come from another site's page."""
    host, origin = headers.get("host", ""), headers.get("origin")
    if _checks_host(settings, method, headers) and not _is_own(settings, f"//{host}"):
        return (
            f"This server does not answer to the name {excerpt(host)!r}, which could be another "
            "site's. If it is yours, add it to --allowed-hosts."
        )
    # No other site has the key.
    if origin is None or settings.api_key or _may_call(settings, origin, method, headers):
        return None
    return (
        f"This server does not answer pages of {excerpt(origin)!r}. To let them use it, add that "
        "origin to --allowed-origins."
    )


def _checks_host(settings: ServerSettings, method: str, headers: Mapping[str, str]) -> bool:
    if settings.allowed_hosts:
        return True
    if settings.api_key:
        return False
    address = parse_address(settings.host)
    is_local = address.is_loopback if address else settings.host == "localhost"
    # On a network, programs call it by names that it cannot know, so only pages are checked.
    return is_local or _is_from_plain_page(method, headers)


def _is_from_plain_page(method: str, headers: Mapping[str, str]) -> bool:
    """A page that came by HTTPS is not rebound, since its name would not match the certificate."""
    if (origin := headers.get("origin")) is not None:
        return not origin.startswith("https://")
    # A page's GET to its own site has no Origin. But a browser always names a language, and sends
    # Sec-Fetch-Mode only by HTTPS or to loopback. Node sends both, and most programs neither.
    is_read = method in ("GET", "HEAD")
    return is_read and "accept-language" in headers and "sec-fetch-mode" not in headers


def _may_call(
    settings: ServerSettings, origin: str, method: str, headers: Mapping[str, str]
) -> bool:
    if {origin, "*"}.intersection(settings.allowed_origins):
        return True
    if site := headers.get("sec-fetch-site"):  # Browsers send it only by HTTPS and to loopback.
        return site in ("same-origin", "none")
    if origin.partition("://")[2] == headers.get("host"):
        return True
    # A proxy may have rewritten Host. A page of another origin cannot read the reply to a GET,
    # and cannot send JSON without a preflight, which is refused.
    is_json = headers.get("content-type", "").partition(";")[0] == JSON
    return (method == "GET" or is_json) and "://" in origin and _is_own(settings, origin)


def _is_own(settings: ServerSettings, url: str) -> bool:
    """Whether its host is an address, a name that no site can have, or an allowed one."""
    try:
        name = (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return False
    if "." not in name or name.endswith(_PRIVATE_DOMAINS) or parse_address(name):
        return True
    return any(
        name.endswith(allowed[1:]) if allowed.startswith("*") else name == allowed
        for allowed in (*settings.allowed_hosts, settings.host.lower())
    )


def parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
