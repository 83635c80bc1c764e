"""Reads Ollama's store, and never writes to it.

manifests/HOST/NAMESPACE/MODEL/TAG is a JSON list of layers, each of which is a file in blobs/.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.checkpoint.jsonfile import read_json_object
from tokenmill.checkpoint.messages import quoted, unreadable_error
from tokenmill.exceptions import ModelLoadError, UnsupportedError

_OF_THE_SERVICE = Path("/usr/share/ollama/.ollama/models")  # Where its Linux installer puts it.
_HOST, _NAMESPACE = "registry.ollama.ai", "library"
_PART = re.compile(r"\w[\w.:-]*", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER = "application/vnd.ollama.image."
_READ = ("model", "projector", "system", "params", "messages", "template", "prompt", "license")
_HARMLESS = ("draft", "embed")  # One only adds speed, and Ollama itself ignores the other.
_REFUSED = {
    "adapter": "an adapter, and tokenmill reads adapters only from PEFT's files",
    "tensor": "safetensors in Ollama's own layout, and tokenmill reads only its GGUF files",
}
_MAX_TEXT_BYTES = 4 * 2**20


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str = ""
    digest: str = ""
    size: int = 0
    parent: str = msgspec.field(default="", name="from")  # The model that it was copied from.


class _Manifest(msgspec.Struct):
    config: _Layer = msgspec.field(default_factory=_Layer)
    layers: list[_Layer] | None = None


@dataclass(frozen=True, kw_only=True)
class OllamaModel:
    """What a Modelfile made of a GGUF file."""

    digest: str  # Of the manifest. It is the id that Ollama shows.
    num_bytes: int
    weights: Path
    projector: Path | None = None
    system: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)  # As in a request's `options`.
    messages: list[dict[str, Any]] = field(default_factory=list)  # They open every chat.
    template: str = ""  # In Go's syntax. Chats take the GGUF file's own template instead.
    replaces_template: bool = False  # Whether a user's Modelfile gave it in place of the maker's.
    licenses: tuple[str, ...] = ()
    config: dict[str, Any] = field(default_factory=dict)  # Such as model_family and file_type.

    def check_template(self, given: str | None) -> None:
        """For a chat. The GGUF file's template can stand in for its maker's, and for no other."""
        if self.replaces_template and given is None:
            raise UnsupportedError(
                "This model's Modelfile has a TEMPLATE of its own, in Go's syntax, which tokenmill "
                "does not run. Give it in Jinja with --chat-template, or send a raw prompt.",
                parameter="model",
            )


def default_stores() -> list[Path]:
    if given := os.environ.get("OLLAMA_MODELS"):
        return [Path(given).expanduser().absolute()]
    return [Path(os.path.expanduser("~/.ollama/models")), _OF_THE_SERVICE]


def manifests(store: Path) -> Iterator[tuple[list[str], Path]]:
    """Each with the names that it answers to. The first is the one that Ollama lists."""
    try:
        paths = sorted(store.glob("manifests/*/*/*/*"))
    except OSError:
        return
    for path in paths:
        host, namespace, model, tag = path.parts[-4:]
        if all(map(_PART.fullmatch, path.parts[-4:])) and os.path.isfile(path):
            names = [f"{host}/{namespace}/{model}"]
            if host.lower() == _HOST:
                names.insert(0, f"{namespace}/{model}")
                if namespace.lower() == _NAMESPACE:
                    names.insert(0, model)
            yield [f"{name}:{tag}" for name in names] + (names if tag == "latest" else []), path


def blobs_of(manifest: Path) -> list[Path]:
    """Whether or not it is sound."""
    try:
        digests = _DIGEST.findall(_read(manifest).decode(errors="replace"))
    except ModelLoadError:
        return []
    return [manifest.parents[4] / "blobs" / f"sha256-{digest}" for digest in digests]


def read_manifest(name: str, path: Path) -> OllamaModel:
    data, blobs = _read(path), path.parents[4] / "blobs"
    try:
        manifest = msgspec.json.decode(data, type=_Manifest)
        layers = manifest.layers or []
        files = _files_by_kind(name, layers, blobs)

        def texts(*kinds: str) -> list[str]:
            return [_read(it).decode(errors="replace") for kind in kinds for it in files[kind]]

        def last(*kinds: str) -> str:
            return "".join(texts(*kinds)[-1:])

        config = _read(_blob(blobs, manifest.config)) if manifest.config.digest else b"{}"
        messages = msgspec.json.decode(last("messages") or "[]", type=list[dict[str, Any]] | None)
        return OllamaModel(
            digest=hashlib.sha256(data).hexdigest(),
            num_bytes=sum(layer.size for layer in (*layers, manifest.config)),
            weights=files["model"][0],
            projector=next(iter(files["projector"]), None),
            system=last("system"),
            parameters=msgspec.json.decode(last("params") or "{}", type=dict[str, Any]),
            messages=messages or [],
            template=last("prompt", "template"),
            replaces_template=_replaces_template(path.parents[4], layers),
            licenses=tuple(texts("license")),
            config=msgspec.json.decode(config, type=dict[str, Any]),
        )
    except (ValueError, RecursionError) as error:
        raise ModelLoadError(f"Ollama's files for {name} are damaged: {error}.") from error


def layers_beside(blob: Path, kind: str) -> set[str]:
    """The names of the blobs of this kind that the manifests list with a model's weights."""
    if blob.parent.name != "blobs":
        return set()
    found = set()
    for path in blob.parent.parent.glob("manifests/*/*/*/*"):
        with contextlib.suppress(ModelLoadError, KeyError, TypeError, AttributeError):
            layers = [
                (layer["mediaType"].removeprefix(_LAYER), layer["digest"].replace(":", "-"))
                for layer in read_json_object(path)["layers"]
            ]
            if ("model", blob.name) in layers:
                found |= {name for own, name in layers if own == kind and "/" not in name}
    return found


def _replaces_template(store: Path, layers: list[_Layer]) -> bool:
    """Makers also build one model on another, so only a parent that is in the store counts."""
    by_kind = {layer.media_type.removeprefix(_LAYER): layer for layer in layers}
    template, parent = by_kind.get("template"), by_kind["model"].parent
    if template is None or template.parent or not parent:
        return False
    path = next((path for names, path in manifests(store) if parent in names), None)
    return path is not None and _blob(store / "blobs", template) not in blobs_of(path)


def _files_by_kind(name: str, layers: list[_Layer], blobs: Path) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {kind: [] for kind in _READ}
    for layer in layers:
        kind = layer.media_type.removeprefix(_LAYER)
        if kind in files:
            files[kind].append(_blob(blobs, layer))
        elif kind not in _HARMLESS:
            what = _REFUSED.get(kind, f"a layer of the unknown type {quoted(layer.media_type)}")
            raise ModelLoadError(f"Cannot run {name}: its manifest has {what}.")
    if not files["model"]:
        raise ModelLoadError(f"Cannot run {name}: it has no weights on this machine.")
    for kind in "model", "projector":
        if len(files[kind]) > 1:
            raise ModelLoadError(f"Cannot run {name}: its manifest has several {kind} layers.")
    return files


def _blob(blobs: Path, layer: _Layer) -> Path:
    if not (digest := _DIGEST.fullmatch(layer.digest)):
        raise ValueError(f"{quoted(layer.digest)} is no SHA-256 digest")
    return blobs / f"sha256-{digest[1]}"


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise unreadable_error(path, error) from error
    if len(data) > _MAX_TEXT_BYTES:
        raise ModelLoadError(f"{path} is larger than {_MAX_TEXT_BYTES:,} bytes.")
    return data
