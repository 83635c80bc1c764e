"""A plain HTTP client that can leave a request open, read part of its reply, or walk away."""

import http.client
import json
import time

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.steered_runner import PATIENCE_SECONDS

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"


def wait_until(condition, what, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.002)


class Call:
    """A request that has been sent. Nothing is read until it is asked for."""

    def __init__(self, connection, method, path, body=None, headers=None):
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        self.connection = connection
        self._response = self._body = None
        connection.request(method, path, body, headers or {})

    @property
    def response(self):
        if self._response is None:
            self._response = self.connection.getresponse()
        return self._response

    @property
    def status(self):
        return self.response.status

    @property
    def body(self):
        if self._body is None:
            self._body = self.response.read()
            self.close()
        return self._body

    def json(self, status=200):
        assert self.status == status, self.body
        return json.loads(self.body, parse_constant=_refuse_constant)

    def error(self, status=400):
        error = self.json(status)["error"]
        assert error["code"] == status
        return error

    def next_event(self):
        """The data of the next event: a dict, or None for [DONE]."""
        assert self.status == 200, self.body
        line, blank = self.response.readline(), self.response.readline()
        while line.startswith(b":") and blank == b"\n":  # A comment, which keeps a stream alive.
            line, blank = self.response.readline(), self.response.readline()
        assert line.startswith(b"data: ") and blank == b"\n", (line, blank)
        return None if line == b"data: [DONE]\n" else json.loads(line[6:])

    def events(self):
        """The remaining events. Checks that [DONE] ends them and that nothing follows it."""
        events = list(iter(self.next_event, None))
        assert self.body == b""
        return events

    def named_events(self):
        """The events of a Responses or Messages stream. Checks that each is named for its type."""
        assert self.status == 200, self.body
        *frames, rest = self.body.split(b"\n\n")
        assert rest == b""
        events = []
        for frame in (frame for frame in frames if not frame.startswith(b":")):
            name, data = frame.split(b"\n")
            events.append(json.loads(data.removeprefix(b"data: ")))
            assert name.decode() == f"event: {events[-1]['type']}"
        return events

    def close(self):
        if self._response is not None:
            self._response.close()
        self.connection.close()


class Client:
    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)

    def get(self, path, headers=None):
        return Call(self.connect(), "GET", path, None, headers)

    def post(self, path, body=None, headers=None):
        return Call(self.connect(), "POST", path, body, headers)

    def complete(self, prompt, headers=None, **fields):
        return self.post(COMPLETIONS, {"prompt": prompt, **fields}, headers)

    def chat(self, messages, headers=None, **fields):
        """`messages` may be the text of one user message."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.post(CHAT, {"messages": messages, **fields}, headers)

    def openai(self, api_key="unused"):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=api_key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def anthropic(self, api_key="unused"):
        return anthropic.Anthropic(
            base_url=self.url,
            api_key=api_key,
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        return [sample for family in families for sample in family.samples]

    def metrics(self):
        """Values by name, or by `name:reason` for the count of endings. Buckets are left out."""
        return {
            ":".join(filter(None, (name, labels.get("finished_reason")))): value
            for name, labels, value, *_ in self.samples()
            if not name.endswith("_bucket")
        }


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON.")
