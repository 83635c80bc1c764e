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


class UnusedFlags(NamedTuple):
    """Each mapping gives a name's arguments for `add_argument`."""

    ignored: Mapping[str, dict[str, Any]]  # Any that could change an answer gets its own warning.
    refused: Mapping[str, dict[str, Any]]

    def add_to(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument_group("unused").add_argument
        for name, shape in {**self.ignored, **self.refused}.items():
            add(flag_for(name), *_SHORT_FLAGS.get(name, []), help=argparse.SUPPRESS, **shape)

    def check(self, args: argparse.Namespace) -> None:
        for name in self.refused:
            if getattr(args, name):
                raise TokenmillError(f"{flag_for(name)} is not supported.")
        if given := [name for name in self.ignored if getattr(args, name) is not None]:
            logger.warning(
                "Ignoring server options that have no effect here: %s.", ", ".join(given)
            )
        if "chat_template_content_format" in given:
            from tokenmill.text.chat.traits import warn_of_content_format

            warn_of_content_format(args.chat_template_content_format)


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


_IN_BOTH = UnusedFlags(
    ignored={
        "chat_template_content_format": _VALUE,
        "cohere_format": _VALUE,
        "cohere_is_reasoning_model": SWITCH,
        "enable_log_deltas": SWITCH,
        "enable_log_outputs": SWITCH,
        "enable_per_request_metrics": SWITCH,
        "fingerprint_mode": _VALUE,
        "fingerprint_value": _VALUE,
        "log_error_stack": SWITCH,
        "max_log_len": _VALUE,
    },
    refused={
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
        "disable_fastapi_docs": SWITCH,
        "disable_frontend_multiprocessing": SWITCH,
        "dp_supervisor_probe_failure_threshold": _VALUE,
        "dp_supervisor_probe_interval_s": _VALUE,
        "dp_supervisor_probe_timeout_s": _VALUE,
        "enable_flash_late_interaction": SWITCH,
        "enable_offline_docs": SWITCH,
        "enable_ssl_refresh": SWITCH,
        "h11_max_header_count": _VALUE,
        "h11_max_incomplete_event_size": _VALUE,
    },
    # Middleware may be what guards the server.
    refused={**_IN_BOTH.refused, "grpc": SWITCH, "headless": SWITCH, "middleware": _VALUE},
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
