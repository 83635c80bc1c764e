"""The flags of vLLM's `serve` and `run-batch` that tokenmill ignores or refuses.

The engine's are in `config/unused.py`.
"""

import argparse
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenmill.exceptions import TokenmillError
from tokenmill.utils.flag_parser import SWITCH, json_or_text

logger = logging.getLogger(__name__)

_VALUE: dict[str, Any] = {"type": json_or_text}
_SHORT_FLAGS = {"api_server_count": ["-asc"]}
# Values of refused flags that ask for what happens anyway.
_HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "chat_template_content_format": ("auto", "string"),
    "fingerprint_mode": ("full",),
}
_ADVICE = {
    "chat_template_content_format": " Leave it out: the template tells which format it reads.",
    "enable_ssl_refresh": " Restart the server when its certificate is renewed.",
    "h11_max_header_count": " Only the size of a request's head is limited.",
}


class UnusedFlags(NamedTuple):
    """Each mapping gives a name's arguments for `add_argument`."""

    ignored: Mapping[str, dict[str, Any]]  # None of these can change an answer, or guards anything.
    refused: Mapping[str, dict[str, Any]]

    def add_to(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument_group("unused").add_argument
        for name, shape in {**self.ignored, **self.refused}.items():
            add(flag_for(name), *_SHORT_FLAGS.get(name, []), help=argparse.SUPPRESS, **shape)

    def check(self, args: argparse.Namespace) -> None:
        for name in self.refused:
            if (value := getattr(args, name)) and value not in _HARMLESS_VALUES.get(name, ()):
                raise TokenmillError(f"{flag_for(name)} is not supported.{_ADVICE.get(name, '')}")
        if given := [name for name in self.ignored if getattr(args, name) is not None]:
            logger.warning(
                "Ignoring server options that have no effect here: %s.", ", ".join(given)
            )


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


_IN_BOTH = UnusedFlags(
    ignored={
        "cohere_format": _VALUE,
        "cohere_is_reasoning_model": SWITCH,
        "enable_log_deltas": SWITCH,
        "enable_log_outputs": SWITCH,
        "enable_per_request_metrics": SWITCH,
        "log_error_stack": SWITCH,
        "max_log_len": _VALUE,
    },
    refused={
        "chat_template_content_format": _VALUE,
        "fingerprint_mode": _VALUE,
        "fingerprint_value": _VALUE,
        "reasoning_effort_budgets": _VALUE,
        "tool_parser_plugin": _VALUE,
        "tool_server": _VALUE,
    },
)
IN_SERVE = UnusedFlags(
    ignored={
        **_IN_BOTH.ignored,
        "api_server_count": _VALUE,
        "data_parallel_supervisor_port": _VALUE,
        "disable_frontend_multiprocessing": SWITCH,
        "dp_supervisor_probe_failure_threshold": _VALUE,
        "dp_supervisor_probe_interval_s": _VALUE,
        "dp_supervisor_probe_timeout_s": _VALUE,
        "enable_flash_late_interaction": SWITCH,
        "enable_offline_docs": SWITCH,
    },
    refused={
        **_IN_BOTH.refused,
        "enable_ssl_refresh": SWITCH,
        "grpc": SWITCH,
        "h11_max_header_count": _VALUE,
        "h11_max_incomplete_event_size": _VALUE,
        "headless": SWITCH,
        "middleware": _VALUE,  # It may be what guards the server.
    },
)
IN_RUN_BATCH = UnusedFlags(
    ignored={
        **_IN_BOTH.ignored,
        "enable_metrics": SWITCH,
        "host": _VALUE,
        "port": _VALUE,
        "shutdown_timeout": _VALUE,
        "sse_keep_alive_interval": _VALUE,
        "url": _VALUE,
    },
    refused=_IN_BOTH.refused,
)
