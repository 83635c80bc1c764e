"""Reads the JSON files of a model."""

import json
from pathlib import Path
from typing import Any

from tokenmill.checkpoint.messages import LFS_POINTER_START, lfs_pointer_error
from tokenmill.exceptions import ModelLoadError
from tokenmill.utils.textfile import TextFileError, read_text

MAX_JSON_BYTES = 64 * 2**20


def read_json(path: Path) -> Any:
    try:
        text = read_text(path, MAX_JSON_BYTES)
    except TextFileError as error:
        raise ModelLoadError(str(error)) from error
    if text.startswith(LFS_POINTER_START):
        raise lfs_pointer_error(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelLoadError(f"{path} is not valid JSON: {error}.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise ModelLoadError(f"{path} must hold a JSON object.")
    return value
