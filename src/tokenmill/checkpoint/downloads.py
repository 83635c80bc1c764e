"""The models whose weights are in the Hugging Face cache, judged by the names of their files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tokenmill.checkpoint import layout
from tokenmill.checkpoint.gguf.names import GGUFNames, is_gguf_name, shard_names
from tokenmill.checkpoint.hub_cache import CachedRepository
from tokenmill.checkpoint.repository import files_in
from tokenmill.exceptions import ModelLoadError


class Download(NamedTuple):
    names: list[str]  # The first is one that `locate` reads as these very files.
    repository: str
    commit: str
    weights: list[Path]
    others: list[Path]  # The snapshot's files that are no model's weights.
    records: list[Path]  # Where the cache notes which files the Hub has or lacks.
    tag: str | None = None  # Of a GGUF file.


def downloads(cache_folder: Path) -> Iterator[Download]:
    """Of each repository's main branch, or else of its newest snapshot."""
    for folder in sorted(cache_folder.glob("models--*")):
        name = folder.name.removeprefix("models--").replace("--", "/")
        cache = CachedRepository(cache_folder, name)
        with contextlib.suppress(ModelLoadError, OSError):  # It may be removed at this moment.
            if commit := cache.commit_of("main") or cache.newest_commit():
                yield from _in_snapshot(name, commit, cache)


def _in_snapshot(name: str, commit: str, cache: CachedRepository) -> Iterator[Download]:
    folder = cache.snapshot(commit)
    files = files_in(folder)
    ggufs = GGUFNames(name, files)
    weights = sorted(it for it in files if it.endswith(".safetensors") and "/" not in it)
    models = [it for it in sorted(files) if ggufs.matching(it) and not ggufs.only_drafts(it)]
    others = [folder / it for it in sorted(files) if it not in weights and it not in models]
    records = [folder.parents[1] / "trees", folder.parents[1] / ".no_exist" / commit]
    has_safetensors = bool(weights) and layout.has_safetensors(files)
    if has_safetensors:
        yield Download(
            _spellings(name), name, commit, [folder / it for it in weights], others, records
        )
    if not ggufs:
        return
    published = GGUFNames(name, cache.listing(commit) or files)
    default = None if has_safetensors else _chosen(ggufs, None)
    tags = {_chosen(published, tag): tag for tag in ggufs.sizes_by_tag({}) if not is_gguf_name(tag)}
    for file in filter(is_gguf_name, models):
        shards, tag = shard_names(file), tags.get(file, "")
        if file == shards[0] and files.issuperset(shards):
            names = [f"{name}:{tag}", f"hf.co/{name}:{tag}"] if tag else []
            names += [f"{name}/{file}", *(_spellings(name) if file == default else ())]
            paths = [folder / it for it in shards]
            yield Download(names, name, commit, paths, others, records, tag)


def _chosen(names: GGUFNames, tag: str | None) -> str | None:
    try:
        return names.choose(tag)
    except ModelLoadError:
        return None


def _spellings(name: str) -> list[str]:
    """Ollama's apps add a tag to a name that has none."""
    return [name, f"{name}:latest", f"hf.co/{name}", f"hf.co/{name}:latest"]
