"""The segments of a reply, as output items."""

import secrets

from tokenmill.server.apis.conversation import pack_thought
from tokenmill.server.apis.custom_tools import custom_input
from tokenmill.server.apis.responses import replies
from tokenmill.server.apis.responses.state import item_id
from tokenmill.server.apis.responses.tools import SEARCH, Tools
from tokenmill.server.apis.segments import Kind, Segment
from tokenmill.server.apis.toolbox import as_object

_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function": "fc",
    "custom": "ctc",
    SEARCH: "tsc",
}


class Items:
    def __init__(self, tools: Tools, stored_id: str | None, *, packs_thoughts: bool) -> None:
        self._tools = tools
        self._packs_thoughts = packs_thoughts
        # The id of a response that is not stored is the caller's label, which two may share.
        self._key = stored_id.removeprefix("resp_") if stored_id else secrets.token_hex(12)

    def type_of(self, segment: Segment) -> str:
        """`reasoning`, `message`, or the type of the tool that it calls."""
        if segment.kind is Kind.CALL:
            return self._tools.origin_of(segment.name).type
        return "message" if segment.kind is Kind.TEXT else "reasoning"

    def id_of(self, segment: Segment) -> str:
        return item_id(_ID_PREFIXES[self.type_of(segment)], self._key, segment.index)

    def opened(self, segment: Segment) -> replies.OutputItem:
        return self._item(segment, "in_progress")

    def closed(self, segment: Segment) -> replies.OutputItem:
        return self._item(segment, "completed" if segment.is_complete else "incomplete")

    def _item(self, segment: Segment, status: replies.ItemStatus) -> replies.OutputItem:
        own_id, text = self.id_of(segment), segment.text
        texts = [] if status == "in_progress" else [text]  # An event of its own adds the part.
        if segment.kind is Kind.TEXT:
            return replies.MessageItem(own_id, status, [*map(replies.OutputText, texts)])
        if segment.kind is Kind.THOUGHT:
            packed = pack_thought(text) if self._packs_thoughts and texts else None
            return replies.ReasoningItem(
                own_id, status, [*map(replies.ReasoningText, texts)], (), packed
            )
        tool, call_id = self._tools.origin_of(segment.name), segment.call_id
        if tool.type == "function":
            return replies.CallItem(own_id, status, call_id, tool.name, text, tool.namespace)
        if tool.type == SEARCH:
            return replies.SearchCallItem(own_id, status, call_id, as_object(text))
        given = text if self._tools.forced_grammar else custom_input(text)
        return replies.CustomCallItem(own_id, status, call_id, tool.name, given, tool.namespace)
