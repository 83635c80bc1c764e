"""Where a choice's tokens lie in the KV pool."""

from tokenmill.engine.cache.blocks import BlockPool, block_digest, root_digest
from tokenmill.engine.choice import Choice
from tokenmill.engine.drafts.ngram import Drafter


class Sequence:
    """The scheduler's unit. While it runs, num_computed < len(tokens) <= positions held + 1."""

    def __init__(self, choice: Choice, pool: BlockPool, block_size: int, num_seats: int) -> None:
        request = choice.request
        self.choice = choice
        self.request = request
        self.tokens = choice.tokens
        self.rank = (
            request.prepared.priority,
            request.key,
            choice.index,
        )  # Lowest is served first.
        self.num_seats = num_seats  # Itself, and the choices that will fork from its prefill.
        self.siblings: list[Sequence] = []  # Those choices, during the step that ends it.
        self.blocks: list[int] = []
        self.num_computed = 0  # Positions whose keys and values are in `blocks`.
        self.decoding = False  # Only the token that was just drawn is not computed.
        self.drafter: Drafter | None = None

        self._pool = pool
        self._block_size = block_size
        self._digests = [root_digest(request.prepared.cache_salt)]  # Then one for each full block.
        self._num_published = 0

    def num_blocks_lacking(self, num_positions: int) -> int:
        return -(-num_positions // self._block_size) - len(self.blocks)

    def grow(self, num_positions: int) -> None:
        for _ in range(self.num_blocks_lacking(num_positions)):
            self.blocks.append(self._pool.allocate())

    def can_write_next(self) -> bool:
        """Whether the first uncomputed position lies in a block that is this sequence's alone."""
        index = self.num_computed // self._block_size
        return index < len(self.blocks) and self._pool.holders[self.blocks[index]] == 1

    def take_next_block(self, copies: list[tuple[int, int]]) -> None:
        """Makes `can_write_next` true, with one new block."""
        block = self._pool.allocate()
        if self.num_computed < len(self.blocks) * self._block_size:  # Partly filled, and shared.
            shared = self.blocks.pop()
            copies.append((shared, block))
            self._pool.release([shared])
        self.blocks.append(block)

    def find_prefix(self, num_positions: int) -> list[int]:
        """The published blocks that hold the longest run of its first `num_positions` tokens."""
        found = []
        for index in range(num_positions // self._block_size):
            block = self._pool.index.get(self._digest(index))
            if block is None:
                break
            found.append(block)
        return found

    def start_from(self, prefix: list[int]) -> None:
        self._pool.hold(prefix)
        self.blocks = prefix
        self.num_computed = len(prefix) * self._block_size
        self._num_published = len(prefix)

    def fork_from(self, parent: "Sequence") -> None:
        """Shares all the parent's blocks. Whoever writes to the partial one copies it first."""
        self._pool.hold(parent.blocks)
        self.blocks = parent.blocks.copy()
        self.num_computed = parent.num_computed
        self._digests = parent._digests.copy()
        self._num_published = parent._num_published

    def publish(self, num_positions: int) -> int:
        """Offers the full blocks among these positions to others. Returns how many were new."""
        num_new = 0
        while self._num_published < num_positions // self._block_size:
            index = self._num_published
            num_new += self._pool.publish(self.blocks[index], self._digest(index))
            self._num_published += 1
        return num_new

    def release(self) -> None:
        """Gives back every block. The tokens stay, so the sequence can be computed again."""
        self._pool.release(self.blocks)
        self.blocks = []
        self.num_computed = self._num_published = 0
        self.decoding = False

    def _digest(self, index: int) -> bytes:
        digests, size = self._digests, self._block_size
        while len(digests) <= index + 1:
            start = (len(digests) - 1) * size
            digests.append(block_digest(digests[-1], self.tokens[start : start + size]))
        return digests[index + 1]
