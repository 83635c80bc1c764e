"""Which requests could come from another site's page. tests/server/page has real browsers'."""

import pytest

from tests.support.http_client import COMPLETIONS, MESSAGES, Call
from tokenmill.server.http.sites import site_refusal
from tokenmill.server.settings import ServerSettings

HOSTS, ORIGINS = "--allowed-hosts", "--allowed-origins"
LOCAL, JSON = "127.0.0.1:8000", {"content-type": "application/json"}
NETWORK, SAME = {"host": "0.0.0.0"}, {"sec-fetch-site": "same-origin"}


@pytest.mark.parametrize(
    ("settings", "host", "origin", "others", "flag"),
    [
        # Programs.
        *(({}, name, None, {}, None) for name in (LOCAL, "[::1]:80", "LocalHost.", "upstream", "")),
        ({}, "host.docker.internal:8000", None, {}, None),
        (NETWORK, "llm.team.svc:8000", None, {}, None),
        *(({}, name, None, {}, None) for name in ("llm.team.svc", "localhost.localdomain")),
        (NETWORK, "box.lan:8000", "http://box.lan:8000", {}, None),
        ({"host": ""}, "llm.example.com", None, {}, None),
        # The server's own page, directly and behind proxies that keep or rewrite Host.
        ({}, LOCAL, f"http://{LOCAL}", {}, None),
        (NETWORK, "192.168.1.5:8000", "http://192.168.1.5:8000", {}, None),
        ({"host": "box.example.com"}, "box.example.com", "http://box.example.com", {}, None),
        ({}, LOCAL, "https://llm.example.com", SAME, None),
        ({}, LOCAL, "http://192.168.1.5", JSON, None),
        (NETWORK, "llm.example.com", "https://llm.example.com", SAME, None),
        ({"api_key": ["k"]}, "llm.example.com", "http://llm.example.com:81", {}, None),
        (
            {"allowed_hosts": ["*.example.com"]},
            "a.example.com",
            "http://a.example.com:81",
            JSON,
            None,
        ),
        ({"allowed_hosts": ["*"]}, "any.test", None, {}, None),
        # Other sites.
        *(({}, LOCAL, site, {}, ORIGINS) for site in ("null", "", "http://127.0.0.1:3000")),
        ({}, LOCAL, "null", JSON, ORIGINS),
        ({}, LOCAL, "http://evil.test", JSON, ORIGINS),
        ({}, LOCAL, "http://10.0.0.1", {"content-type": "text/plain;application/json"}, ORIGINS),
        ({}, LOCAL, "http://localhost:3000", JSON | {"sec-fetch-site": "cross-site"}, ORIGINS),
        (NETWORK, "192.168.1.5:8000", "http://evil.test", {}, ORIGINS),
        ({"allowed_origins": ["https://app.test"]}, LOCAL, "https://app.test", {}, None),
        ({"allowed_origins": ["https://app.test"]}, LOCAL, "http://app.test", {}, ORIGINS),
        ({"allowed_origins": ["*"]}, LOCAL, "null", {}, None),
        # Rebound names.
        *(({}, name, None, {}, HOSTS) for name in ("localhost.evil.test", "127.0.0.1.test", "[")),
        ({"host": "::1"}, "evil.test", None, {"x-forwarded-host": "localhost"}, HOSTS),
        (NETWORK, "evil.test:8000", "http://evil.test:8000", JSON, HOSTS),
        (NETWORK, "evil.test:8000", "null", {}, HOSTS),
        (NETWORK | {"allowed_hosts": ["*.example.com"]}, "badexample.com", None, {}, HOSTS),
    ],
)
def test_who_is_refused_and_which_flag_would_let_them_in(settings, host, origin, others, flag):
    headers = {"host": host, **others} | ({} if origin is None else {"origin": origin})
    refusal = site_refusal(ServerSettings(**settings), "POST", headers)
    assert flag in refusal if flag else refusal is None


@pytest.mark.parametrize(
    ("headers", "is_refused"),
    [
        ({"user-agent": "Prometheus/3.0.0"}, False),
        ({"accept-language": "*", "sec-fetch-mode": "cors"}, False),  # Node's fetch.
        ({"accept-language": "en"}, True),
    ],
)
def test_on_a_network_only_a_page_cannot_read_by_an_unknown_name(headers, is_refused):
    refusal = site_refusal(ServerSettings(**NETWORK), "GET", {"host": "box.example.com", **headers})
    assert bool(refusal) == is_refused


def test_every_route_refuses_in_its_own_format_and_does_no_work(server):
    before = server.metrics()["vllm:prompt_tokens_total"]
    foreign = {"Origin": "https://evil.test", "Content-Type": "text/plain"}
    assert ORIGINS in server.post(COMPLETIONS, {"prompt": "Hi"}, foreign).error(403)["message"]
    assert server.post(MESSAGES, {}, foreign).json(403)["type"] == "error"
    for route in server.server.config.app.app.routes:
        for method in route.methods:
            call = Call(server.connect(), method, route.path, None, {"Host": "evil.test"})
            assert call.status == 403, route
            call.close()
    assert server.metrics()["vllm:prompt_tokens_total"] == before
