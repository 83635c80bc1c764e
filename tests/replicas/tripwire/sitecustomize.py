"""Loaded by every Python process of a tested Ray: it stops and records any way off the machine."""

import os
import sys

LOOPBACK = {None, "", "localhost", "127.0.0.1", "::1"}


def _note(line):
    with open(os.environ["TRIPWIRE_LOG"], "a") as log:
        print(line, file=log)


def _watch(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if host not in LOOPBACK:
        _note(f"{event} {host} by {sys.argv[0]}")
        raise ConnectionRefusedError(f"A test forbids contact with {host}.")


_note(f"watching {os.getpid()}")
sys.addaudithook(_watch)
