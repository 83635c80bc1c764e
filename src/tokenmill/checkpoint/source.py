"""A model by folder or by Hugging Face name."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenmill.checkpoint import layout
from tokenmill.checkpoint.hub_cache import CachedRepository, default_cache_folder
from tokenmill.checkpoint.jsonfile import read_json_object
from tokenmill.checkpoint.safetensors_checkpoint import SafetensorsCheckpoint
from tokenmill.checkpoint.stamps import FileStamps
from tokenmill.exceptions import ModelLoadError

if TYPE_CHECKING:
    from tokenmill.checkpoint.hub import HubClient

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_REVISION = re.compile(r"\w[\w.+@-]*(/\w[\w.+@-]*)*")  # It becomes a path in the cache.


@dataclass(frozen=True)
class _Contents:
    folder: Path
    files: frozenset[str]
    commit: str | None = None  # Set if files that are not in the folder yet can be downloaded.
    hub_error: ModelLoadError | None = None  # Why `files` has only what happens to be cached.


class ModelSource:
    """Downloads each file when it is first needed. What is cached is used with no request."""

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        token: str | bool | None = None,
    ) -> None:
        self.name = os.fspath(name_or_folder)
        self._revision = revision or "main"
        self._stamps = FileStamps()
        self._cache_folder = (
            Path(os.path.expanduser(download_dir)) if download_dir else default_cache_folder()
        )
        self._token = token.strip() if isinstance(token, str) else token
        # The HTTP library would refuse such a token too, but with the token in its message.
        if isinstance(self._token, str) and not (
            self._token.isascii() and self._token.isprintable()
        ):
            raise ModelLoadError(
                "The Hugging Face token has a line break or a non-ASCII character."
            )

    def folder(self) -> Path:
        """A folder with the configuration, tokenizer and templates; perhaps not the weights."""
        self._fetch(layout.settings_files(self._contents.files))
        return self._contents.folder

    def config(self) -> dict[str, Any]:
        if layout.CONFIG not in self._contents.files:
            raise self._lacks(layout.CONFIG)
        if layout.ADAPTER_CONFIG in self._contents.files:  # transformers would apply the adapter.
            raise ModelLoadError(
                f"{self.name} has {layout.ADAPTER_CONFIG}, and LoRA adapters are not supported. "
                "Merge the adapter into the weights, or name the base model alone."
            )
        return read_json_object(self.folder() / layout.CONFIG)

    def generation_config(self) -> dict[str, Any]:
        if layout.GENERATION_CONFIG not in self._contents.files:
            return {}
        return read_json_object(self.folder() / layout.GENERATION_CONFIG)

    def weights(self) -> SafetensorsCheckpoint:
        files = self._contents.files
        if layout.SINGLE_FILE in files:
            shards = [layout.SINGLE_FILE]
        elif layout.SHARD_INDEX in files:
            shards = layout.indexed_shards(*self._fetch([layout.SHARD_INDEX]))
        elif not (shards := layout.numbered_shards(files)):
            raise self._lacks(layout.SINGLE_FILE)
        for shard in shards:
            if shard not in files:
                raise self._contents.hub_error or ModelLoadError(
                    f"{self.name} has no {shard}, which {layout.SHARD_INDEX} names."
                )
        return SafetensorsCheckpoint(self.name, self._fetch(shards))

    def check_unchanged(self) -> None:
        """Call after the last read. Raises if a file has changed since it was handed out."""
        self._stamps.check()

    @cached_property
    def _contents(self) -> _Contents:
        path = Path(os.path.expanduser(self.name))
        if self.name and os.path.isdir(path):
            return _Contents(path.absolute(), _files_in(path))
        if os.path.isfile(path):
            raise ModelLoadError(
                f"{self.name} is a file. A model is a Hugging Face name, or a folder with "
                "config.json and safetensors weights."
            )
        if not _HUB_NAME.fullmatch(self.name):
            raise ModelLoadError(
                f"There is no folder {self.name!r}, and it is not a Hugging Face name "
                "like 'owner/model'."
            )
        if not _REVISION.fullmatch(self._revision):
            raise ModelLoadError(f"Revision {self._revision!r} is not a branch, tag or commit.")
        return self._hub_contents()

    def _hub_contents(self) -> _Contents:
        cache = CachedRepository(self._cache_folder, self.name)
        cached = cache.commit_of(self._revision)
        if cached and (files := cache.listing(cached)):
            return _Contents(cache.snapshot(cached), files, cached)
        try:
            commit, sizes = self._hub().list_files(cached or self._revision)
        except ModelLoadError as error:
            if not cached:
                raise
            logger.info("Using the cached files of %s, unchecked against the Hub.", self.name)
            snapshot = cache.snapshot(cached)
            return _Contents(snapshot, _files_in(snapshot), hub_error=error)
        cache.remember(self._revision, commit, sizes)
        return _Contents(cache.snapshot(commit), frozenset(sizes), commit)

    def _fetch(self, files: Sequence[str]) -> list[Path]:
        folder, commit = self._contents.folder, self._contents.commit
        missing = [file for file in files if not os.path.isfile(folder / file)]
        if missing and commit:
            self._hub().download(commit, missing)
        paths = [folder / file for file in files]
        self._stamps.note(paths)
        return paths

    def _hub(self) -> "HubClient":
        from tokenmill.checkpoint.hub import HubClient

        return HubClient(self.name, self._cache_folder, self._token)

    def _lacks(self, file: str) -> ModelLoadError:
        if self._contents.hub_error:
            return self._contents.hub_error
        other = layout.other_format(self._contents.files)
        return ModelLoadError(
            f"{self.name} has no {file}." + (f" It has {other}." if other else "")
        )


def _files_in(folder: Path) -> frozenset[str]:
    try:
        return frozenset(path.name for path in folder.iterdir() if path.is_file())
    except OSError as error:
        raise ModelLoadError(f"Cannot read the folder {folder}: {error.strerror}.") from error
