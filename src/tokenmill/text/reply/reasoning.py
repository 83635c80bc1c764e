"""The thought that a reasoning model writes between <think> and </think> before it answers."""

from typing import Literal, TypeAlias

from tokenmill.text.reply.reader import Emit, Reader, Reading

THINK_START = "<think>"
THINK_END = "</think>"

# "optional": the reply may open with a thought. "started": the prompt has already opened one.
Reasoning: TypeAlias = Literal["optional", "started"]


def read_thought(reader: Reader, reasoning: Reasoning, emit: Emit) -> Reading[None]:
    """Reads the thought that opens a reply, if there is one, and the space after it."""
    space = yield from reader.read_space()
    if not (yield from reader.accept(THINK_START)):
        reader.unread(space)
        if reasoning == "optional":
            return
    yield from reader.copy_up_to((THINK_END,), emit)
    yield from reader.accept(THINK_END)
    yield from reader.read_space()
