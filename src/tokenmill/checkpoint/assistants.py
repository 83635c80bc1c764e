"""Where a model's assistant lies, if nobody names one."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from tokenmill.checkpoint.gguf.names import GGUFNames
from tokenmill.checkpoint.ollama_store import layers_beside
from tokenmill.checkpoint.repository import (
    HubRepository,
    Location,
    Repository,
    files_in,
    offline,
    on_the_hub,
)
from tokenmill.exceptions import ModelLoadError

# Under any other owner, a repository of the matching name need not be the publisher's work.
_OFFICIAL = re.compile(r"google/gemma-4-[\w-]+-it", re.IGNORECASE)
_SUFFIX = "-assistant"


def beside_gguf(location: Location, model: str, may_download: bool) -> Location | None:
    """For the model in the file of this name."""
    repository = location.repository
    if location.is_file:
        if layers := layers_beside(repository.folder / model, "draft"):
            return Location(repository, min(layers), is_file=True)
        repository = _folder(repository.folder)
    # Nothing is downloaded for a name that a whole model could have.
    is_on_hub = isinstance(repository, HubRepository)
    names = GGUFNames(repository.name, repository.files).assistants(model, by_prefix=is_on_hub)
    here = [name for name in names if not repository.missing([name])]
    if names and not (here or may_download):
        raise ModelLoadError(f"The cache does not have {names[0]} for {repository.name}.")
    return Location(repository, (here or names)[0], is_file=not is_on_hub) if names else None


def beside_safetensors(
    repository: Repository, locate: Callable[[str], Location], may_download: bool
) -> Location | None:
    if not isinstance(repository, HubRepository):
        folder = Path(f"{repository.folder}{_SUFFIX}")
        return Location(_folder(folder)) if os.path.isdir(folder) else None
    if not _OFFICIAL.fullmatch(repository.name):
        return None
    with on_the_hub() if may_download else offline(skips_folders=True):
        return locate(repository.name + _SUFFIX)


def _folder(path: Path) -> Repository:
    return Repository(str(path), path, files_in(path))
