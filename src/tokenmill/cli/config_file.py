"""`--config FILE.yaml`: flags in a file, which the command line overrides."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tokenmill.cli.parser import AddArguments
from tokenmill.exceptions import TokenmillError
from tokenmill.utils.flag_parser import FlagParser
from tokenmill.utils.textfile import read_text


class _UniqueKeyLoader(yaml.BaseLoader):
    """Keeps each value as it is written. It refuses a repeated key, which PyYAML allows."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise ValueError(f"{key.value} is set again on line {key.start_mark.line + 1}")
            seen.add(key.value)
        return mapping


class Section(NamedTuple):
    """Flags from the file: its top level, or one entry of a list in it."""

    where: str  # For errors.
    values: dict[Any, Any]
    as_written: dict[str, Any]  # To YAML, a key of 0123 is 83 and a name 1.10 is 1.1.

    def take_list(self, key: str) -> list["Section"]:
        """Removes a list of sections. An entry that is only a name stands for `model: NAME`."""
        entries = self.values.pop(key, None)
        if entries is None:
            return []
        if not isinstance(entries, list):
            raise TokenmillError(f"{self.where}: {key} must be a list, with `- model: NAME` lines.")
        pairs = zip(entries, self.as_written.get(key, entries), strict=True)
        return [
            Section(f"{self.where}, entry {number} of {key}", *map(_as_flags, pair))
            for number, pair in enumerate(pairs, start=1)
        ]

    def parse(self, add_arguments: AddArguments) -> argparse.Namespace:
        parser = FlagParser(prog="tokenmill", exit_on_error=False)
        add_arguments(parser)
        try:
            return parser.parse_args(self._as_words(parser))
        except argparse.ArgumentError as error:
            raise TokenmillError(f"{self.where}: {error}") from None

    def _as_words(self, parser: FlagParser) -> list[str]:
        """The words that it stands for, so that it passes the same checks as a command line."""
        where, words = self.where, []
        keys: dict[tuple[str, str], object] = {}  # By what they set: a flag, or a key of one.
        for key, value in self.values.items():
            flag = "--" + str(key).replace("_", "-").removeprefix("--")
            action = parser.action_for(flag.partition(".")[0])
            if action is None or action.dest in ("config", "help"):
                raise TokenmillError(f"{where}: {parser.describe_unknown(flag)}")
            if (first := keys.setdefault((action.dest, str(key).partition(".")[2]), key)) != key:
                raise TokenmillError(f"{where}: {first} and {key} set the same flag")
            if value is None and action.dest == "api_key":  # The server would be left open.
                message = f"{where}: {key} is empty. Leave it out to serve without a key."
                raise TokenmillError(message)
            if value is None:
                continue
            if action.nargs == 0 and not isinstance(value, bool):
                raise TokenmillError(f"{where}: {key} must be true or false, not {value!r}")
            takes_text = action.type is None and action.nargs != 0
            words += _words(flag, action, self.as_written.get(key, value) if takes_text else value)
        return words


def read_config(path: Path) -> Section:
    text = read_text(path)
    try:
        values, as_written = yaml.safe_load(text), yaml.load(text, _UniqueKeyLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise TokenmillError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if values is not None and not isinstance(values, dict):
        raise TokenmillError(f"{path} must hold one `flag: value` pair on each line.")
    return Section(str(path), values or {}, as_written or {})


def _as_flags(entry: Any) -> dict[Any, Any]:
    return entry if isinstance(entry, dict) else {} if isinstance(entry, list) else {"model": entry}


def _words(flag: str, action: argparse.Action, value: Any) -> list[str]:
    if action.nargs == 0:
        opposite = f"--no-{flag[2:]}" if not flag.startswith("--no-") else f"--{flag[5:]}"
        return [flag] if value else [opposite] if opposite in action.option_strings else []
    if action.nargs == "+" and isinstance(value, list):
        return [flag, *map(_text, value)]
    return [f"{flag}={_text(value)}"]


def _text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list | bool) else str(value)
