"""A connection to Ray: to a private one on loopback, or to the cluster that the user named."""

import contextlib
import importlib.util
import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from unittest import mock
from urllib.parse import urlsplit

from tokenmill.exceptions import TokenmillError

LOOPBACK = "127.0.0.1"

_SETTINGS = {
    # Otherwise Ray learns its address from a socket aimed at a public DNS server, even when it is
    # given a loopback address. A node's address in an existing cluster does not depend on this.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the current folder.
    "RAY_DEDUP_LOGS": "0",  # Each replica's lines matter, though they look alike.
    "RAY_COLOR_PREFIX": "0",
}
_NOT_INHERITED = (  # They would tie a private Ray to other hosts, or open more ports.
    "RAY_ADDRESS",
    "RAY_REDIS_ADDRESS",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "RAY_SERVE_DEFAULT_HTTP_HOST",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS",
    "RAY_SERVE_ENABLE_HA_PROXY",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED",
    "SERVE_SOCKET_REUSE_PORT_ENABLED",
)
_OBJECT_STORE_BYTES = 256 << 20  # Only large bodies pass through it. Ray would take 30% of memory.
_CONNECT_SECONDS = 5
_EXIT_SECONDS = 2


def require_ray() -> None:
    # FastAPI stands for the rest of what Ray Serve needs beyond Ray itself.
    if not all(map(importlib.util.find_spec, ("ray", "fastapi", "psutil"))):
        raise TokenmillError("--replicas needs Ray Serve: pip install 'tokenmill[ray]'")


@contextlib.contextmanager
def embedded(num_cpus: int) -> Iterator[str]:
    """Starts a Ray that contacts nothing and listens on loopback only, and yields its address.

    Whoever reaches Ray can run code, so it also demands a token that only our children inherit.
    """
    for name in _NOT_INHERITED:
        os.environ.pop(name, None)
    os.environ.update(_SETTINGS, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.setdefault("PYTHONWARNINGS", "ignore:This API is deprecated")  # Ray warns itself.
    import ray
    from ray._private.accelerators import get_all_accelerator_resource_names
    from ray._private.node import Node

    # Detecting a TPU would ask a cloud's metadata server about it.
    accelerators = {name: 0.0 for name in get_all_accelerator_resource_names() if name != "GPU"}
    parent = os.environ.get("RAY_TMPDIR", "/tmp")  # $TMPDIR can be too long for a socket's path.
    with tempfile.TemporaryDirectory(None, "tokenmill-", parent) as folder, _stopping_ray():
        # With the dashboard and usage reports both off, Ray still starts the dashboard's process,
        # which then probes three metadata servers. The monitor only serves autoscaling.
        with mock.patch.object(Node, "start_api_server"), mock.patch.object(Node, "start_monitor"):
            ray.init(
                address="local",  # A new one, whatever else runs on this machine.
                num_cpus=num_cpus,
                num_gpus=0,
                resources=accelerators,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.WARNING,
                _node_ip_address=LOOPBACK,
                _temp_dir=f"{folder}/ray",  # Ray opens its own folder to every user.
                _system_config={"enable_metrics_collection": False},
            )
        yield ray.get_runtime_context().gcs_address


@contextlib.contextmanager
def joined(address: str) -> Iterator[None]:
    """Connects to a running cluster, from its head node."""
    _check_reachable(address)
    os.environ.update(_SETTINGS)
    import ray

    with _stopping_ray():
        try:
            ray.init(address=address, logging_level=logging.WARNING)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            cause = " ".join(str(error.__cause__ or error).split())
            raise TokenmillError(f"Cannot join the Ray cluster at {address}: {cause}") from None
        yield


def _check_reachable(address: str) -> None:
    """Ray itself would retry a wrong address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.netloc != address:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise TokenmillError(
            f"--ray-address takes the HOST:PORT of a cluster's head, not {address!r}."
        ) from None
    except OSError as error:
        raise TokenmillError(f"No Ray answers at {address}: {error.strerror or error}.") from None


@contextlib.contextmanager
def _stopping_ray() -> Iterator[None]:
    """Ray stops the processes that it started, but does not wait for those that they started."""
    import psutil
    import ray

    try:
        yield
    finally:
        descendants = psutil.Process().children(recursive=True)
        ray.shutdown(wait_for_processes=True)
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, _EXIT_SECONDS)
