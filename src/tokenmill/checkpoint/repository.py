"""The files of a model, in a folder or on the Hugging Face Hub."""

import contextlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.checkpoint.hub_cache import CachedRepository
from tokenmill.exceptions import ModelLoadError

if TYPE_CHECKING:
    from tokenmill.checkpoint.hub import HubClient

logger = logging.getLogger(__name__)

# A large GGUF model has a folder for each type, and sentence-transformers one for each module.
_NESTED = ("*/*.gguf", "*/config.json", "*/model.safetensors")


class Repository:
    """Files that are all in a folder."""

    def __init__(self, name: str, folder: Path, files: frozenset[str]) -> None:
        self.name = name
        self.folder = folder
        self.files = files  # Paths within the folder, of those that are yet to be fetched too.
        self.hub_error: ModelLoadError | None = None  # Why `files` has only what is cached.
        self.uncached: frozenset[str] = frozenset()  # What has left `files` for that reason.

    def missing(self, files: Sequence[str]) -> list[str]:
        return [file for file in files if not os.path.isfile(self.folder / file)]

    def fetch(self, files: Sequence[str], *, optional: bool = False) -> None:
        """Brings the files into the folder. With no Hub, optional ones leave `files` instead."""

    def may_lack(self, file: str) -> bool:
        """Whether the model has this file, or may have it, though it is not in `files`."""
        return False

    def note_absence(self, file: str) -> None:
        """Lets a later start with no Hub know that the model does not have this file."""

    def update(self) -> None:
        """Looks for files that were published after the listing was made."""


class HubRepository(Repository):
    """Downloads each file when it is first needed. What is cached is used with no request."""

    def __init__(self, name: str, revision: str, cache_folder: Path, token: str | bool | None):
        self._revision = revision
        self._cache_folder = cache_folder
        self._cache = CachedRepository(cache_folder, name)
        self._token = token
        self._sizes: dict[str, int] | None = None  # Known once the Hub has answered.
        self._uncached_listing: str | None = None  # The revision whose listing is to be cached.

        commit = self._cache.commit_of(revision)
        self._commit = commit or ""
        listing = commit and self._cache.listing(commit)
        super().__init__(name, self._cache.snapshot(self._commit), listing or frozenset())
        if listing:
            return
        try:
            self._list(commit or revision)
        except ModelLoadError as error:
            if not commit:
                raise
            logger.info("Using the cached files of %s, unchecked against the Hub.", name)
            self.files, self.hub_error = files_in(self.folder), error

    def fetch(self, files: Sequence[str], *, optional: bool = False) -> None:
        if missing := self.missing(files):
            try:
                # With no network this fails at once, where a download would retry for long.
                sizes = self.sizes(wanted=missing[0])
            except ModelLoadError as error:
                if not optional:
                    raise
                self.files, self.hub_error = self.files - set(missing), error
                self.uncached |= set(missing)
                return
            megabytes = sum(sizes.get(file, 0) for file in missing) / 1e6
            logger.info("Downloading %s (%.0f MB): %s", self.name, megabytes, ", ".join(missing))
            for file in missing:
                self._hub().download(self._commit, file)
        if files and self._uncached_listing:
            # A cache that cannot be written still works, at the cost of a request at each launch.
            with contextlib.suppress(ModelLoadError):
                self._hub().cache_listing(self._uncached_listing, files[0])
            self._uncached_listing = None

    def may_lack(self, file: str) -> bool:
        if self.hub_error is None or file in self.files:
            return False
        if listing := self._sizes or self._cache.listing(self._commit):
            return file in listing
        return not self._cache.is_known_absent(self._commit, file)

    def note_absence(self, file: str) -> None:
        cache, commit = self._cache, self._commit
        if not (self.hub_error or cache.listing(commit) or cache.is_known_absent(commit, file)):
            with contextlib.suppress(ModelLoadError):  # huggingface_hub caches the 404.
                self._hub().download(commit, file)

    def sizes(self, wanted: str) -> dict[str, int]:
        """Of every file. `wanted` is what an error says that the cache lacks."""
        return self._sizes or self._hub().list_files(self._commit, wanted)[1]

    def read_range(self, file: str, start: int, count: int) -> bytes:
        return self._hub().read_range(self._commit, file, start, count)

    def update(self) -> None:
        if not self.hub_error:
            with contextlib.suppress(ModelLoadError):
                self._list(self._revision)

    def _list(self, revision: str) -> None:
        self._commit, self._sizes = self._hub().list_files(revision)
        self.folder, self.files = self._cache.snapshot(self._commit), frozenset(self._sizes)
        self._uncached_listing = revision

    def _hub(self) -> "HubClient":
        from tokenmill.checkpoint.hub import HubClient

        return HubClient(self.name, self._cache_folder, self._token)


def files_in(folder: Path) -> frozenset[str]:
    try:
        paths = [*folder.iterdir(), *(path for each in _NESTED for path in folder.glob(each))]
        return frozenset(str(path.relative_to(folder)) for path in paths if os.path.isfile(path))
    except OSError as error:
        raise ModelLoadError(f"Cannot read the folder {folder}: {error.strerror}.") from error
