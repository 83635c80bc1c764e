"""Removes a model from the Hugging Face cache, with the packs that were made from it."""

import dataclasses
import os
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import (
    CachedFileInfo,
    CachedRepoInfo,
    DeleteCacheStrategy,
    HFCacheInfo,
    scan_cache_dir,
)

from tokenmill.checkpoint.gguf.names import is_drafter, is_gguf_name, is_projector
from tokenmill.checkpoint.repository import repository_of
from tokenmill.exceptions import TokenmillError
from tokenmill.loading.catalog import Catalog, Entry
from tokenmill.runner.packs.folder import PackFile, PackFolder


class NotDownloadedError(TokenmillError):
    pass


@dataclasses.dataclass(frozen=True)
class Removal:
    """What would go. Nothing has gone until `execute`."""

    name: str
    folder: Path  # The repository's.
    is_whole: bool  # Else the folder has another model too, and only this one's weights go.
    strategy: DeleteCacheStrategy
    pack_folder: PackFolder
    packs: list[PackFile]

    @property
    def pack_bytes(self) -> int:
        return sum(pack.num_bytes for pack in self.packs)

    @property
    def num_bytes(self) -> int:
        return self.strategy.expected_freed_size + self.pack_bytes

    def execute(self) -> None:
        """A server that has the model loaded runs on until it unloads it."""
        try:
            self.strategy.execute()
            self.pack_folder.delete(self.packs)
        except OSError as error:
            raise TokenmillError(f"Cannot remove {error.filename}: {error.strerror}.") from error
        # huggingface_hub only logs what it may not delete.
        paths = self.strategy.repos | self.strategy.snapshots | self.strategy.blobs
        if left := sorted(filter(os.path.lexists, paths)):
            raise TokenmillError(f"Cannot remove {left[0]}. Check its permissions.")


def plan_removal(catalog: Catalog, name: str, pack_dir: str | None = None) -> Removal:
    """The name of a repository also stands for a download that was never finished."""
    entry = catalog.find(name)
    if entry and entry.repository is None:
        raise TokenmillError(
            f"{entry.name} is in Ollama's store, which tokenmill only reads. "
            f"Remove it with `ollama rm {entry.name}`."
        )
    repository = entry.repository if entry else repository_of(name)
    folder = catalog.folder.resolve() / f"models--{(repository or '').replace('/', '--')}"
    if not (repository and folder.is_dir() and (entry or name.endswith(repository))):
        raise NotDownloadedError(f"{name} is not downloaded. `tokenmill list` shows what is.")
    cache = _scan(folder)
    files = [file for repo in cache.repos for each in repo.revisions for file in each.files]
    own = _weights_of(entry, files) if entry else []
    is_whole = entry is None or not any(_is_other_model(entry, it) for it in set(files) - set(own))
    if is_whole:
        commits = [each.commit_hash for repo in cache.repos for each in repo.revisions]
        strategy = cache.delete_revisions(*commits)
        unfinished = sum(path.stat().st_size for path in folder.glob("blobs/*.incomplete"))
        size = strategy.expected_freed_size + unfinished
        strategy = dataclasses.replace(
            strategy, repos=frozenset([folder]), expected_freed_size=size
        )
    else:
        strategy = _deleting(cache, own, files)
    pack_folder = PackFolder(pack_dir)
    # A blob may be a link in its turn, to a file that several repositories share.
    sources = (
        [folder, *(it.blob_path for it in files)] if is_whole else [it.blob_path for it in own]
    )
    packs = pack_folder.files_from(sources)
    return Removal(
        entry.name if entry else repository, folder, is_whole, strategy, pack_folder, packs
    )


def _scan(folder: Path) -> HFCacheInfo:
    """Of one repository, since a fork has the same commits, and they are deleted by commit."""
    try:
        cache = scan_cache_dir(folder.parent)
    except OSError as error:
        raise TokenmillError(f"Cannot read {error.filename}: {error.strerror}.") from error
    repos = frozenset(repo for repo in cache.repos if repo.repo_path == folder)
    files = (file for repo in repos for each in repo.revisions for file in each.files)
    for place in folder, folder / "blobs", *(file.file_path.parent for file in files):
        if place.resolve() != place:
            raise TokenmillError(f"{place} leads out of the cache by a link. Delete it by hand.")
    if not repos and any(folder.glob("snapshots/*/*")):
        raise TokenmillError(f"{folder} is damaged, so its size is unknown. Delete it by hand.")
    return dataclasses.replace(cache, repos=frozenset(map(_without_foreign_blobs, repos)))


def _without_foreign_blobs(repo: CachedRepoInfo) -> CachedRepoInfo:
    """huggingface_hub takes the target of any link for a blob, be it a user's file or Ollama's."""

    def own(file: CachedFileInfo) -> CachedFileInfo:
        if file.blob_path == file.file_path or file.blob_path.parent == repo.repo_path / "blobs":
            return file
        return dataclasses.replace(file, blob_path=file.file_path, size_on_disk=0)

    revisions = (
        dataclasses.replace(each, files=frozenset(map(own, each.files))) for each in repo.revisions
    )
    return dataclasses.replace(repo, revisions=frozenset(revisions))


def _weights_of(entry: Entry, files: Collection[CachedFileInfo]) -> list[CachedFileInfo]:
    """In every revision."""
    if not entry.is_gguf:
        return [file for file in files if file.file_name.endswith(".safetensors")]
    names = set(map(_name_in_snapshot, entry.files))
    return [file for file in files if _name_in_snapshot(file.file_path) in names]


def _is_other_model(entry: Entry, file: CachedFileInfo) -> bool:
    """Beside a GGUF file, other weights are another model, and its tower and drafter are not."""
    name = file.file_name
    if is_gguf_name(name):
        drafts_for_it = is_drafter(name) and not is_drafter(entry.files[0].name)
        return not (is_projector(name) or (entry.is_gguf and drafts_for_it))
    return entry.is_gguf and name.endswith((".safetensors", ".bin", ".onnx", ".pt", ".pth"))


def _name_in_snapshot(path: Path) -> tuple[str, ...]:
    start = max(i for i, part in enumerate(path.parts) if part.startswith("models--"))
    return path.parts[start + 3 :]


def _deleting(
    cache: HFCacheInfo, own: Collection[CachedFileInfo], files: Collection[CachedFileInfo]
) -> DeleteCacheStrategy:
    if hasattr(cache, "delete_files"):
        return cache.delete_files(*own)
    # Older versions of huggingface_hub plan only whole revisions.
    kept = {file.blob_path for file in files if file not in own}
    sizes = {file.blob_path: file.size_on_disk for file in own if file.blob_path not in kept}
    links = frozenset(file.file_path for file in own)  # As snapshots, they go before their blobs.
    blobs = frozenset(sizes) - links
    return DeleteCacheStrategy(sum(sizes.values()), blobs, frozenset(), frozenset(), links)
