"""Granite's own tokenizers and templates."""

import pytest

from tests.text.conversations import TOOLS, WITH_CALLS
from tests.text.vocabularies import GRANITE3, GRANITE4, hub_folder, load
from tokenmill.text.dialect import TOOL_CALL_PARSERS, Dialect
from tokenmill.text.reply.parser import Reply
from tokenmill.text.tokenizer.detokenizer import Detokenizer

NOW = '{"name": "now", "arguments": {}}'
ADD = '{"name": "add", "arguments": {"a": 77}}'
MODELS = {
    "granite": (GRANITE3, f"<|tool_call|>[{NOW}, {ADD}]"),
    "granite4": (GRANITE4, f"<tool_call>\n{NOW}\n</tool_call>\n<tool_call>\n{ADD}\n</tool_call>"),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    name, calls = MODELS[request.param]
    return request.param, load(hub_folder(name)), calls


def test_calls_are_read_whole_and_token_by_token(model):
    parser_name, tokenizer, calls = model
    turn = Dialect(tokenizer).prepare(WITH_CALLS[:1], tools=TOOLS)
    assert turn.tool_format is TOOL_CALL_PARSERS[parser_name] and turn.reasoning is None
    detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=not turn.keep_special_tokens)
    parser, deltas = turn.new_parser(), []
    for token_id in tokenizer.encode(f"One moment.{calls}"):
        detokenizer.push(token_id)
        deltas += parser.feed(detokenizer.take())
    for reply in (Reply.of(deltas + parser.finish()), turn.parse(f"One moment.{calls}")):
        assert reply.content == "One moment."
        assert [(it.name, it.arguments) for it in reply.calls] == [
            ("now", "{}"),
            ("add", '{"a": 77}'),
        ]


def test_the_next_prompt_holds_the_calls_as_the_model_wrote_them(model):
    _, tokenizer, calls = model
    first, second = (Dialect(tokenizer).prepare(WITH_CALLS[:n], tools=TOOLS) for n in (1, 4))
    assert second.prompt.startswith(f"{first.prompt}{calls}<|end_of_text|>")
    assert "noon" in second.prompt and "eighty-four" in second.prompt
