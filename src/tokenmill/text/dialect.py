"""A chat request with tools or reasoning: its prompt, its constraint and the parser of its reply.

This is the one entry point that a server needs:

    dialect = Dialect(tokenizer)  # Once.
    turn = dialect.prepare(messages, tools=tools, tool_choice="required")
    ...  # Generate from turn.prompt under turn.constraint.
    parser = turn.new_parser()  # One per choice; or turn.parse(text) for a whole reply.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.exceptions import UnsupportedError
from tokenmill.text.chat.messages import normalize_messages
from tokenmill.text.chat.render import render_conversation
from tokenmill.text.chat.traits import traits_of
from tokenmill.text.reply.parser import Reply, ReplyParser, ReplyWriter
from tokenmill.text.reply.reader import Reader, Reading
from tokenmill.text.reply.reasoning import THINK_END, THINK_START, Reasoning
from tokenmill.text.tokenizer.tokenizer import Tokenizer
from tokenmill.text.tools.beside_format import calls_grammar, read_calls_or_answer
from tokenmill.text.tools.calls import ToolFormat
from tokenmill.text.tools.forced import forcing_constraint, read_forced_calls
from tokenmill.text.tools.granite import GRANITE
from tokenmill.text.tools.hermes import HERMES
from tokenmill.text.tools.llama3_json import LLAMA3_JSON
from tokenmill.text.tools.mistral import MISTRAL
from tokenmill.text.tools.offer import Offer
from tokenmill.text.tools.phi4_mini_json import PHI4_MINI_JSON
from tokenmill.text.tools.prompt import fit_to_template

# Under vLLM's names. A template is tried against the tool formats in this order.
TOOL_CALL_PARSERS = {
    "hermes": HERMES,
    "granite4": HERMES,
    "granite": GRANITE,
    "mistral": MISTRAL,
    "llama3_json": LLAMA3_JSON,
    "phi4_mini_json": PHI4_MINI_JSON,
}
# What each assumes when the prompt itself neither opens nor closes a thought.
REASONING_PARSERS: dict[str, Reasoning] = {"qwen3": "optional", "deepseek_r1": "started"}


@dataclass(frozen=True, slots=True)
class Turn:
    prompt: str  # Encode it without adding special tokens.
    constraint: dict[str, Any] | None  # Keyword arguments for StructuredOutputsParams.
    reasoning: Reasoning | None
    tokenizer: Tokenizer
    offer: Offer
    tool_format: ToolFormat
    parallel_calls: bool

    @property
    def names_tool(self) -> bool:
        """OpenAI reports such a call with the finish reason `stop`, not `tool_calls`."""
        return self.offer.choice == "named"

    @property
    def keep_special_tokens(self) -> bool:
        """Whether the parser looks for a token that `skip_special_tokens` would hide."""
        markers = self.tool_format.markers if self.offer.choice == "auto" else ()
        if self.reasoning is not None:
            markers += (THINK_START, THINK_END)
        added_ids = self.tokenizer.get_added_vocab()
        return any(added_ids.get(marker) in self.tokenizer.skipped_ids for marker in markers)

    def new_parser(self) -> ReplyParser:
        return ReplyParser(self._read_answer, self.reasoning, self.parallel_calls)

    def parse(self, text: str) -> Reply:
        parser = self.new_parser()
        return Reply.of(parser.feed(text) + parser.finish())

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        """How many of a reply's tokens belong to its thought, the tags included."""
        if self.reasoning is None:
            return 0
        pieces = [self.tokenizer.token_bytes(token_id) for token_id in token_ids]
        thought, end_tag, _ = b"".join(pieces).partition(THINK_END.encode())
        if self.reasoning == "optional" and not thought.lstrip().startswith(THINK_START.encode()):
            return 0
        num_bytes_left = len(thought + end_tag)
        for count, piece in enumerate(pieces):
            if num_bytes_left <= 0:
                return count
            num_bytes_left -= len(piece)
        return len(pieces)

    def _read_answer(self, reader: Reader, reply: ReplyWriter) -> Reading[None]:
        match self.offer.choice:
            case "none":
                return reader.copy_rest(reply.content)
            case "auto" if self.constraint:
                return read_calls_or_answer(reader, reply, self.offer, self.tool_format)
            case "auto":
                return self.tool_format.read(reader, reply, self.offer.functions)
            case _:
                return read_forced_calls(reader, reply, self.offer)


class Dialect:
    """How one model writes calls and thoughts. What is not named is inferred from its template."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        _require_known(tool_call_parser, TOOL_CALL_PARSERS, "tool_call_parser")
        _require_known(reasoning_parser, REASONING_PARSERS, "reasoning_parser")
        self._tokenizer = tokenizer
        self._named_format = TOOL_CALL_PARSERS.get(tool_call_parser or "")
        self._named_reasoning = REASONING_PARSERS.get(reasoning_parser or "")

    def prepare(
        self,
        messages: Sequence[Any],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        constraint: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> Turn:
        """`constraint` is the request's own structured output.

        A forced call replaces it. With `tool_choice` "auto", the reply may be calls instead.
        """
        offer = Offer.of(tools, tool_choice)
        source = self._tokenizer.get_chat_template(chat_template, tools or None)
        traits = traits_of(source)
        tool_format = self._tool_format(source, traits.shows_tools)
        conversation = normalize_messages(messages)
        continued = conversation[-1]["content"] if continue_final_message else ""
        shown_tools = (offer.shown_tools or None) if traits.shows_tools else None
        prompt = render_conversation(
            self._tokenizer,
            fit_to_template(conversation, offer, traits, tool_format),
            source,
            self._tokenizer.template_variables(shown_tools, documents, template_kwargs or {}),
            add_generation_prompt,
            continue_final_message,
        )
        reasoning = self._reasoning(source, prompt, continued)
        if offer.choice in ("required", "named"):
            constraint = forcing_constraint(offer, parallel_tool_calls)
        elif constraint and offer.choice == "auto":
            calls = calls_grammar(offer, tool_format, self._tokenizer.get_added_vocab())
            constraint = {**constraint, "tool_calls": calls}
        if constraint and reasoning:
            constraint = {**constraint, "reasoning": reasoning}
        return Turn(
            prompt,
            dict(constraint) if constraint else None,
            reasoning,
            self._tokenizer,
            offer,
            tool_format,
            parallel_tool_calls,
        )

    def _tool_format(self, source: str, shows_tools: bool) -> ToolFormat:
        """Where the template shows no tools, our own instructions ask for the Hermes format."""
        inferred = (
            tool_format
            for tool_format in TOOL_CALL_PARSERS.values()
            if all(sign in source for sign in tool_format.signs)
            and (shows_tools or tool_format.reads_hermes)
        )
        return self._named_format or next(inferred, HERMES)

    def _reasoning(self, source: str, prompt: str, continued: str) -> Reasoning | None:
        """Only the reply's own beginning counts: earlier turns may mention the tags too."""
        if not (self._named_reasoning or THINK_START in source or THINK_END in source):
            return None
        before = prompt.rstrip().removesuffix(continued.strip()).rstrip()
        if before.endswith(THINK_END) or THINK_END in continued:
            return None
        if before.endswith(THINK_START) or continued.lstrip().startswith(THINK_START):
            return "started"
        return None if continued.strip() else self._named_reasoning or "optional"


def _require_known(name: str | None, known: Collection[str], parameter: str) -> None:
    if name and name not in known:
        raise UnsupportedError(
            f"The {parameter.replace('_', ' ')} {name!r} is not supported. "
            f"Choose from {', '.join(sorted(known))}, or name none to have it inferred.",
            parameter=parameter,
        )
