"""An argument parser that reads flags as vLLM's does."""

import argparse
import difflib
import json
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}  # --flag and --no-flag.


def json_object(text: str) -> dict[str, Any]:
    """The `type` of a flag that takes a JSON object. Such a flag also takes dotted keys."""
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def json_or_text(text: str) -> Any:
    """The `type` of a flag that takes any value. It takes dotted keys too."""
    try:
        return json.loads(text)
    except ValueError:
        return text


class FlagParser(argparse.ArgumentParser):
    """Takes `--max_model_len` for `--max-model-len`, and `--flag.a.b 1` for a key of a JSON flag.

    A flag is never abbreviated. A mistake is reported in one line, with the nearest flag.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, **kwargs})

    def parse_known_args(  # type: ignore[override]
        self, args: Iterable[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        plain, dotted = self._split_dotted(sys.argv[1:] if args is None else args)
        parsed, unknown = super().parse_known_args(plain, namespace)
        for dest, keys, text in dotted:
            setattr(parsed, dest, _with_key(getattr(parsed, dest, None), keys, text))
        return parsed, unknown

    def parse_args(  # type: ignore[override]
        self, args: Iterable[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> argparse.Namespace:
        parsed, unknown = FlagParser.parse_known_args(self, args, namespace)
        if unknown:
            flag = next((word for word in unknown if word.startswith("-")), None)
            self.error(self.describe_unknown(flag) if flag else f"unexpected {unknown[0]!r}")
        return parsed

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")

    def action_for(self, flag: str) -> argparse.Action | None:
        return self._option_string_actions.get(flag)

    def describe_unknown(self, word: str) -> str:
        flag = word.partition("=")[0]
        typed, known = flag.replace("_", "-"), self._option_string_actions
        longer = sorted((other for other in known if other.startswith(typed)), key=len)
        near = longer or difflib.get_close_matches(typed, known, n=1, cutoff=0.8)
        return f"unknown flag {flag}" + (f"; did you mean {near[0]}?" if near else "")

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """Even without `allow_abbrev`, Python 3.11 reads -t as short for -tp."""
        matches = super()._get_option_tuples(option_string)
        return [match for match in matches if len(match[1]) == 2]  # -O3 is -O with its value.

    def _split_dotted(
        self, args: Iterable[str]
    ) -> tuple[list[str], list[tuple[str, list[str], str]]]:
        """Separates what argparse can read from the dotted keys, as (dest, keys, value)."""
        plain: list[str] = []
        dotted = []
        words = iter(args)
        for word in words:
            name, equals, value = word.partition("=")
            flag, *keys = name.split(".")
            flag = flag.replace("_", "-")
            action = self.action_for(flag)
            if word == "--":
                plain += [word, *words]
            elif action is not None and not keys:
                plain.append(flag + equals + value)
            elif action is not None and action.type in (json_object, json_or_text):
                text = value if equals else next(words, None)
                if text is None:
                    self.error(f"argument {name}: expected one argument")
                dotted.append((action.dest, keys, text))
            else:
                plain.append(word)
        return plain, dotted


def _with_key(tree: Any, keys: list[str], text: str) -> Any:
    if not keys:
        return json_or_text(text)
    branches = tree if isinstance(tree, dict) else {}
    if len(keys) == 1 and keys[0].endswith("+"):  # `--flag.key+ a,b` extends a list.
        earlier = branches.get(keys[0][:-1])
        items = earlier if isinstance(earlier, list) else []
        return {**branches, keys[0][:-1]: [*items, *map(json_or_text, text.split(","))]}
    return {**branches, keys[0]: _with_key(branches.get(keys[0]), keys[1:], text)}
