"""Checks chat templates against the parsers that are inferred from them.

python -m benchmarks.check_templates FILE.jinja ...

Each template writes a past turn with a tool call. That text must parse back to the call, and the
grammar of a forced call must compile.
"""

import argparse
import json
from pathlib import Path

from tests.text.constrained import compiler_for
from tests.text.vocabularies import SMOLLM2, hub_folder, load
from tokenmill.text.dialect import TOOL_CALL_PARSERS, Dialect

ARGUMENTS = {"count": 3, "text": "12", "urgent": True, "words": ["a b", "é"]}
TYPES = {"count": "integer", "text": "string", "urgent": "boolean", "words": "array"}
PROPERTIES = {key: {"type": kind} for key, kind in TYPES.items()}
PROPERTIES["words"] |= {"items": {"type": "string"}}
FUNCTION = {"name": "note", "parameters": {"type": "object", "properties": PROPERTIES}}
CALL = {"id": "c", "type": "function", "function": {"name": "note", "arguments": ARGUMENTS}}
QUESTION = {"role": "user", "content": "Take a note."}
ANSWER = {"role": "assistant", "content": "", "reasoning": "Hm.", "tool_calls": [CALL]}


def check(dialect: Dialect, compiler, path: Path) -> bool:
    options = {
        "tools": [{"type": "function", "function": FUNCTION}],
        "chat_template": path.read_text(),
        "template_kwargs": {"enable_thinking": True},
    }
    turn = dialect.prepare([QUESTION], **options)
    after = dialect.prepare([QUESTION, ANSWER], add_generation_prompt=False, **options).prompt
    reply = turn.parse(after.removeprefix(turn.prompt))
    calls = [(call.name, json.loads(call.arguments)) for call in reply.calls]
    forced = dialect.prepare([QUESTION], tool_choice="required", **options)
    compiler.compile(**forced.constraint)

    name = next(name for name, each in TOOL_CALL_PARSERS.items() if each is turn.tool_format)
    passed = calls == [("note", ARGUMENTS)]
    form = "plain JSON" if forced.forces_plain_json else "own format"
    print(f"{path.stem:<44} {name:<12} {form:<11} thought {reply.reasoning.strip()!r:<6}", end=" ")
    print("" if passed else f"FAILED: {reply}")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="+", type=Path)
    tokenizer = load(hub_folder(SMOLLM2))
    dialect, compiler = Dialect(tokenizer), compiler_for(tokenizer)
    results = [check(dialect, compiler, path) for path in parser.parse_args().templates]
    if not all(results):
        raise SystemExit("The check failed.")


if __name__ == "__main__":
    main()
