"""A model's files, by the name that a user gives it: its settings, tokenizer and weights."""

import contextlib
import copy
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tokenmill.checkpoint import assistants, layout
from tokenmill.checkpoint.gguf.container import GGUFFile
from tokenmill.checkpoint.gguf.generation import generation_config
from tokenmill.checkpoint.gguf.names import GGUFNames, is_gguf_name, shard_names
from tokenmill.checkpoint.gguf.projectors import ProjectorFile, find_projector
from tokenmill.checkpoint.hub_cache import default_cache_folder
from tokenmill.checkpoint.jsonfile import read_json_object
from tokenmill.checkpoint.preview import preview_of
from tokenmill.checkpoint.repository import HubRepository, Location, Repository, locate
from tokenmill.checkpoint.safetensors_checkpoint import SafetensorsCheckpoint
from tokenmill.checkpoint.stamps import FileStamps
from tokenmill.exceptions import ModelLoadError

if TYPE_CHECKING:
    from tokenmill.text.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class ModelSource:
    """Finds a model's files, and downloads each when it is first needed.

    `prefer` decides for a folder or a repository that has GGUF files beside others, when the name
    has no tag. "settings" is for a source of only a tokenizer or a config, whose JSON files spare
    the download of a GGUF file. `config_from` is a source whose config replaces this one's.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        token: str | bool | None = None,
        *,
        prefer: Literal["safetensors", "gguf", "settings"] = "safetensors",
        config_from: "ModelSource | None" = None,
    ) -> None:
        self.name = os.fspath(name_or_folder)
        self._revision = revision or "main"
        self._prefer = prefer
        self._config_from = config_from
        self._stamps = FileStamps()
        self.is_fresh = False  # Whether it has downloaded weights.
        self._original: ModelSource | None = None  # Of a preview.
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

    # The settings, which `config_from` replaces.

    def has_config(self) -> bool:
        """False if the model's settings are those in its GGUF file."""
        return self._config_from is not None or not self._gguf_shards

    def config(self) -> dict[str, Any]:
        files = self._repository.files
        # transformers would apply the adapter, so running the weights without it would be wrong.
        if not self._gguf_shards and {layout.CONFIG, layout.ADAPTER_CONFIG} <= files:
            raise ModelLoadError(
                f"{self.name} has {layout.ADAPTER_CONFIG}, so it is unclear which model is meant. "
                "Name the base model alone, and pass the LoRA adapter with --lora-modules."
            )
        if self._config_from:
            return self._config_from.config()
        if (config := self._read_settings(layout.CONFIG)) is None:
            raise self._missing_error(layout.CONFIG)
        return config

    def generation_config(self) -> dict[str, Any]:
        file = self.gguf()
        own = generation_config(file) if file else self._read_settings(layout.GENERATION_CONFIG)
        return (own or {}) | (self._config_from.generation_config() if self._config_from else {})

    def has_file(self, name: str) -> bool:
        """Whether this file lies with the config. A GGUF file's neighbours do not count."""
        if self._config_from:
            return self._config_from.has_file(name)
        return not self._gguf_shards and name in self._repository.files

    def file(self, name: str, reason: str = "which its other files call for") -> Path:
        """A file that lies with the config, and that the model cannot do without."""
        if self._config_from:
            return self._config_from.file(name, reason)
        self._require([name], reason)
        return self._fetch([name])[0]

    def require_cached(self, file: str) -> None:
        """For a file that not every model has. With no Hub, the cache may be all that lacks it."""
        if self._config_from:
            self._config_from.require_cached(file)
        elif not self._gguf_shards:
            self._repository.require_cached(file)

    def _read_settings(self, file: str) -> dict[str, Any] | None:
        if file in self._repository.files:
            self.folder()  # With the Hub out of reach, this drops uncached files from the list.
        if file not in self._repository.files:
            return None
        return read_json_object(self._repository.folder / file)

    # The tokenizer.

    def folder(self) -> Path:
        """A folder with the configuration, tokenizer and templates; perhaps not the weights."""
        self._fetch(layout.settings_files(self._repository.files), optional=True)
        return self._repository.folder

    def tokenizer_loader(self) -> Callable[[], "Tokenizer"]:
        """Fetches the files now, and leaves the slow part to a call that any thread may make."""
        from tokenmill.text.tokenizer.from_gguf import tokenizer_from_gguf
        from tokenmill.text.tokenizer.tokenizer import Tokenizer

        if gguf := self.gguf():
            return partial(tokenizer_from_gguf, gguf.metadata, str(gguf.path))
        folder, repository = self.folder(), self._repository
        has_vocabulary = {layout.TOKENIZER, layout.WORD_PIECES}.intersection(repository.files)
        if repository.hub_error and not has_vocabulary:
            raise repository.hub_error
        uncached = repository.uncached - {layout.CONFIG, layout.GENERATION_CONFIG}
        for file in [*sorted(uncached), layout.TOKENIZER_CONFIG]:
            repository.require_cached(file)
        return partial(Tokenizer.load, folder)

    # The weights.

    def gguf(self) -> GGUFFile | None:
        """The GGUF file that the name means, or None if it means safetensors."""
        return self._gguf

    def projector(self) -> ProjectorFile | None:
        """The file with the tower of a GGUF model. It may be yet to be downloaded."""
        file = self._gguf
        return find_projector(self._location, self._gguf_shards[0], file) if file else None

    def assistant(self, may_download: bool) -> "ModelSource | None":
        """What seems to be the assistant of a Gemma 4. Without `may_download`, no Hub is asked.

        Raises ModelLoadError if there should be one that cannot be had.
        """
        if self._original:
            return self._original.assistant(may_download)
        if shards := self._gguf_shards:
            found = assistants.beside_gguf(self._location, shards[0], may_download)
        else:
            found = assistants.beside_safetensors(self._repository, self.locate_other, may_download)
        if found is None:
            return None
        repository, file, is_file = found
        place = repository.folder if is_file else repository.name
        source = ModelSource(f"{place}/{file}" if file else place)
        source._location = found
        return source

    def locate_other(self, name: str) -> Location:
        """With this source's cache and token."""
        return locate(name, "main", self._cache_folder, self._token)

    def weights(self) -> SafetensorsCheckpoint:
        return SafetensorsCheckpoint(self.name, self._fetch_weights(self._safetensors_shards()))

    @contextlib.contextmanager
    def preview(self, above_bytes: int) -> Iterator["ModelSource | None"]:
        """This source with only the headers of the weights that are yet to be downloaded.

        It is None if there are none, or if they are safetensors of at most `above_bytes`. If the
        Hub will not send a header, the block ends early with no error: the download may yet work.
        """
        shards = self._gguf_shards
        if shards:
            above_bytes = 0  # The settings of a GGUF model are in its header.
        else:
            with contextlib.suppress(ModelLoadError):  # `weights` will say what is missing.
                shards = self._safetensors_shards()
        with preview_of(self._repository, shards, above_bytes) as stand_ins:
            if stand_ins is None:
                yield None
                return
            source = copy.copy(self)
            source._location = self._location._replace(repository=stand_ins)
            source._stamps, source._original = FileStamps(), self
            yield source

    @property
    def is_preview(self) -> bool:
        return self._original is not None

    def gguf_sizes(self) -> dict[str, int]:
        """The bytes of each GGUF model in the repository, by tag."""
        files = sorted(filter(is_gguf_name, self._repository.files))
        sizes = self._gguf_names().sizes_by_tag(self._repository.sizes("its list of files", files))
        return {tag: size for tag, size in sizes.items() if size}

    def download_bytes(self) -> int:
        """Of the weights on the Hub, or 0 if it does not say."""
        files = self._gguf_shards or self._safetensors_shards()
        sizes = self._repository.sizes("its list of files", files)
        return sum(sizes.get(file, 0) for file in files)

    def check_unchanged(self) -> None:
        """Call after the last read. Raises if a file has changed since it was handed out."""
        self._stamps.check()
        if self._config_from:
            self._config_from.check_unchanged()

    @cached_property
    def _gguf(self) -> GGUFFile | None:
        if not self._gguf_shards:
            return None
        first, *_ = self._fetch_weights(self._gguf_shards)
        repository, tag, is_file = self._location
        return GGUFFile(repository.folder / tag if tag and is_file else first)

    @cached_property
    def _gguf_shards(self) -> list[str]:
        """The files that the name means. Empty if it means safetensors."""
        repository, tag, is_file = self._location
        if tag and is_file:
            return shard_names(tag)
        if tag is None and not self._defaults_to_gguf():
            return []
        if tag and not self._gguf_names().matching(tag):
            repository.update()
        names = self._gguf_names()
        if repository.hub_error and not (names.matching(tag) if tag else names):
            raise repository.hub_error
        shards = shard_names(names.choose(tag))
        self._require(shards, "which is a shard of the model")
        if repository.missing(shards):
            names.refuse_unsupported(shards[0])
        logger.info("Using %s of %s.", shards[0], repository.name)
        return shards

    def _gguf_names(self) -> GGUFNames:
        return GGUFNames(self._repository.name, self._repository.files)

    def _defaults_to_gguf(self) -> bool:
        files = self._repository.files
        if self._prefer == "gguf":
            return True
        if self._prefer == "settings" and layout.settings_files(files):
            return False
        return not layout.has_safetensors(files) and bool(self._gguf_names())

    def _safetensors_shards(self) -> list[str]:
        files = self._repository.files
        if layout.SINGLE_FILE in files:
            shards = [layout.SINGLE_FILE]
        elif layout.SHARD_INDEX in files:
            shards = layout.indexed_shards(*self._fetch([layout.SHARD_INDEX]))
        elif not (shards := layout.numbered_shards(files)):
            raise self._missing_error(layout.SINGLE_FILE)
        self._require(shards, f"which {layout.SHARD_INDEX} names")
        return shards

    # The repository.

    @cached_property
    def _location(self) -> Location:
        return locate(self.name, self._revision, self._cache_folder, self._token)

    @property
    def _repository(self) -> Repository:
        return self._location.repository

    def _require(self, files: Sequence[str], reason: str) -> None:
        for file in files:
            if file not in self._repository.files:
                raise self._repository.hub_error or ModelLoadError(
                    f"{self.name} has no {file}, {reason}."
                )

    def _fetch(self, files: Sequence[str], *, optional: bool = False) -> list[Path]:
        self._repository.fetch(files, optional=optional)
        paths = [self._repository.folder / file for file in files]
        self._stamps.note(paths)
        return paths

    def _fetch_weights(self, files: Sequence[str]) -> list[Path]:
        if isinstance(self._repository, HubRepository) and self._repository.missing(files):
            self.is_fresh = True
        return self._fetch(files)

    def _missing_error(self, file: str) -> ModelLoadError:
        if self._repository.hub_error:
            return self._repository.hub_error
        other = layout.other_format(self._repository.files)
        return ModelLoadError(
            f"{self.name} has no {file}." + (f" It has {other}." if other else "")
        )
