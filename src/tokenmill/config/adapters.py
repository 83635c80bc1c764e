"""The entries of `lora_modules`."""

import contextlib
import json

from tokenmill.utils import checks


def named_adapter(given: object) -> tuple[str, str]:
    """From NAME=PATH, or an object with a name and a path, which may be written as JSON."""
    entry = given
    if isinstance(given, str):
        name, _, path = given.partition("=")
        entry = {"name": name, "path": path}
        with contextlib.suppress(ValueError, RecursionError):
            entry = json.loads(given)
    match entry:
        case {"name": str(name), "path": str(path)} if name and path:
            return name, path
    checks.refuse("lora_modules", "NAME=PATH, or JSON with a name and a path", given)
