"""Flags that say which server to talk to."""

import argparse
import os
import re
from typing import Literal
from urllib.parse import urlsplit

from tokenmill.bench.client import REQUEST_ID_HEADER, Target
from tokenmill.cli import values
from tokenmill.exceptions import TokenmillError

_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_ENDPOINTS = {
    "openai": _COMPLETIONS,
    "vllm": _COMPLETIONS,
    "openai-chat": _CHAT,
    "openai-embeddings": "/v1/embeddings",
    "vllm-rerank": "/v1/rerank",
}
_POOLING: dict[str, Literal["embedder", "reranker"]] = {
    "openai-embeddings": "embedder",
    "vllm-rerank": "reranker",
}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def add_target_flags(
    parser: argparse.ArgumentParser, request_timeout: float, *, with_pooling: bool = False
) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--base-url", metavar="URL", help="in place of --host and --port")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s")
    backends = [name for name in _ENDPOINTS if with_pooling or name not in _POOLING]
    add("--backend", choices=backends, default="openai", help="the API (default: %(default)s)")
    add("--endpoint", metavar="PATH", help=f"default: the backend's, such as {_COMPLETIONS}")
    add("--model", help="default: the first of the right kind that the server lists")
    add("--header", **values.PAIRS, type=_header, default=[], help="is sent with each request")
    add("--insecure", action="store_true", help="do not verify the server's TLS certificate")
    add(
        "--ready-check-timeout-sec",
        type=values.seconds,
        default=0,
        metavar="S",
        help="wait this long for the server to start",
    )
    add(
        "--request-timeout-sec",
        type=values.positive,
        default=request_timeout,
        metavar="S",
        help="fail a request that takes longer (default: %(default)g)",
    )


def target_from(args: argparse.Namespace) -> Target:
    usual = _ENDPOINTS[args.backend]
    endpoint = "/" + (args.endpoint or usual).lstrip("/")
    if endpoint != usual and endpoint in _ENDPOINTS.values():
        raise TokenmillError(f"--backend {args.backend} cannot use {endpoint}")
    base_url = _base_url(args)
    if endpoint.startswith("/v1/"):
        base_url = base_url.removesuffix("/v1")  # OpenAI's clients take a URL that ends so.
    headers = {name.title(): value for name, value in args.header}
    if key := os.environ.get("OPENAI_API_KEY", "").strip():
        if not key.isprintable():
            raise TokenmillError("OPENAI_API_KEY has a control character")
        headers.setdefault("Authorization", f"Bearer {key}")
    timeout, pooling = args.request_timeout_sec, _POOLING.get(args.backend)
    return Target(base_url, endpoint, usual == _CHAT, headers, timeout, not args.insecure, pooling)


def header_text(text: str) -> str:
    if not text.isprintable():
        raise argparse.ArgumentTypeError("a header cannot have control characters")
    return text


def _header(text: str) -> tuple[str, str]:
    name, value = values.key_value(text)
    if not _HEADER_NAME.fullmatch(name):
        raise argparse.ArgumentTypeError(f"{name!r} is not a header name")
    if name.title() == REQUEST_ID_HEADER:
        raise argparse.ArgumentTypeError(f"each request gets its own {REQUEST_ID_HEADER}")
    return name, header_text(value)


def _base_url(args: argparse.Namespace) -> str:
    host = f"[{args.host.strip('[]')}]" if ":" in args.host else args.host
    url: str = args.base_url or f"http://{host}:{args.port}"
    try:
        parts = urlsplit(url)
        host_name = (parts.hostname or "").encode("idna")
        is_valid = parts.scheme in ("http", "https") and host_name and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise TokenmillError(f"{url!r} is not a URL like http://127.0.0.1:8000")
    if parts.username is not None:  # A password would be printed with the URL.
        raise TokenmillError("give credentials by --header or OPENAI_API_KEY, not in the URL")
    return url.rstrip("/")
