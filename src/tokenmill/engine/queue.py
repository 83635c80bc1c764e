"""Who runs, who waits, and whose turn it is.

The prompts of one call that have one priority are a *call*. It runs in *parts*: a part is one
prompt with a few of its choices. Parts are ordered by their *standing*: by priority, then by how
many parts of the same call are ahead of them, then by the call's arrival. So calls of one part are
served as they arrived, and every call's first part comes before any call's second.
"""

import itertools
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter

from tokenmill.engine.request import Request
from tokenmill.engine.sequence import Sequence

CallId = tuple[int, int]  # Priority, and the key of the call's first request.
Standing = tuple[int, int, int]  # Priority, parts ahead, key. The lowest is served first.

LOOKAHEAD = 32  # How many waiting calls a step examines beyond those that it starts.
_PARTS_IN_ALL_SLOTS = 16

_rank = attrgetter("rank")


@dataclass(slots=True, eq=False)
class QueuedCall:
    id: CallId
    waiting: list[Sequence] = field(default_factory=list)  # By rank.
    prefilling: Sequence | None = None  # A call prefills one sequence at a time.
    forking: Sequence | None = None  # Only while the step that ends that prefill is planned.
    num_parts: int = 0  # Those that are running.
    num_prefills: int = 0  # Those that have ended, without repeats after a preemption.


class FairQueue:
    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self.part_size = max(num_slots // _PARTS_IN_ALL_SLOTS, 1)
        self.running: list[Sequence] = []  # By rank, so each call's sequences are adjacent.
        self.calls: dict[CallId, QueuedCall] = {}
        self._ids: list[CallId] = []  # Of `calls`, sorted.

    @property
    def num_free_slots(self) -> int:
        return self.num_slots - len(self.running)

    def add(self, sequence: Sequence) -> None:
        """Makes it wait. A MemoryError leaves the queue as it was."""
        if (call := self.calls.get(sequence.call_id)) is not None:
            insort(call.waiting, sequence, key=_rank)
            return
        self.calls[sequence.call_id] = QueuedCall(sequence.call_id, [sequence])
        try:
            insort(self._ids, sequence.call_id)
        except MemoryError:
            del self.calls[sequence.call_id]
            raise

    def start(self, sequence: Sequence) -> None:
        """Gives a slot to a waiting sequence."""
        call, request = self.calls[sequence.call_id], sequence.request
        _pop(call.waiting, sequence)
        insort(self.running, sequence, key=_rank)
        sequence.running = True
        call.num_parts += not request.num_running % self.part_size
        request.num_running += 1

    def stop(self, sequence: Sequence) -> None:
        """Takes its slot back, and makes it wait."""
        call, request = self.calls[sequence.call_id], sequence.request
        _pop(self.running, sequence)
        insort(call.waiting, sequence, key=_rank)
        sequence.running = sequence.decoding = False
        request.num_running -= 1
        call.num_parts -= not request.num_running % self.part_size
        if call.prefilling is sequence:
            call.prefilling = None

    def remove(self, sequence: Sequence) -> None:
        """Forgets a waiting sequence."""
        call = self.calls[sequence.call_id]
        _pop(call.waiting, sequence)
        if not (call.waiting or call.num_parts):
            del self.calls[call.id], self._ids[bisect_left(self._ids, call.id)]

    def sequences_of(self, request: Request) -> list[Sequence]:
        priority = request.prepared.priority
        first, beyond = (priority, request.key), (priority, request.key + 1)
        found = []
        for sequences in (self.running, self.calls[priority, request.call_key].waiting):
            start, end = (bisect_left(sequences, rank, key=_rank) for rank in (first, beyond))
            found += sequences[start:end]
        return found

    def line(self) -> list[QueuedCall]:
        """The calls that have something to prefill, by standing, as far as a step can reach."""
        ids = {*self._ids[: self.num_slots + LOOKAHEAD], *(each.call_id for each in self.running)}
        calls = map(self.calls.__getitem__, ids)
        return sorted((c for c in calls if c.prefilling or c.waiting), key=self.standing)

    def standing(self, call: QueuedCall) -> Standing:
        """That of the sequence which the call would prefill or fork next."""
        num_ahead = call.num_parts
        if call.prefilling is not None:
            num_ahead -= 1
        elif call.forking is not None or call.waiting:
            request = (call.forking or call.waiting[0]).request
            num_ahead -= bool(request.num_running % self.part_size)  # It joins a running part.
        return call.id[0], num_ahead, call.id[1]

    def last_first(self) -> list[tuple[Standing, Sequence]]:
        """The running sequences, in the order in which they give way."""
        standings = []
        for (priority, key), of_call in itertools.groupby(self.running, attrgetter("call_id")):
            num_ahead = -1
            for _, of_request in itertools.groupby(of_call, attrgetter("request")):
                for index, sequence in enumerate(of_request):
                    num_ahead += not index % self.part_size
                    standings.append(((priority, num_ahead, key), sequence))
        return sorted(standings, key=itemgetter(0))[::-1]


def _pop(sequences: list[Sequence], sequence: Sequence) -> None:
    removed = sequences.pop(bisect_left(sequences, sequence.rank, key=_rank))
    assert removed is sequence
