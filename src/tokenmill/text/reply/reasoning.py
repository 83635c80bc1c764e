"""The thought that a reasoning model writes between two tags before it answers."""

from typing import Literal, NamedTuple, TypeAlias

from tokenmill.text.reply.reader import Emit, Reader, Reading

# "optional": the reply may open with a thought. "started": the prompt has already opened one.
Reasoning: TypeAlias = Literal["optional", "started"]


class Tags(NamedTuple):
    start: str
    end: str


THINK = Tags("<think>", "</think>")
MISTRAL_THINK = Tags("[THINK]", "[/THINK]")
GEMMA_CHANNEL = Tags("<|channel>thought\n", "<channel|>")
HARMONY_ANALYSIS = Tags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")


class Thought(NamedTuple):
    """What to expect of one reply's thought."""

    reasoning: Reasoning
    tags: Tags = THINK
    interruptions: tuple[str, ...] = ()  # The starts of calls that end it with no tag.

    def read(self, reader: Reader, emit: Emit) -> Reading[None]:
        """Reads the thought that opens a reply, if there is one, and the space after it."""
        space = yield from reader.read_space()
        if not (yield from reader.accept(self.tags.start)):
            reader.unread(space)
            if self.reasoning == "optional":
                return
        yield from reader.copy_up_to((self.tags.end, *self.interruptions), emit)
        yield from reader.accept(self.tags.end)
        yield from reader.read_space()

    def length_in(self, reply: bytes) -> int:
        """How many of the bytes are the thought, its tags included."""
        if self.reasoning == "optional" and not reply.lstrip().startswith(self.tags.start.encode()):
            return 0
        thought, end_tag, _ = reply.partition(self.tags.end.encode())
        calls = (thought.find(start.encode()) for start in self.interruptions)
        return min((place for place in calls if place >= 0), default=len(thought + end_tag))
