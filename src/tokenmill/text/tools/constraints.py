"""The grammars that hold a reply's calls to their schemas."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.grammar.schema.shapes import Document
from tokenmill.text.tools.call_grammar import CallGrammar, Inexpressible, Use
from tokenmill.text.tools.calls import ToolFormat
from tokenmill.text.tools.offer import Offer


def forcing_constraint(
    offer: Offer,
    enforced: Mapping[str, Document],
    parallel_calls: bool,
    own: ToolFormat | None,
    added_ids: Mapping[str, int],
) -> tuple[dict[str, Any], bool]:
    """Keyword arguments for `GrammarCompiler.compile`, and whether they force plain JSON.

    Any model can write that, so it serves where the model's own format cannot express the schemas.
    A named call is then only its arguments, and required calls are an array.
    """
    parallel_calls &= offer.choice == "required"
    if own is not None:
        with contextlib.suppress(Inexpressible):
            grammar = CallGrammar(enforced, added_ids, "forced", parallel_calls)
            return {"grammar": grammar.finish(own.grammar(grammar))}, False
    if offer.choice == "named":
        (arguments,) = enforced.values()
        return {"json": arguments.schema}, True
    grammar = CallGrammar(enforced, added_ids, "forced", parallel_calls)
    return {"grammar": grammar.finish(grammar.json_calls())}, True


def optional_calls(
    offer: Offer,
    enforced: Mapping[str, Document],
    tool_format: ToolFormat,
    added_ids: Mapping[str, int],
    use: Use,
    free_ids: Collection[int] = (),
) -> str:
    """For `tool_choice: "auto"`, as Lark. Only strict tools' arguments are constrained."""
    functions = {name: enforced.get(name) for name in offer.functions}
    grammar = CallGrammar(functions, added_ids, use, free_ids=free_ids)
    try:
        if use != "free":
            return grammar.finish(tool_format.grammar(grammar))
        if tool_format.free_grammar:
            return grammar.finish(tool_format.free_grammar(grammar))
        return grammar.finish(grammar.among_text(tool_format.grammar(grammar)))
    except Inexpressible:
        raise VLLMValidationError(
            "A tool has a name that this model's calls cannot hold.", parameter="tools"
        ) from None
