import contextlib
import resource
import socket
import time

from tests.support.http_client import wait_until
from tests.support.live_server import server_process


def test_out_of_descriptors_the_server_says_so_once_and_goes_on(tiny_folder):
    with server_process(tiny_folder, "--disable-uvicorn-access-log") as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.ExitStack() as idle:
            for _ in range(100):
                idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            wait_until(lambda: "Too many open files" in server.log, "the warning")
            time.sleep(1.2)  # Past the first retry.
            waiting = server.complete("Hi", max_tokens=1)
        assert waiting.json()["choices"]
        assert server.log.count("Too many open files") == 1 and "Traceback" not in server.log
