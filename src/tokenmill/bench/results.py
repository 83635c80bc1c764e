"""Writes result files: vLLM's keys, ours beside them, and a format version."""

import json
import os
import re
from collections.abc import Mapping
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from tokenmill.exceptions import TokenmillError
from tokenmill.version import __version__

# Adding a key keeps the version. Changing what a key means raises it, and the report must go on
# opening every earlier one.
FORMAT_VERSION = 1

DATE_FORMAT = "%Y%m%d-%H%M%S"
_MAX_NAME_PART = 60


def new_result(benchmark: str, model: str) -> dict[str, Any]:
    """The keys that every result starts with."""
    return {
        "format_version": FORMAT_VERSION,
        "tokenmill_version": __version__,
        "benchmark": benchmark,
        "date": datetime.now().strftime(DATE_FORMAT),
        "model_id": model,
    }


def unused_result_path(folder: Path, result: Mapping[str, Any]) -> Path:
    """vLLM's name for a serving result, numbered if a run of the same second has taken it."""
    load = f"{result['request_rate']}qps"
    if strategy := result.get("ramp_up_strategy"):
        rates = (f"{result[f'ramp_up_{end}_rps']:g}qps" for end in ("start", "end"))
        load = "-".join(["ramp-up", strategy, *rates])
    if result["max_concurrency"]:
        load += f"-concurrency{result['max_concurrency']}"
    parts = [result["label"] or result["backend"], load, Path(result["model_id"]).name]
    stem = "-".join(re.sub(r"[^\w.+-]", "_", part)[:_MAX_NAME_PART] for part in parts)
    endings = (".json" if number == 1 else f"-{number}.json" for number in count(1))
    paths = (folder / f"{stem}-{result['date']}{ending}" for ending in endings)
    return next(path for path in paths if not path.exists())


def require_writable(path: Path) -> None:
    """Called before a run, so that a mistyped path does not cost its result."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TokenmillError(f"cannot make the folder {path.parent}: {error.strerror}") from None
    if path.is_dir():
        raise TokenmillError(f"cannot write {path}: it is a folder")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise TokenmillError(f"cannot write {path}: permission denied")


def save_result(result: Mapping[str, Any], path: Path, append: bool = False) -> None:
    """An appended result takes a line of its own, as in vLLM's files."""
    separator = "\n" if append and path.exists() and path.stat().st_size else ""
    write_text(path, separator + json.dumps(result, allow_nan=False), append)


def write_text(path: Path, text: str, append: bool = False) -> None:
    try:
        with path.open("a" if append else "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        raise TokenmillError(f"cannot write {path}: {error.strerror}") from None
