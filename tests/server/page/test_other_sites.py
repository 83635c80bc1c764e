"""What a page of another site can do in Chromium. Every site here is on loopback."""

import contextlib
import http.server
import threading

import pytest
from playwright.sync_api import expect

from tests.support.http_client import COMPLETIONS, Call

POST = """([url, mode]) => fetch(url, {method: "POST", mode, body: '{"prompt": "Hi"}'})
    .then((reply) => reply.status)"""
GET = "([url, headers]) => fetch(url, {headers}).then((reply) => reply.status)"


@contextlib.contextmanager
def other_site(behind=None):
    """Yields the port of a blank page. With `behind`, it is a proxy that rewrites Host."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            status, kind, body = 200, "text/html", b""
            if behind:
                sent = self.rfile.read(int(self.headers["content-length"] or 0))
                del self.headers["host"]
                call = Call(behind.connect(), self.command, self.path, sent, dict(self.headers))
                status, kind, body = call.status, call.response.headers["content-type"], call.body
            self.send_response(status)
            self.send_header("content-type", kind)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield site.server_port
        finally:
            site.shutdown()


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "evil.test"])
def test_another_site_cannot_make_the_server_work(page, server, name):
    before = server.metrics()["vllm:prompt_tokens_total"]
    with other_site() as port:
        page.goto(f"http://{name}:{port}/")
        with page.expect_response(f"**{COMPLETIONS}") as sent:
            page.evaluate(POST, [server.url + COMPLETIONS, "no-cors"])
    assert sent.value.status == 403
    assert server.metrics()["vllm:prompt_tokens_total"] == before


def test_a_site_that_is_allowed_can(page, start_server):
    with other_site() as port:
        server = start_server(allowed_origins=[f"http://app.test:{port}"])
        page.goto(f"http://app.test:{port}/")
        assert page.evaluate(POST, [server.url + COMPLETIONS, "cors"]) == 200


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_a_name_that_was_pointed_at_the_server_cannot(page, start_server, host):
    server = start_server(host=host)  # It listens on loopback all the same.
    page.goto(f"http://evil.test:{server.port}/version")
    assert page.evaluate(POST, [COMPLETIONS, "same-origin"]) == 403
    for path in ("/v1/models", "/metrics"):
        for headers in ({}, {"accept-language": ""}, {"sec-fetch-mode": "cors", "user-agent": "x"}):
            assert page.evaluate(GET, [path, headers]) == 403


@pytest.mark.parametrize(
    ("name", "settings", "has_proxy"),
    [
        ("localhost", {}, True),
        ("box.internal", {}, True),
        ("llm.test", {"allowed_hosts": ["llm.test"]}, True),
        ("llm.test", {"allowed_hosts": ["llm.test"]}, False),
    ],
)
def test_the_page_works_under_other_names(page, start_server, name, settings, has_proxy):
    server = start_server(**settings)
    server.script("Yes.")
    with other_site(behind=server) as port:
        page.goto(f"http://{name}:{port if has_proxy else server.port}/")
        page.get_by_label("Message").fill("There?")
        page.get_by_label("Message").press("Enter")
        expect(page.locator(".answer")).to_have_text("Yes.")
        page.close()
