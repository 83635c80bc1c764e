"""OpenAI-style messages to the text of a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.text.chat.messages import normalize_messages
from tokenmill.text.chat.template import render
from tokenmill.text.chat.traits import traits_of, with_parts
from tokenmill.text.tokenizer.tokenizer import Tokenizer


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Any],
    *,
    chat_template: str | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    documents: Sequence[Mapping[str, Any]] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    template_kwargs: Mapping[str, Any] | None = None,
) -> str:
    """The template writes its own special tokens, so encode the result without adding any.

    `chat_template` is Jinja text or the name of one of the model's templates, never a path.
    """
    conversation = normalize_messages(messages)
    source = tokenizer.get_chat_template(chat_template, tools)
    traits = traits_of(source)
    for message in conversation:
        if message["role"] == "developer" and not traits.knows_developer:
            message["role"] = "system"
    return render(
        source,
        with_parts(conversation) if traits.needs_parts else conversation,
        tokenizer.template_variables(tools, documents, template_kwargs or {}),
        clock=tokenizer.clock,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
    )
