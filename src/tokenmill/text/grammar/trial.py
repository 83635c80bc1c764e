"""Compiles a large grammar in a process of its own, to see whether that is safe.

llguidance recurses along chains of rules, references and properties, so a long chain overflows the
stack and ends the process. Some large grammars also take minutes or gigabytes, and so can the
lexer of a short one with `multipleOf`. None of this can be caught or interrupted from Python.
"""

import hashlib
import json
import logging
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping

from tokenmill.exceptions import QueueFullError
from tokenmill.text.grammar import trial_child
from tokenmill.utils.caller import caller_scope
from tokenmill.utils.cancellation import check_cancelled
from tokenmill.utils.unicode import excerpt

logger = logging.getLogger(__name__)

TRIAL_FROM_BYTES = 2 << 10  # The deepest grammar found below this size fits a 2 MiB stack.
_MAY_DIVIDE = re.compile(r"multipleOf|\\u00[4-7]")  # JSON may spell any letter with an escape.
_NUM_VERDICTS = 16_384  # About 100 bytes each.
_NUM_ATTEMPTS = 3
_POLL_SECONDS = 0.05
# A minute. It is counted in polls, so that time in which this process is paused does not count.
_MAX_POLLS = 1200


class Trials:
    """Runs trials and remembers their verdicts. Safe to share between threads."""

    def __init__(self, num_tokens: int = 0, special_tokens: Mapping[int, str] = {}) -> None:
        """A grammar may name tokens, so building its lexer takes that much of the vocabulary."""
        self._vocabulary = json.dumps([num_tokens, list(special_tokens.items())])
        self._verdicts: dict[bytes, str | None] = {}
        self._lock = threading.Lock()

    def fault_of(self, grammar: str) -> str | None:
        """Why `grammar` must not be compiled in this process, or None if it may be.

        An invalid grammar passes: the real compilation reports what is wrong with it.
        """
        builds_lexer = _MAY_DIVIDE.search(grammar)
        if len(grammar) < TRIAL_FROM_BYTES and not builds_lexer:
            return None
        data = f"{self._vocabulary if builds_lexer else ''}\n{grammar}".encode()
        # A quick verdict would tell one API key what another has used.
        digest = hashlib.sha256(caller_scope().encode() + b"\0" + data).digest()
        with self._lock:
            if digest in self._verdicts:
                return self._verdicts[digest]
        verdict = _verdict(data)
        with self._lock:
            if len(self._verdicts) >= _NUM_VERDICTS:
                # Dropping the oldest would miss every time once more than fit are used in turn.
                del self._verdicts[random.choice(list(self._verdicts))]
            self._verdicts[digest] = verdict
        return verdict


def _verdict(grammar: bytes) -> str | None:
    """Only the child's own limits say anything about the grammar. All else is tried again."""
    for _ in range(_NUM_ATTEMPTS):
        try:
            status, message = _run_child(grammar)
        except OSError as error:
            logger.warning("A grammar's trial could not start: %s", error)
            continue
        if status == 0:
            return None
        if status == -signal.SIGXCPU:
            return f"compiling it takes over {trial_child.MAX_CPU_SECONDS} seconds"
        if status == -signal.SIGABRT and "memory allocation" in message:
            return f"compiling it takes over {trial_child.MAX_DATA_BYTES >> 20} MiB of memory"
        if status == -signal.SIGSEGV:
            return "its rules or references are nested too deeply, or an object has too many keys"
        logger.warning("A grammar's trial ended with status %d. %s", status, excerpt(message))
    raise QueueFullError("The constraint could not be checked just now. Try again.")


def _run_child(grammar: bytes) -> tuple[int, str]:
    """The child's exit status, which is negative for a signal, and what it printed."""
    with tempfile.TemporaryFile() as source:  # A pipe would block while the child is paused.
        source.write(grammar)
        source.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", trial_child.__file__],
            stdin=source,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C goes to the whole group, and is not meant for it.
        )
    with child:
        try:
            for _ in range(_MAX_POLLS):
                check_cancelled()
                try:
                    _, message = child.communicate(timeout=_POLL_SECONDS)
                except subprocess.TimeoutExpired:
                    continue
                return child.returncode, message.decode(errors="replace")
            return -signal.SIGKILL, "It made no progress."
        finally:
            child.kill()
