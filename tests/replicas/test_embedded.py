"""Two replicas on a private Ray. They share one deployment, so the last test is its shutdown."""

import ipaddress
import re
import select
import signal
import socket
import subprocess
import sys

import anthropic
import psutil
import pytest

from tests.replicas.fleet import (
    AUTHORIZED,
    ENDLESS,
    KEY,
    LEDGER,
    RESTART_SECONDS,
    fleet_process,
    is_alive,
    new_prompt,
    rank_of,
    tripwire,
)
from tests.server.replies import GREEDY, answer
from tests.support.http_client import COMPLETIONS, RESPONSES, Client, wait_until
from tests.support.live_server import live_server
from tokenmill.config import EngineArgs
from tokenmill.loading import load_model
from tokenmill.runner.host import usable_cores

MAX_BODY_BYTES = 300_000


@pytest.fixture(scope="module")
def contacts(tmp_path_factory):
    return tmp_path_factory.mktemp("tripwire") / "log"


@pytest.fixture(scope="module")
def other_ray():
    """Stands for a Ray that the user's environment points to."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture(scope="module")
def shared_fleet(tiny_folder, contacts, other_ray):
    address = f"127.0.0.1:{other_ray.getsockname()[1]}"
    env = tripwire(contacts) | {"VLLM_SERVER_DEV_MODE": "1"}
    env |= {"RAY_ADDRESS": address, "RAY_REDIS_ADDRESS": address, "RAY_USAGE_STATS_ENABLED": "1"}
    flags = ("--max-body-bytes", MAX_BODY_BYTES, "--enable-prompt-tokens-details")
    flags += ("--allowed-hosts", "llm.test")
    with fleet_process(tiny_folder, *flags, "--enable-request-id-headers", env=env) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared_fleet):
    yield shared_fleet
    shared_fleet.hang_up()
    shared_fleet.wait_for({0: 0, 1: 0}, *LEDGER)


def test_the_usual_routes_answer(fleet):
    with fleet.openai(KEY) as client:
        model = client.models.list().data[0].id
        ask = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20}
        whole = client.chat.completions.create(**ask, seed=3).choices[0].message.content
        chunks = client.chat.completions.create(**ask, seed=3, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
        assert client.responses.create(model=model, input="Hi", max_output_tokens=16).output_text
    assert fleet.post("/v1/messages", ask).json()["content"]
    assert fleet.post("/tokenize", {"prompt": "Hi"}).json()["count"] == 1
    assert fleet.get("/health").status == 200
    assert fleet.get("/").body.lower().startswith(b"<!doctype html>")


def test_a_stored_response_is_found_on_the_replica_that_made_it(fleet):
    def ask(**fields):
        call = fleet.post(RESPONSES, {"input": "Hi", "max_output_tokens": 1, **fields})
        return call.json(), rank_of(call)

    first, home = ask()
    reference = {"type": "item_reference", "id": first["output"][0]["id"]}
    for _ in range(4):
        assert ask(previous_response_id=first["id"])[1] == ask(input=[reference])[1] == home
        assert fleet.get(f"{RESPONSES}/{first['id']}", AUTHORIZED).json() == first
    assert fleet.get(f"{RESPONSES}/resp_{'0' * 40}", AUTHORIZED).error(404)
    wait_until(lambda: "/resp_*** " in fleet.server.log, "the access log")
    logs = [file.read_text(errors="replace") for file in fleet.folder().rglob("*.log")]
    assert logs and not any(first["id"] in log for log in (fleet.server.log, *logs))


def test_the_page_hears_from_a_busy_replica_too(fleet):
    fleet.complete("Hi", stream=True, **ENDLESS).next_event()
    assert len({fleet.get("/page/status", AUTHORIZED).json()[0]["engine"] for _ in range(30)}) == 2
    assert fleet.num_open() == 1


def test_keys_guard_the_same_routes_as_on_one_server(fleet):
    stranger = Client(fleet.port)
    for path in (COMPLETIONS, "/reset_prefix_cache", "/tokenize", "/detokenize"):
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            assert stranger.post(path, {"prompt": "Hi"}, headers).json(401)
    assert [stranger.get(path).status for path in ("/metrics", "/health", "/load")] == [
        401,
        200,
        200,
    ]
    assert KEY not in fleet.server.log


def test_a_name_that_is_not_allowed_is_refused(fleet):
    for path in ("/v1/models", "/metrics"):
        assert "--allowed-hosts" in fleet.get(path, {"Host": "evil.test"}).error(403)["message"]
        assert fleet.get(path, {"Host": "llm.test"}).status == 200


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (COMPLETIONS, b"{", 400),
        (COMPLETIONS, b'{"prompt": ' + b"[" * 100_000, 400),
        (COMPLETIONS, b" " * (MAX_BODY_BYTES + 1), 413),
        ("/nowhere", b"{}", 404),
        ("/metrics", b"", 405),
    ],
    ids=["broken", "deep", "large", "unknown", "method"],
)
def test_bad_requests_get_the_usual_errors(fleet, path, body, status):
    assert fleet.post(path, body).error(status)["message"]


def test_either_replica_gives_the_bits_of_a_single_server(fleet, tiny_folder):
    fields = {"seed": 5, "max_tokens": 24, "logprobs": 3}
    model = load_model(EngineArgs(tiny_folder, threads=1))
    with live_server(model) as single:
        expected = answer(single.complete("Rivers:", **fields))
    model.close()
    seen = set()
    for attempt in range(40):
        call = fleet.complete("Rivers:", stream=bool(attempt % 2), **fields)
        assert answer(call) == expected
        seen.add(rank_of(call))
    assert seen == {0, 1}


def test_colliding_ids_get_their_own_answers_and_outlive_each_other(fleet):
    twin, fields = {"X-Request-Id": "twin"}, {"max_tokens": 200, **GREEDY}
    prompts = ["Rivers:", "Metals:", "Birds:", "Tools:"]
    expected = [answer(fleet.complete(prompt, **fields)) for prompt in prompts]
    dropped = [fleet.complete("Hi", twin, stream=True, **ENDLESS) for _ in range(2)]
    assert [call.next_event()["id"] for call in dropped] == ["cmpl-twin"] * 2
    calls = [
        fleet.complete(prompt, twin, stream=stream, **fields)
        for stream in (False, True)
        for prompt in prompts
    ]
    for call in dropped:
        call.close()
    assert [answer(call) for call in calls] == expected * 2
    assert calls[0].response.headers.get_all("x-request-id") == ["twin"]
    assert fleet.complete("Hi", request_id="mine").json()["id"] == "cmpl-mine"
    assert fleet.complete("Hi", twin, request_id="mine").json()["id"] == "cmpl-twin"


def test_clients_that_leave_abort_their_work_on_every_replica(fleet):
    aborted, finished = fleet.num_ended("abort"), fleet.num_ended("length")
    for number in range(12):
        fleet.complete("Hi", stream=bool(number % 2), **ENDLESS)
    wait_until(lambda: fleet.num_open() == 12, "more than Ray's default of 5 on a replica")
    assert min(fleet.by_rank("tokenmill:live_requests").values()) > 0
    fleet.hang_up()
    fleet.wait_for({0: 0, 1: 0}, *LEDGER)
    assert fleet.num_ended("abort") == aborted + 12 * ENDLESS["n"]

    for attempt in range(40):  # These leave while Ray is still placing them.
        call = fleet.complete("Hi", stream=bool(attempt % 2), **ENDLESS)
        select.select([call.connection.sock], [], [], attempt * 0.0005)
        call.close()
    fleet.post(COMPLETIONS, b"{", {"Content-Length": "100"}).close()
    fleet.wait_for({0: 0, 1: 0}, *LEDGER)
    assert fleet.num_ended("length") == finished
    assert fleet.prompt_for(0) and fleet.prompt_for(1)  # The router has no phantom load either.


def test_a_conversation_stays_with_the_replica_that_has_it_cached(fleet):
    homes = set()
    for _ in range(4):
        messages = [{"role": "system", "content": new_prompt()}]
        ranks, cached = [], []
        for turn in range(4):
            messages.append({"role": "user", "content": f"Question {turn}?"})
            call = fleet.chat(messages, max_tokens=1)
            cached.append(call.json()["usage"]["prompt_tokens_details"]["cached_tokens"])
            ranks.append(rank_of(call))
        assert len(set(ranks)) == 1 and min(cached[1:]) >= 96
        homes.add(ranks[0])
    assert homes == {0, 1}


def test_an_overloaded_replica_loses_its_prefix_to_another(fleet):
    prompt, calls = fleet.prompt_for(0), []
    for _ in range(6):
        calls.append(fleet.complete(prompt, stream=True, **ENDLESS))
        assert calls[-1].status == 200
    assert [rank_of(call) for call in calls] == [0, 0, 0, 0, 1, 1]


def test_metrics_and_cache_resets_cover_every_replica(fleet):
    prompts = [fleet.prompt_for(rank) for rank in (0, 1)]
    before = fleet.by_rank("vllm:generation_tokens_total")
    for prompt, count in zip(prompts, (3, 7), strict=True):
        fleet.complete(prompt, max_tokens=count, ignore_eos=True).json()
    fleet.wait_for({0: before[0] + 3, 1: before[1] + 7}, "vllm:generation_tokens_total")
    assert fleet.metrics()["tokenmill:replicas"] == 2
    types = re.findall(r"# TYPE (\S+)", fleet.get("/metrics").body.decode())
    assert len(types) == len(set(types))  # Prometheus refuses a metric that is declared twice.

    assert min(fleet.by_rank("tokenmill:cached_kv_blocks").values()) > 0
    assert fleet.post("/reset_prefix_cache").json() == {"success": True}
    fleet.wait_for({0: 0, 1: 0}, "tokenmill:cached_kv_blocks")


def open_message_on(rank, client):
    for _ in range(100):
        messages = [{"role": "user", "content": new_prompt()}]
        stream = client.messages.create(
            model="tiny", messages=messages, max_tokens=7000, stream=True
        )
        if rank_of(stream) == rank:
            return stream
        stream.close()
    raise AssertionError(f"No message went to replica {rank}.")


def test_a_killed_replica_fails_only_its_streams_and_comes_back(fleet):
    doomed, spared = fleet.prompt_for(0), fleet.prompt_for(1)
    victim = fleet.replica_process(0)
    fields = {"max_tokens": 1500, "seed": 1, "ignore_eos": True}
    client = fleet.anthropic(KEY)
    named_events = open_message_on(0, client)
    stream = fleet.complete(doomed, stream=True, **ENDLESS)
    bystander = fleet.complete(spared, max_tokens=7000, ignore_eos=True)
    bystander.connection.sock.settimeout(RESTART_SECONDS)  # It shares the cores with the restart.
    retried = fleet.complete(doomed, **fields)
    fleet.wait_for({0: 3, 1: 1}, "tokenmill:live_requests")
    victim.kill()

    assert stream.events()[-1]["error"]["code"] == 503
    with client, pytest.raises(anthropic.APIStatusError, match="has died"):
        list(named_events)
    newcomer = fleet.complete(doomed, **fields)
    assert answer(retried) == answer(newcomer) and rank_of(retried) == 1
    assert answer(bystander)["finish_reason"] == "length"
    assert fleet.get("/health").status == 200

    fleet.wait_for({0: 0, 1: 0}, *LEDGER, seconds=RESTART_SECONDS)
    assert fleet.prompt_for(0)


def test_each_replica_has_its_share_of_the_cores(fleet):
    threads = re.findall(r"Replica \d\. Kernels: \w+ on (\d+) threads", fleet.server.log)
    assert set(threads) == {str(max(1, usable_cores() // 2))}


def test_every_socket_is_on_loopback_and_nothing_else_was_contacted(fleet, contacts, other_ray):
    sockets = [one for process in fleet.processes() for one in process.net_connections("inet")]
    assert sum(one.status == psutil.CONN_LISTEN for one in sockets) > 10
    for one in sockets:
        for end in filter(None, (one.laddr, one.raddr)):
            assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, one
    lines = contacts.read_text().splitlines()
    assert f"watching {fleet.replica_process(1).pid}" in lines
    assert [line for line in lines if not line.startswith("watching")] == []
    assert select.select([other_ray], [], [], 0)[0] == []


def test_a_second_server_cannot_share_the_port(fleet, tiny_folder):
    words = ["serve", tiny_folder, "--replicas", "1", "--port", str(fleet.port)]
    second = subprocess.run([sys.executable, "-m", "tokenmill", *words], capture_output=True)
    assert second.returncode == 1 and b"already in use" in second.stderr


def test_sigterm_drains_and_leaves_no_process_or_file(shared_fleet):
    fleet, processes = shared_fleet, shared_fleet.processes()
    folder = fleet.folder()
    assert folder.stat().st_mode & 0o077 == 0
    stayer = fleet.complete("Hi", stream=True, **ENDLESS)  # It keeps the drain from ending early.
    fields = {"max_tokens": 2000, "ignore_eos": True}
    calls = [fleet.complete("Hi", stream=stream, **fields) for stream in (False, True)]
    wait_until(lambda: fleet.num_open() == 3, "the requests")
    fleet.server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: fleet.get("/health").status == 503, "new requests to be refused")
    stayer.close()
    assert [answer(call)["finish_reason"] for call in calls] == ["length"] * 2
    assert fleet.server.exit_status() == 0
    assert list(filter(is_alive, processes)) == [] and not folder.exists()
    assert "Traceback" not in fleet.server.log
