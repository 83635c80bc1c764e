"""Finished responses, kept in memory so that a later request can build on them."""

import asyncio
import itertools
import secrets
import sys
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

_RECORD_BYTES = 512  # The record itself, its numbers and its place in the table.


@dataclass(eq=False, slots=True)
class StoredResponse:
    """Holds its own items only, so a conversation takes memory in proportion to its length."""

    id: str
    owner: int | None  # The index of the API key that made it.
    previous: "StoredResponse | None"
    body: bytes  # The reply, as JSON.
    inputs: bytes  # JSON items with commas between them.
    outputs: tuple[bytes, ...]  # The JSON of each item.

    num_bytes: int = field(init=False)
    chain_bytes: int = field(init=False)  # This and the next include all that it continues.
    chain_length: int = field(init=False)
    last_used: float = 0.0
    num_successors: int = 0  # Responses in the store whose `previous` is this one.
    is_deleted: bool = False  # If so, it stays only for the sake of its successors.

    def __post_init__(self) -> None:
        parts = (self.id, self.body, self.inputs, self.outputs, *self.outputs)
        self.num_bytes = _RECORD_BYTES + sum(map(sys.getsizeof, parts))
        self.chain_bytes = self.num_bytes + (self.previous.chain_bytes if self.previous else 0)
        self.chain_length = 1 + (self.previous.chain_length if self.previous else 0)

    def chain(self) -> Iterator["StoredResponse"]:
        """This response and all that it continues, newest first."""
        response: StoredResponse | None = self
        while response:
            yield response
            response = response.previous


@dataclass(slots=True)
class _Share:
    """One API key's responses, with the least recently used first."""

    responses: OrderedDict[str, StoredResponse] = field(default_factory=OrderedDict)
    num_bytes: int = 0

    def oldest(self) -> StoredResponse:
        return next(iter(self.responses.values()))


class ResponseStore:
    """Makes room at the cost of the API key that holds the most. Any thread may read it.

    So a key may use what the others leave free, and loses nothing to them while it holds no more
    than an equal share. Of its responses, the least recently used goes first.

    Using a response also uses all that it continues, oldest last. So a conversation is forgotten
    from its end, and no response outlives one that it needs.
    """

    def __init__(
        self,
        max_bytes: int,
        max_idle_seconds: float,
        id_tag: str = "",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.max_bytes = max_bytes
        self.max_idle_seconds = max_idle_seconds
        self.num_bytes = 0
        self.num_evicted = 0
        self._id_tag = id_tag
        self._clock = clock
        self._shares: defaultdict[int | None, _Share] = defaultdict(_Share)
        self._lock = threading.Lock()
        self._timer: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        with self._lock:
            return sum(len(share.responses) for share in self._shares.values())

    def new_id(self) -> str:
        return f"resp_{self._id_tag}{secrets.token_hex(16)}"

    def add(self, response: StoredResponse) -> bool:
        """False if its conversation is larger than its key can hold. Call it on the event loop."""
        with self._lock:
            own, size = self._shares[response.owner], response.chain_bytes
            kept = sum(min(it.num_bytes, size) for it in self._shares.values() if it is not own)
            if size + kept > self.max_bytes:  # No key gives way to one that would then hold more.
                return False
            for link in response.chain():  # Some may have been dropped while this was generated.
                if link.id not in own.responses:
                    self._insert(link)
            self._touch([response])
            while self.num_bytes > self.max_bytes:
                self._remove(max(self._shares.values(), key=lambda it: it.num_bytes).oldest())
                self.num_evicted += 1
        self._sweep()
        return True

    def find(self, ids: Iterable[str], owner: int | None) -> dict[str, StoredResponse]:
        """Those that exist, by id. Another key's response is as absent as one that never did."""
        with self._lock:
            self._expire()
            held = filter(None, map(self._shares[owner].responses.get, ids))
            found = {it.id: it for it in held if not it.is_deleted}
            self._touch(found.values())
            return found

    def delete(self, response: StoredResponse) -> None:
        with self._lock:
            response.is_deleted = True
            is_held = response.id in self._shares[response.owner].responses
            if is_held and not response.num_successors:
                self._remove(response)

    def _insert(self, response: StoredResponse) -> None:
        share = self._shares[response.owner]
        share.responses[response.id] = response
        share.num_bytes += response.num_bytes
        self.num_bytes += response.num_bytes
        if response.previous:
            response.previous.num_successors += 1

    def _remove(self, response: StoredResponse) -> None:
        """Also removes the deleted responses that stayed only for this one."""
        share = self._shares[response.owner]
        for link in response.chain():
            del share.responses[link.id]
            share.num_bytes -= link.num_bytes
            self.num_bytes -= link.num_bytes
            if previous := link.previous:
                previous.num_successors -= 1
                if previous.num_successors or not previous.is_deleted:
                    break

    def _touch(self, responses: Iterable[StoredResponse]) -> None:
        """Visits each link once, however many of the responses continue it."""
        links: set[StoredResponse] = set()
        for response in responses:
            links.update(itertools.takewhile(lambda link: link not in links, response.chain()))
        now = self._clock()
        for link in sorted(links, key=lambda link: -link.chain_length):
            link.last_used = now
            self._shares[link.owner].responses.move_to_end(link.id)

    def _expire(self) -> None:
        cutoff = self._clock() - self.max_idle_seconds
        for share in self._shares.values():
            while share.responses and share.oldest().last_used <= cutoff:
                self._remove(share.oldest())

    def _sweep(self) -> None:
        """Runs again when the next response expires, so that an idle server forgets too."""
        if self._timer:
            self._timer.cancel()
        with self._lock:
            self._expire()
            if uses := [it.oldest().last_used for it in self._shares.values() if it.responses]:
                delay = min(uses) + self.max_idle_seconds - self._clock()
                self._timer = asyncio.get_running_loop().call_later(delay, self._sweep)
