"""Whether standard input holds text for this command, or was merely inherited."""

import contextlib
import io
import os
import select
import stat
import sys
from pathlib import Path

GRACE_SECONDS = 1.0  # For a program that started us, and writes our input itself.
_PROC = Path("/proc")


def is_given() -> bool:
    """True for a file that nobody has begun to read, and for a pipe that is being fed."""
    try:
        descriptor = sys.stdin.fileno()
    except io.UnsupportedOperation:  # A Python caller has replaced it.
        return sys.stdin.seekable()
    if stat.S_ISREG(os.fstat(descriptor).st_mode):  # A `while read` loop has moved the position.
        return os.lseek(descriptor, 0, os.SEEK_CUR) == 0
    if not is_pipe():
        return False
    if _is_ready(GRACE_SECONDS) or not _is_in_pipeline():
        return _is_ready(0)
    print("Waiting for standard input. </dev/null leaves it out.", file=sys.stderr)
    return True


def is_pipe() -> bool:
    """Node.js gives its children sockets for pipes."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except io.UnsupportedOperation:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def is_file(path: str) -> bool:
    try:
        return path == "-" or os.path.samestat(os.stat(path), os.fstat(sys.stdin.fileno()))
    except OSError:
        return False


def has_text_waiting() -> bool:
    assert isinstance(sys.stdin.buffer, io.BufferedReader)
    return _is_ready(0) and bool(sys.stdin.buffer.peek(1))


def _is_ready(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _is_in_pipeline() -> bool:
    """Whether a process beside us may write to the pipe, however long it takes.

    One above us, such as sshd or a job runner, often keeps its end open with nothing to say.
    """
    try:
        pipe, above = os.readlink(_PROC / f"self/fd/{sys.stdin.fileno()}"), _lineage()
    except OSError:
        return False
    if pipe.startswith("socket:"):  # Each end has its own name, so the writer cannot be found.
        return False
    others = (pid for pid in os.listdir(_PROC) if pid.isdecimal() and pid not in above)
    return any(_writes_to(pid, pipe) for pid in others)


def _lineage() -> list[str]:
    pids = [os.readlink(_PROC / "self")]
    with contextlib.suppress(OSError):  # It ends at 0, or at a process that is hidden from us.
        while True:
            status = (_PROC / pids[-1] / "stat").read_bytes()
            pids.append(status.rpartition(b")")[2].split()[1].decode())
    return pids


def _writes_to(pid: str, pipe: str) -> bool:
    with contextlib.suppress(OSError):  # It has ended, or is another user's.
        for link in (_PROC / pid / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(link) == pipe and link.lstat().st_mode & stat.S_IWUSR:
                    return True
    return False
