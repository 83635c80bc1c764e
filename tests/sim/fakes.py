"""Stand-ins for the model, the clock, the detokenizer and the grammar, over a tiny vocabulary."""

import functools
import itertools
import math
from array import array
from collections import defaultdict

from tokenmill.engine.step import Adapter, Draw, Drawn, GroupShape

VOCAB_SIZE = 24
EOS, SECOND_EOS = 0, 1
DENSE = (GroupShape(),)


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def fake_adapter(content):
    return Adapter(f"digest {content}", weights=content)


class FakeNeighbors:
    """`others` has the seconds of each other busy model's step."""

    def __init__(self):
        self.waited_seconds, self.others = 0.0, []

    def steps_of_others(self):
        return self.others


class FakeRunner:
    """Writes a hash of each position's history into its KV entry, and draws from a hash of every
    entry that the block table leads to. So a wrong, stale or overwritten entry changes the logprob.
    Each group has hashes of its own. A recurrent state has one in each block, and is overwritten.

    Most tokens repeat what followed the previous token before, which gives drafts work to do.
    """

    vocab_size = VOCAB_SIZE
    head = None

    def __init__(
        self,
        num_blocks=256,
        block_size=4,
        max_rows=64,
        free_rows=8,
        row_seconds=0.001,
        cache_groups=DENSE,
    ):
        self.num_blocks, self.block_size, self.cache_groups = num_blocks, block_size, cache_groups
        self.max_rows, self.free_rows = max_rows, free_rows
        self.row_seconds = row_seconds
        self.clock = Clock()
        self.neighbors = FakeNeighbors()
        self.rows_per_step = []
        self._blocks = defaultdict(lambda: array("q", bytes(8 * block_size)))

    def run(self, step):
        num_rows = sum([chunk.end - chunk.start for chunk in step.chunks])
        most = self.max_rows + max([it.uncut_rows for it in self.cache_groups], default=0)
        assert num_rows <= most or (not self.cache_groups and len(step.chunks) == 1)
        self.rows_per_step.append(num_rows)
        self.clock.now += max(num_rows, self.free_rows) * self.row_seconds
        for source, target in step.copies:
            self._blocks[target] = self._blocks[source][:]
        self._states = {id(chunk): self._write(chunk) for chunk in step.chunks}
        return [self._draw(chunk, draw) for chunk in step.chunks for draw in chunk.draws]

    def view(self, block):
        return memoryview(self._blocks[block]).cast("B")

    def lose_memory(self):
        self._blocks.clear()

    def tables_for(self, blocks):
        """Like the native runner's, but with no regard for the size of the pool."""
        width = len(self.cache_groups)
        return [
            [block * width + index for block in (range(group.state_blocks) or blocks)]
            for index, group in enumerate(self.cache_groups)
        ]

    def _write(self, chunk):
        """Returns the recurrent state after each position."""
        size, blocks, start = self.block_size, self._blocks, chunk.start
        assert 0 <= start < chunk.end <= len(chunk.tokens)
        weights = _beside_tokens(chunk)
        for index, (group, table) in enumerate(zip(self.cache_groups, chunk.tables, strict=True)):
            if group.state_blocks:
                return self._advance(chunk, table, group.state_blocks, weights)
            seen = table[first_seen(group, start) // size :]
            assert min(seen) >= 0 and max(seen) < self.num_blocks, "cache: a block is missing"
            entry = blocks[table[(start - 1) // size]][(start - 1) % size] if start else index
            for position in range(start, chunk.end):
                entry = hash((entry, chunk.tokens[position], weights[position]))
                blocks[table[position // size]][position % size] = entry
        return None

    def _advance(self, chunk, table, num_blocks, weights):
        targets, states = {**dict(chunk.saves), chunk.end: table}, []
        assert list(targets) == sorted(targets) and min(targets) > chunk.start
        state = range(num_blocks)
        if chunk.start:
            state = [self._blocks[block][0] for block in chunk.state_from or table]
        for position in range(chunk.start, chunk.end):
            state = [hash((value, chunk.tokens[position], weights[position], 0)) for value in state]
            states.append(state)
            if position + 1 in targets:
                for block, value in zip(targets[position + 1], state, strict=True):
                    self._blocks[block] = array("q", [value]) * self.block_size
        return states

    def _draw(self, chunk, draw):
        assert chunk.start <= draw.position < chunk.end, "cache: a draw is outside its chunk"
        if chunk.kept and (at := len(chunk.kept) - 8 * (chunk.end - draw.position)) >= 0:
            chunk.kept[at : at + 8] = hidden_state(chunk.tokens[: draw.position + 1])
        states = self._states[id(chunk)]
        read = states[draw.position - chunk.start].copy() if states else []
        for group, table in zip(self.cache_groups, chunk.tables, strict=True):
            if not group.state_blocks:
                first = first_seen(group, draw.position)
                index, skipped = divmod(first, self.block_size)
                seen = itertools.chain.from_iterable(map(self._blocks.__getitem__, table[index:]))
                read += itertools.islice(seen, skipped, skipped + draw.position + 1 - first)
        if not self.cache_groups:  # An encoder sees its whole chunk, and nothing else.
            read = [*chunk.tokens[chunk.start : chunk.end], chunk.pair_start or -1, draw.position]
        state = hash(tuple(read))
        token = draw.given
        if token is None:
            seed = draw.seed if draw.sampling.temperature else 0
            token = _pick(chunk.tokens[draw.position :: -1], draw, hash((state, seed)))
        masked = state + int.from_bytes(draw.mask or b"")  # A real logprob depends on its mask too.
        return Drawn(token, -(hash((masked, token)) % 2**40) / 2**36, 1, [], b"%d" % state)


class FakeDraftRunner(FakeRunner):
    """No answer shows what a draft model read, so this checks its cache for itself."""

    def __init__(self, shape, block_size, rng, marks):
        super().__init__(shape.num_blocks, block_size, 4096, cache_groups=shape.cache_groups)
        self._no_memory_chance, self._rng, self._marks = shape.no_memory_chance, rng, marks

    def run(self, step):
        if self._rng.random() < self._no_memory_chance:
            self._marks["drafts out of memory"] += 1
            raise MemoryError("planted")
        results = super().run(step)
        self._marks["steps of a draft model"] += 1
        for chunk in step.chunks:
            self._marks["guesses under a mask"] += any(draw.mask for draw in chunk.draws)
            for index, (group, table) in enumerate(
                zip(self.cache_groups, chunk.tables, strict=True)
            ):
                if group.state_blocks:
                    self._check_state(chunk, table)
                    continue
                entry, first = index, first_seen(group, chunk.start)
                for position, token in enumerate(chunk.tokens[: chunk.end]):
                    entry = hash((entry, token, 0))
                    block, offset = divmod(position, self.block_size)
                    assert position < first or self._blocks[table[block]][offset] == entry, (
                        "cache: the draft model reads a wrong entry"
                    )
        return results

    def _check_state(self, chunk, table):
        self._marks["guesses on a recurrent state"] += bool(chunk.draws and chunk.state_from)
        state = range(len(table))
        for token in chunk.tokens[: chunk.end]:
            state = [hash((value, token, 0, 0)) for value in state]
        assert state == [self._blocks[block][0] for block in table], (
            "cache: the draft model reads a wrong state"
        )


def _beside_tokens(chunk):
    """For each position, a number for its adapter, its span's encoding and its rotary shift."""
    weights = chunk.adapter.weights if chunk.adapter else 0
    numbers = dict.fromkeys(range(chunk.start, chunk.end), weights + 1000 * chunk.rope_shift)
    for span, output in chunk.spans:
        assert span.end <= chunk.end or not span.both_ways, "same answer: a span is cut"
        values = output.cast("q")[:-1] or [0]
        for position in range(max(span.start, chunk.start), chunk.end):
            within = position < span.end
            value = values[(position - span.start) % len(values)]
            numbers[position] += value if within else 1000 * span.rope_shift
    return numbers


def hidden_state(tokens):
    return hash(tuple(tokens)).to_bytes(8, signed=True)


def first_seen(group, position):
    return 0 if group.window is None else max(position + 1 - group.window, 0)


def _pick(latest_first, draw, number):
    allowed = _allowed(draw.mask, tuple(draw.banned))
    if number % 8 and latest_first.count(latest_first[0]) > 1:
        follower = latest_first[latest_first.index(latest_first[0], 1) - 1]
        if follower in allowed:
            return follower
    return allowed[number // 8 % len(allowed)]


@functools.lru_cache(1024)
def _allowed(mask, banned):
    allowed = [t for t in range(VOCAB_SIZE) if mask is None or mask[t // 8] >> t % 8 & 1]
    return [t for t in allowed if t not in banned] or allowed


class Allowance:
    """The memory of one request's detokenizers, matchers and scores: it lasts for so many uses."""

    def __init__(self, num_uses=math.inf):
        self.num_uses = num_uses

    def use(self):
        self.num_uses -= 1
        if self.num_uses < 0:
            raise MemoryError("planted")


UNLIMITED = Allowance()


class FakeScores(list):
    def __init__(self, memory):
        self._memory = memory

    def extend(self, scores):
        self._memory.use()
        super().extend(scores)


class FakeDetokenizer:
    """A letter per token. It shows a token pushed twice, or out of order."""

    def __init__(self, stop=None, memory=UNLIMITED):
        memory.use()
        self._stop, self._memory, self._text, self._num_taken = stop, memory, "", 0

    def push(self, token_id, may_stop=True):
        self._memory.use()
        self._text += chr(ord("a") + token_id)
        return self._stop if may_stop and self._stop and self._text.endswith(self._stop) else None

    def finish(self):
        self._memory.use()
        self._text += "."

    def take(self):
        self._memory.use()
        text, self._num_taken = self._text[self._num_taken :], len(self._text)
        return text


class FakeMatcher:
    """Allows `length` tokens, each from a set that depends on those before it, and then EOS.

    An independent copy fails at other places, and some of its masks are wrong.
    """

    def __init__(
        self, length, mask_fails_at=None, accept_fails_at=None, seconds=0.0, memory=UNLIMITED
    ):
        self._settings = (length, mask_fails_at, accept_fails_at, seconds, memory)
        self._length, self._mask_fails_at, self._accept_fails_at = self._settings[:3]
        self.seconds, self._memory = seconds, memory
        self._accepted = ()
        self._is_independent = False

    def copy(self):
        self._memory.use()
        copy = FakeMatcher(*self._settings)
        copy._accepted, copy._is_independent = self._accepted, self._is_independent
        return copy

    def independent_copy(self):
        if self._length == 13:
            return None
        copy = FakeMatcher(self._length, 11, 16, self.seconds, self._memory).copy()
        copy._accepted, copy._is_independent = self._accepted, True
        return copy

    def accept(self, token_id):
        if self._is_independent and token_id not in self._allowed():
            return False
        assert token_id in self._allowed(), "a token was drawn against the mask"
        self._memory.use()
        self._accepted += (token_id,)
        return len(self._accepted) != self._accept_fails_at

    def is_complete(self):
        return len(self._accepted) == self._length

    def guesser(self, prompt):
        return FakeGuesser(prompt, self._memory)

    def mask(self, vocab_size):
        self._memory.use()
        if len(self._accepted) == self._mask_fails_at:
            return None
        allowed = self._allowed()
        if self._is_independent and sum(self._accepted) % 5 == 0:
            allowed = range(VOCAB_SIZE)
        return sum(1 << token for token in allowed).to_bytes(-(-vocab_size // 8), "little")

    def _allowed(self):
        return [EOS] if self.is_complete() else range(2 + sum(self._accepted) % 3, VOCAB_SIZE, 3)


class FakeGuesser:
    """Guesses as the runner tends to draw, but sometimes not at all or against the mask."""

    def __init__(self, prompt, memory):
        self._tokens, self._memory = list(prompt), memory

    def extend(self, token_ids):
        self._memory.use()
        self._tokens += token_ids

    def guess(self, draft, mask):
        tokens = self._tokens + draft
        if len(tokens) % 7 == 0:
            return None
        draw = Draw(0, None, mask=mask if len(tokens) % 11 else None)
        return _pick(tokens[::-1], draw, 1), f"kind {len(tokens) % 3}", 0.9


def mask_function(vocab_size, clock):
    def compute_masks(matchers):
        clock.now += sum(matcher.seconds for matcher in matchers)
        return [matcher.mask(vocab_size) for matcher in matchers]

    return compute_masks
