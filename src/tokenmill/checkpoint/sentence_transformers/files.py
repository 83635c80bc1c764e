"""Reads one of the files into a struct, which lists every key that the file may have."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from tokenmill.checkpoint.jsonfile import read_json_object
from tokenmill.checkpoint.messages import quoted
from tokenmill.checkpoint.source import ModelSource
from tokenmill.exceptions import ModelLoadError

_Settings = TypeVar("_Settings", bound=msgspec.Struct)


@dataclass(frozen=True)
class File:
    source: ModelSource
    name: str

    def read(self, *, optional: bool = False) -> dict[str, Any]:
        if optional and not self.source.has_file(self.name):
            return {}
        return read_json_object(self.source.file(self.name))

    def parse(
        self,
        settings: Mapping[str, Any],
        kind: type[_Settings],
        harmless: Collection[str] = (),
        within: str = "",
        strict: bool = True,
    ) -> _Settings:
        """If `strict`, refuses any key but the fields of `kind` and the `harmless` ones."""
        for key in settings:
            if strict and key not in kind.__struct_fields__ and key not in harmless:
                raise self.refusal(f"the key {quoted(within + key)} is not supported")
        result: _Settings = self.convert(settings, kind)
        return result

    def convert(self, settings: object, kind: Any) -> Any:
        try:
            return msgspec.convert(settings, kind)
        except msgspec.ValidationError as error:
            raise self.refusal(str(error)) from error

    def refusal(self, reason: str) -> ModelLoadError:
        return ModelLoadError(f"Cannot run {self.source.name}: in its {self.name}, {reason}.")
