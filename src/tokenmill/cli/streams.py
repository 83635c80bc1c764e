"""Keeps a closed standard stream from failing a command that could do its work without it."""

import io
import os
import sys
from typing import Any


class _LossyFile(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def harden_streams() -> None:
    """A stream that was closed at launch becomes /dev/null. What stderr cannot take is dropped."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            # This also fills the descriptor, or a library's warning could land in a result file.
            null = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(null, True)
            setattr(sys, name, open(null, "w" if descriptor else "r", errors="replace"))  # noqa: SIM115
    if sys.__stderr__ is not None and sys.stderr is sys.__stderr__:
        file = _LossyFile(sys.stderr.fileno(), "w", closefd=False)
        sys.stderr = io.TextIOWrapper(
            file, sys.stderr.encoding, "backslashreplace", write_through=True
        )
