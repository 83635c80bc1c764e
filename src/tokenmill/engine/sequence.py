"""The scheduler's unit: a choice, its place in the queue, and how much of it is computed."""

from tokenmill.engine.cache.manager import CacheManager
from tokenmill.engine.choice import Choice
from tokenmill.engine.request import Request
from tokenmill.engine.scout import Scout
from tokenmill.engine.step import Sampling


class Sequence:
    """Starts a request's next choice. Between steps, num_computed < len(choice.tokens)."""

    def __init__(self, request: Request, cache: CacheManager) -> None:
        prepared = request.prepared
        self.request = request
        self.choice = Choice(request, request.num_started)
        self.call_id = (prepared.priority, request.call_key)
        self.rank = (prepared.priority, request.key, request.num_started)
        adapter_digest = prepared.adapter.digest if prepared.adapter else None
        self.lease = cache.new_lease(
            self.choice,
            request.key,
            prepared.cache_salt,
            adapter_digest,
            spans=prepared.prompt.spans,
            preamble_ends=prepared.preamble_ends,
        )
        self.num_computed = 0  # Positions whose state is in the cache.
        self.running = False  # It has a slot and blocks.
        self.decoding = False  # It is running, and only its latest token is not computed.
        self.blocked_since: int | None = None  # The step in which it first found too few blocks.
        self.scout: Scout | None = None  # Under a constraint, once it may have drafts.
        request.num_started += 1

    @property
    def scoring(self) -> Sampling | None:
        """How its prefill scores the prompt, if that is wanted and not done yet."""
        return None if self.request.prompt_done else self.request.prepared.prompt_scoring

    @property
    def num_readable(self) -> int:
        """How many positions may come from the cache: none whose outputs are still needed."""
        request = self.request
        # A request that skips the cache may still find its own work again.
        if not request.prepared.reads_cache and request.scheduled_time is None:
            return 0
        if (pooled := request.prepared.pooled_positions) is not None:
            return pooled.start + len(request.vectors)
        return len(self.choice.tokens) - 1 if self.scoring is None else len(request.prompt_scores)

    @property
    def can_fork(self) -> bool:
        """Whether further choices of its request can start from the end of its prefill."""
        return bool(self.request.num_unstarted) and not self.choice.num_generated
