"""The pieces from which each format writes a Lark grammar of its calls."""

import functools
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypeAlias

from tokenmill.text.grammar.lark import Lark, with_marks
from tokenmill.text.grammar.schema.rules import Brackets, JsonRules
from tokenmill.text.grammar.schema.shapes import MAX_TRACKED, Compilation, Document, Shape
from tokenmill.text.tools.enforced import blaming

Schema: TypeAlias = dict[str, Any]
# "forced": the grammar alone must hold the schemas. "instead": calls may replace an answer that has
# a format. "free": they may come anywhere in text.
Use: TypeAlias = Literal["forced", "instead", "free"]

GAP = r"/[ \n]/?"


class Inexpressible(Exception):
    """The format's syntax cannot be held to this schema."""


class CallGrammar(Lark):
    """A function's arguments are None if any will do."""

    def __init__(
        self,
        functions: Mapping[str, Document | None],
        added_ids: Mapping[str, int],
        use: Use,
        parallel: bool = True,
        free_ids: Collection[int] = (),
    ) -> None:
        """`free_ids` are the special tokens that free text may have."""
        super().__init__("calls", added_ids)
        self.functions, self.use = functions, use
        self._parallel, self._free_ids = parallel, free_ids
        self._json = JsonRules(self)

    def finish(self, start: str) -> str:
        return with_marks(super().finish(start), self.marks)

    def permit_invalid(self) -> None:
        """Call before writing a rule that is wider than its schema. A forced call cannot be."""
        if self.use == "forced":
            raise Inexpressible

    def opener(self, marker: str) -> str:
        return self.text_up_to(marker) if self.use == "free" else self.marker(marker)

    def among_text(self, calls: str = "", last_call: str = "") -> str:
        text = self.any_text()
        pieces = [self.rule(calls)] if calls else []
        if self._free_ids:
            pieces.append(f"{text} <[{_ranges(self._free_ids)}]>")
        ending = f"({text} | {last_call})" if last_call else text
        return f"({' | '.join(pieces)})* {ending}" if pieces else ending

    def one_or_more(self, expression: str, separator: str = "") -> str:
        one = self.rule(expression)
        return f"{one} ({separator} {one})*" if self._parallel else one

    def any_function(self, write: Callable[[str, Document | None], str]) -> str:
        """`write` gets each function's name and arguments."""
        calls = []
        for name, arguments in self.functions.items():
            try:
                with blaming(name):
                    calls.append(self.rule(write(name, arguments)))
            except Inexpressible:
                self.permit_invalid()
                calls.append(self.rule(write(name, None)))
        return self.rule(" | ".join(calls))

    def json_after(
        self, heads: Mapping[str, str], arguments: Document | None, key: str | None = None
    ) -> str:
        """One of `heads`, and the arguments in JSON, or only the one under `key`.

        `heads` maps Lark expressions to the text with which each ends, as `mark` takes it.
        """
        arguments = arguments or self._any_arguments
        root = arguments.root
        value = self._json.value(root if key is None else root.objects[0].members[key])
        starts = list(heads)
        # A mark also ends the watch on an answer that began like this call.
        if arguments.needs_watch or self.use == "instead":
            starts = [self.mark(start, heads[start], arguments.schema, key) for start in starts]
        return f"({' | '.join(starts)}) {value}"

    def json_call(self, arguments_key: str = "arguments") -> str:
        def write(name: str, arguments: Document | None) -> str:
            # In JSON's own lexemes, or an answer in JSON could not start alike.
            lexemes = ["{", '"name"', ": ", json.dumps(name), ", ", f'"{arguments_key}"', ": "]
            head = {" ".join(map(json.dumps, lexemes)): "".join(lexemes[-2:])}
            return f'{self.json_after(head, arguments)} "}}"'

        return self.any_function(write)

    def json_calls(self) -> str:
        calls = self.one_or_more(self.json_call(), f'"," {GAP}')
        return f'"[" {calls} "]"'

    def members(
        self, arguments: Document, brackets: Brackets, write: Callable[[str, Shape], str]
    ) -> str:
        """The arguments one by one, in any order, for a format with its own way to list them."""
        root = arguments.root
        if root.literals or root.strings or root.numbers or root.arrays or len(root.objects) != 1:
            raise Inexpressible
        (shape,) = root.objects
        if shape.others or len(shape.members) > MAX_TRACKED:
            raise Inexpressible
        if root.needs_check:
            self.permit_invalid()
        if not shape.members:
            return f"{brackets.opener} {brackets.closer}"
        keys = dict.fromkeys([*shape.required, *shape.members])
        items = [self.rule(write(key, shape.members[key])) for key in keys]
        return self._json.in_any_order(
            brackets, items, len(shape.required), shape.least, shape.most
        )

    @functools.cached_property
    def _any_arguments(self) -> Document:
        return Document({"type": "object"}, Compilation())


def _ranges(ids: Collection[int]) -> str:
    runs: list[list[int]] = []
    for id_ in sorted(ids):
        if runs and runs[-1][1] == id_ - 1:
            runs[-1][1] = id_
        else:
            runs.append([id_, id_])
    return ",".join(f"{first}-{last}" for first, last in runs)
