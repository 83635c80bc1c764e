"""Stand-ins for the model, the clock, the detokenizer and the grammar, over a tiny vocabulary."""

from tokenmill.engine.step import Drawn

VOCAB_SIZE = 24
EOS, SECOND_EOS = 0, 1


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class FakeRunner:
    """Writes a hash of each position's history into its KV slot, and draws from a hash of every
    slot that the block table leads to. So a wrong, stale or overwritten slot changes the logprob.

    Most tokens repeat what followed the previous token before, which gives drafts work to do.
    """

    vocab_size = VOCAB_SIZE

    def __init__(self, num_blocks=256, block_size=4, max_rows=64, free_rows=8, row_seconds=0.001):
        self.num_blocks, self.block_size = num_blocks, block_size
        self.max_rows, self.free_rows = max_rows, free_rows
        self.row_seconds = row_seconds
        self.clock = Clock()
        self.rows_per_step = []
        self._slots = {}

    def run(self, step):
        num_rows = sum(chunk.end - chunk.start for chunk in step.chunks)
        assert 0 < num_rows <= self.max_rows
        self.rows_per_step.append(num_rows)
        self.clock.now += max(num_rows, self.free_rows) * self.row_seconds
        for source, target in step.copies:
            for offset in range(self.block_size):
                self._slots[target, offset] = self._slots.get((source, offset))
        for chunk in step.chunks:
            self._write(chunk)
        return [self._draw(chunk, draw) for chunk in step.chunks for draw in chunk.draws]

    def _slot(self, chunk, position):
        index, offset = divmod(position, self.block_size)
        return chunk.blocks[index], offset

    def _write(self, chunk):
        assert 0 <= chunk.start < chunk.end <= len(chunk.tokens)
        assert all(0 <= block < self.num_blocks for block in chunk.blocks)
        for position in range(chunk.start, chunk.end):
            before = self._slots.get(self._slot(chunk, position - 1), -1) if position else 0
            self._slots[self._slot(chunk, position)] = hash((before or 0, chunk.tokens[position]))

    def _draw(self, chunk, draw):
        assert chunk.start <= draw.position < chunk.end
        end = draw.position + 1
        state = hash(tuple(self._slots.get(self._slot(chunk, p)) or 0 for p in range(end)))
        token = draw.given
        if token is None:
            seed = draw.seed if draw.sampling.temperature else 0
            token = _pick(chunk.tokens[:end], draw, hash((state, seed)))
        return Drawn(token, -(hash((state, token)) % 2**40) / 2**36, 1, [])


def _pick(history, draw, number):
    allowed = [t for t in range(VOCAB_SIZE) if draw.mask is None or draw.mask[t // 8] >> t % 8 & 1]
    allowed = [t for t in allowed if t not in draw.banned] or allowed
    earlier = [index for index, token in enumerate(history[:-1]) if token == history[-1]]
    if earlier and number % 8 and history[earlier[-1] + 1] in allowed:
        return history[earlier[-1] + 1]
    return allowed[number // 8 % len(allowed)]


class FakeDetokenizer:
    """A letter per token. It shows a token pushed twice, or out of order."""

    def __init__(self, stop=None):
        self._stop, self._text, self._num_taken = stop, "", 0

    def push(self, token_id, may_stop=True):
        self._text += chr(ord("a") + token_id)
        return self._stop if may_stop and self._stop and self._text.endswith(self._stop) else None

    def finish(self):
        self._text += "."

    def take(self):
        text, self._num_taken = self._text[self._num_taken :], len(self._text)
        return text


class FakeMatcher:
    """Allows `length` tokens, each from a set that depends on those before it, and then EOS."""

    def __init__(self, length, mask_fails_at=None, accept_fails_at=None, seconds=0.0, accepted=()):
        self._settings = (length, mask_fails_at, accept_fails_at, seconds)
        self._length, self._mask_fails_at, self._accept_fails_at, self.seconds = self._settings
        self._accepted = accepted

    def copy(self):
        return FakeMatcher(*self._settings, self._accepted)

    def accept(self, token_id):
        assert token_id in self._allowed(), "a token was drawn against the mask"
        self._accepted += (token_id,)
        return len(self._accepted) != self._accept_fails_at

    def is_complete(self):
        return len(self._accepted) == self._length

    def mask(self, vocab_size):
        if len(self._accepted) == self._mask_fails_at:
            return None
        return sum(1 << token for token in self._allowed()).to_bytes(-(-vocab_size // 8), "little")

    def _allowed(self):
        return [EOS] if self.is_complete() else range(2 + sum(self._accepted) % 3, VOCAB_SIZE, 3)


def mask_function(vocab_size, clock):
    def compute_masks(matchers):
        clock.now += sum(matcher.seconds for matcher in matchers)
        return [matcher.mask(vocab_size) for matcher in matchers]

    return compute_masks
