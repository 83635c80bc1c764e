"""Looks into the Hugging Face cache without huggingface_hub, which is slow to import.

The layout is the documented one: refs/REVISION holds a commit, and snapshots/COMMIT its files.
Any program may have filled a snapshot in part, so only a listing of the commit shows that nothing
is missing. `hf download` leaves one in trees/COMMIT.json; ours, tokenmill/COMMIT.json, is the one
addition to the layout.
"""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Collection
from pathlib import Path

COMMIT = re.compile(r"[0-9a-f]{40}")


def default_cache_folder() -> Path:
    """The same folder, from the same variables, as huggingface_hub's HF_HUB_CACHE."""
    home = os.getenv(
        "HF_HOME", os.path.join(os.getenv("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    )
    cache = os.getenv("HF_HUB_CACHE", os.getenv("HUGGINGFACE_HUB_CACHE", os.path.join(home, "hub")))
    return Path(os.path.expandvars(os.path.expanduser(cache)))


class CachedRepository:
    def __init__(self, cache_folder: Path, name: str) -> None:
        self._folder = cache_folder / f"models--{name.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def commit_of(self, revision: str) -> str | None:
        """The commit that a revision meant when it was downloaded, if any of it is here."""
        commit = revision
        if not COMMIT.fullmatch(revision):
            with contextlib.suppress(OSError, UnicodeError):
                commit = (self._folder / "refs" / revision).read_text().strip()
        found = COMMIT.fullmatch(commit) and os.path.isdir(self.snapshot(commit))
        return commit if found else None

    def listing(self, commit: str) -> frozenset[str] | None:
        """The names of all files that the Hub has at this commit, if they were ever noted."""
        for path in (self._listing_path(commit), self._folder / "trees" / f"{commit}.json"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                return frozenset(map(str, json.loads(path.read_bytes())["files"]))
        return None

    def remember(self, revision: str, commit: str, files: Collection[str]) -> None:
        # A read-only cache still works: it costs a request at each start.
        with contextlib.suppress(OSError):
            # huggingface_hub takes a repository with no snapshots folder for a corrupt one.
            self.snapshot(commit).parent.mkdir(parents=True, exist_ok=True)
            self._write(self._listing_path(commit), json.dumps({"files": sorted(files)}))
            if revision != commit:
                self._write(self._folder / "refs" / revision, commit)

    def _listing_path(self, commit: str) -> Path:
        return self._folder / "tokenmill" / f"{commit}.json"

    def _write(self, path: Path, text: str) -> None:
        """In one step, because replicas that start together share the cache."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._folder / "tokenmill" / f"{uuid.uuid4().hex}.tmp"
        draft.write_text(text)
        draft.replace(path)
