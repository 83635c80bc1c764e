"""A model by the name that a user gives it: a folder, a GGUF file or a Hugging Face name."""

import copy
import logging
import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tokenmill.checkpoint import layout
from tokenmill.checkpoint.gguf.container import GGUFFile
from tokenmill.checkpoint.gguf.generation import generation_config
from tokenmill.checkpoint.gguf.header import has_magic
from tokenmill.checkpoint.gguf.names import GGUFNames, is_gguf_name, shard_names
from tokenmill.checkpoint.hub_cache import default_cache_folder
from tokenmill.checkpoint.jsonfile import read_json_object
from tokenmill.checkpoint.preview import NoPreviewError, PreviewRepository
from tokenmill.checkpoint.repository import HubRepository, Repository, files_in
from tokenmill.checkpoint.safetensors_checkpoint import SafetensorsCheckpoint
from tokenmill.checkpoint.stamps import FileStamps
from tokenmill.exceptions import ModelLoadError

if TYPE_CHECKING:
    from tokenmill.text.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_PART = r"\w[\w.-]{0,95}"
_HUB_NAME = re.compile(rf"(?P<repository>({_PART}/)?{_PART})(:(?P<tag>[\w.+-]+))?", re.ASCII)
_HUB_FILE = re.compile(rf"(?P<repository>{_PART}/{_PART})/(?P<tag>[\w.+/ -]+\.gguf)", re.ASCII)
_REVISION = re.compile(r"\w[\w.+@-]*(/\w[\w.+@-]*)*")  # It becomes a path in the cache.


class _Place(NamedTuple):
    repository: Repository
    tag: str | None = None  # Chooses among its GGUF files.
    is_file: bool = False  # The tag is the name of a file on disk, which need not end in .gguf.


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
        self._fetch(layout.settings_files(self._repository.files), optional=True)
        return self._repository.folder

    def gguf(self) -> GGUFFile | None:
        """The GGUF file that the name means, or None if it means safetensors."""
        return self._gguf

    def has_config(self) -> bool:
        """False if the model's settings are those in its GGUF file."""
        return self._config_from is not None or self._gguf is None

    def config(self) -> dict[str, Any]:
        if self._gguf is None:
            self._refuse_adapter()
        if self._config_from:
            return self._config_from.config()
        return read_json_object(self._settings_file(layout.CONFIG))

    def generation_config(self) -> dict[str, Any]:
        config = {}
        if self._gguf:
            config = generation_config(self._gguf)
        else:
            folder = self.folder()
            if layout.GENERATION_CONFIG in self._repository.files:
                config = read_json_object(folder / layout.GENERATION_CONFIG)
        return config | (self._config_from.generation_config() if self._config_from else {})

    def require_cached(self, file: str) -> None:
        """For a file that not every model has. With no Hub, the cache may be all that lacks it."""
        if self._config_from:
            self._config_from.require_cached(file)
        elif self._gguf is None:
            self._require_cached(file)

    def has_file(self, name: str) -> bool:
        """Whether this file lies with the config. A GGUF file's neighbours do not count."""
        if self._config_from:
            return self._config_from.has_file(name)
        return self._gguf is None and name in self._repository.files

    def file(self, name: str) -> Path:
        """A file that lies with the config, and that the model cannot do without."""
        if self._config_from:
            return self._config_from.file(name)
        return self.plain_file(name, "which its other files call for")

    def plain_file(self, name: str, reason: str = "which an adapter needs") -> Path:
        self._require([name], reason)
        return self._fetch([name])[0]

    def tokenizer_loader(self) -> Callable[[], "Tokenizer"]:
        """Fetches the files now, and leaves the slow part to a call that any thread may make."""
        from tokenmill.text.tokenizer.from_gguf import tokenizer_from_gguf
        from tokenmill.text.tokenizer.tokenizer import Tokenizer

        if self._gguf:
            return partial(tokenizer_from_gguf, self._gguf.metadata, str(self._gguf.path))
        folder = self.folder()
        if self._repository.hub_error and layout.TOKENIZER not in self._repository.files:
            raise self._repository.hub_error
        uncached = set(layout.settings_files(self._repository.uncached))
        for file in sorted(uncached - {layout.CONFIG, layout.GENERATION_CONFIG}):
            self._require_cached(file)
        self._require_cached(layout.TOKENIZER_CONFIG)
        return partial(Tokenizer.load, folder)

    def weights(self) -> SafetensorsCheckpoint:
        return SafetensorsCheckpoint(self.name, self._fetch(self._safetensors_shards()))

    def preview(self, check: Callable[["ModelSource", dict[str, int]], None], spared: int) -> None:
        """If weights have yet to be downloaded, calls `check` on a source with only their headers.

        It also gets the size of each GGUF model in the repository, by tag. Safetensors of up to
        `spared` bytes get no preview, since config.json tells the rest. Nor does anything whose
        headers cannot be had: the download will say why, or work.
        """
        repository = self._repository
        if not isinstance(repository, HubRepository):
            return
        gguf_shards = self._gguf_shards
        try:
            shards = gguf_shards or self._safetensors_shards()
            if not (missing := repository.missing(shards)):
                return
            sizes = repository.sizes(wanted=missing[0])
            total = sum(sizes.get(shard, 0) for shard in shards)
            if not all(map(sizes.get, missing)) or not (gguf_shards or total > spared):
                return
            temporary = TemporaryDirectory(prefix="tokenmill-")
        except (ModelLoadError, OSError):
            return
        with temporary as folder:
            stand_ins = PreviewRepository(repository, Path(folder), {n: sizes[n] for n in missing})
            source = copy.copy(self)
            source._place, source._stamps = self._place._replace(repository=stand_ins), FileStamps()
            try:
                check(source, self._gguf_names().sizes_by_tag(sizes))
            except NoPreviewError as error:
                logger.info("Cannot check %s before its download. %s", self.name, error)
            except ModelLoadError as error:
                raise ModelLoadError(str(error).replace(folder, repository.name)) from error

    def _safetensors_shards(self) -> list[str]:
        files = self._repository.files
        if layout.SINGLE_FILE in files:
            shards = [layout.SINGLE_FILE]
        elif layout.SHARD_INDEX in files:
            shards = layout.indexed_shards(*self._fetch([layout.SHARD_INDEX]))
        elif not (shards := layout.numbered_shards(files)):
            raise self._lacks(layout.SINGLE_FILE)
        self._require(shards, f"which {layout.SHARD_INDEX} names")
        return shards

    def check_unchanged(self) -> None:
        """Call after the last read. Raises if a file has changed since it was handed out."""
        self._stamps.check()
        if self._config_from:
            self._config_from.check_unchanged()

    @property
    def _repository(self) -> Repository:
        return self._place.repository

    @cached_property
    def _place(self) -> _Place:
        """What is on disk goes before what is on the Hub."""
        path = Path(os.path.expanduser(self.name)).absolute()
        if os.path.isfile(path):
            if not (is_gguf_name(path.name) or has_magic(path)):
                raise ModelLoadError(
                    f"{self.name} is a file, but not a GGUF file. A model is that, a Hugging "
                    "Face name, or a folder with config.json and safetensors weights."
                )
            return _Place(Repository(self.name, path.parent, frozenset()), path.name, is_file=True)
        folder_name, _, tag = self.name.rpartition(":")
        for name, folder_tag in ((self.name, None), (folder_name, tag or None)):
            if name and os.path.isdir(folder := Path(os.path.expanduser(name)).absolute()):
                return _Place(Repository(name, folder, files_in(folder)), folder_tag)

        match = _HUB_NAME.fullmatch(self.name) or _HUB_FILE.fullmatch(self.name)
        is_gguf = is_gguf_name(self.name)
        if match is None or (is_gguf and not match["tag"] and os.path.isdir(path.parent)):
            raise ModelLoadError(
                f"There is no {'file' if is_gguf else 'folder'} {self.name!r}, and it is not a "
                "Hugging Face name like 'owner/model' or 'owner/model:Q4_K_M'."
            )
        if not _REVISION.fullmatch(self._revision):
            raise ModelLoadError(f"Revision {self._revision!r} is not a branch, tag or commit.")
        hub = HubRepository(match["repository"], self._revision, self._cache_folder, self._token)
        return _Place(hub, match["tag"])

    @cached_property
    def _gguf(self) -> GGUFFile | None:
        repository, tag, is_file = self._place
        if tag and is_file:
            self._fetch(shard_names(tag))
            return GGUFFile(repository.folder / tag)
        return GGUFFile(self._fetch(self._gguf_shards)[0]) if self._gguf_shards else None

    @cached_property
    def _gguf_shards(self) -> list[str]:
        """Those that a tag or the default chooses in a folder or a repository, if any."""
        repository, tag, _ = self._place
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

    def _refuse_adapter(self) -> None:
        files = self._repository.files
        # transformers would apply the adapter, so running the weights without it would be wrong.
        if layout.CONFIG in files and layout.ADAPTER_CONFIG in files:
            raise ModelLoadError(
                f"{self.name} has {layout.ADAPTER_CONFIG}, so it is unclear which model is meant. "
                "Name the base model alone, and pass the LoRA adapter with --lora-modules."
            )

    def _require_cached(self, file: str) -> None:
        repository = self._repository
        if repository.may_lack(file):
            raise ModelLoadError(
                f"The cache has no {file} of {self.name}, and the Hugging Face Hub cannot be "
                "asked for it. Answers may be wrong without it, so start once with a connection. "
                f"To run on the cached files alone, name their folder: {repository.folder}"
            ) from repository.hub_error
        if file not in repository.files:
            repository.note_absence(file)

    def _settings_file(self, file: str) -> Path:
        # Asked twice: first to spare a download, then because the Hub may be out of reach.
        if file in self._repository.files:
            folder = self.folder()
            if file in self._repository.files:
                return folder / file
        raise self._lacks(file)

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

    def _lacks(self, file: str) -> ModelLoadError:
        if self._repository.hub_error:
            return self._repository.hub_error
        other = layout.other_format(self._repository.files)
        return ModelLoadError(
            f"{self.name} has no {file}." + (f" It has {other}." if other else "")
        )
