"""Which file holds the tower of a GGUF model: llama.cpp's `mmproj`, or a layer of Ollama's."""

from dataclasses import dataclass, field
from pathlib import Path

from tokenmill.checkpoint.gguf.container import GGUFFile
from tokenmill.checkpoint.gguf.names import GGUFNames, has_tag, is_projector, stem_of
from tokenmill.checkpoint.messages import quoted
from tokenmill.checkpoint.ollama_store import layers_beside
from tokenmill.checkpoint.repository import HubRepository, Location, Repository, files_in
from tokenmill.checkpoint.stamps import FileStamps
from tokenmill.exceptions import ModelLoadError

_ADVICE = "Name the right one with --mmproj or mmproj=."


@dataclass(frozen=True)
class ProjectorFile:
    repository: Repository
    name: str
    stamps: FileStamps = field(default_factory=FileStamps)

    @property
    def is_here(self) -> bool:
        return not self.repository.missing([self.name])

    @property
    def hub_name(self) -> str | None:
        """What stands for its contents, before its download and after."""
        if not isinstance(self.repository, HubRepository):
            return None
        return f"{self.repository.name}@{self.repository.folder.name}/{self.name}"

    def open(self) -> GGUFFile:
        self.repository.fetch([self.name])
        self.stamps.note([path := self.repository.folder / self.name])
        return GGUFFile(path)


def named_projector(location: Location) -> ProjectorFile:
    repository, name, is_file = location
    if name and not is_file and name not in repository.files:
        repository.update()
    if not name or not (is_file or name in repository.files):
        raise repository.hub_error or ModelLoadError(
            f"mmproj must be a GGUF file, on disk or as owner/repository/FILE.gguf, and "
            f"{quoted(repository.name + (f'/{name}' if name else ''))} is none."
        )
    return ProjectorFile(repository, name)


def find_projector(location: Location, name: str, model: GGUFFile) -> ProjectorFile | None:
    """For the model in the file of this name. Raises if it is unclear whose a projector is."""
    repository = location.repository
    if location.is_file:
        if layer := _ollamas_projector(repository.folder / name):
            return ProjectorFile(repository, layer)
        folder = repository.folder
        if has_tag(f"{folder.name}/") and not any(map(is_projector, files_in(folder))):
            folder, name = folder.parent, f"{folder.name}/{name}"  # A folder for each type.
        repository = Repository(str(folder), folder, files_in(folder))
    names = GGUFNames(repository.name, repository.files)
    candidates = [ProjectorFile(repository, each) for each in names.projectors(name)]
    if not candidates:
        return None
    if type(repository) is not Repository:  # What was published together belongs together.
        return candidates[0]
    # A folder may hold whatever was ever downloaded, and a tower fits any model of its width.
    own = model.metadata.get("general.name")
    for each in candidates:
        if stem_of(each.name) == stem_of(name) != "":
            return each
        theirs = each.open().metadata.get("general.name")
        if _plain(own) == _plain(theirs) if own and theirs else names.has_one_model():
            return each
    raise ModelLoadError(
        f"Nothing shows that {quoted(candidates[0].name)} in {repository.folder} was made for "
        f"this model. {_ADVICE}"
    )


def _plain(name: object) -> str:
    return "".join(filter(str.isalnum, str(name).lower()))


def _ollamas_projector(blob: Path) -> str | None:
    """The name of the blob that the model's manifests list beside it."""
    found = layers_beside(blob, "projector")
    if len(found) > 1:
        raise ModelLoadError(f"Ollama's manifests give {blob.name} several projectors. {_ADVICE}")
    return next(iter(found), None)
