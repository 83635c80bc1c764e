"""Rebuilds choices from a stream, so that they can be compared with a plain reply."""

import json

GREEDY = {"temperature": 0, "ignore_eos": True}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def answers(call):
    """Each choice's text, logprobs and ending, from either route, streamed or not."""
    if call.response.headers["content-type"] == "text/event-stream":
        return joined(call.events())
    return joined([call.json()])


def answer(call):
    (only,) = answers(call)
    return only


def joined(chunks):
    choices = {}
    for chunk in chunks:
        for piece in chunk["choices"]:
            choice = choices.setdefault(
                piece["index"], {"text": "", "reasoning": "", "calls": [], "logprobs": {}}
            )
            assert not choice.get("finish_reason"), "A choice went on after its end."
            message = piece.get("delta") or piece.get("message") or {"content": piece["text"]}
            choice["text"] += message.get("content") or ""
            choice["reasoning"] += message.get("reasoning") or ""
            for call in message.get("tool_calls", ()):
                _add_call(choice["calls"], call)
            for name, values in (piece["logprobs"] or {}).items():
                choice["logprobs"].setdefault(name, []).extend(values)
            choice["finish_reason"] = piece["finish_reason"]
            choice["stop_reason"] = piece.get("stop_reason")
    assert all(choice["finish_reason"] for choice in choices.values()), "A choice never ended."
    return [choices[index] for index in range(len(choices))]


def _add_call(calls, call):
    function = call["function"]
    if call.get("index", len(calls)) == len(calls):
        assert call["id"] and call["type"] == "function"
        calls.append((function["name"], function["arguments"]))
    else:
        assert "id" not in call and "name" not in function
        name, arguments = calls[call["index"]]
        calls[call["index"]] = (name, arguments + function["arguments"])
