"""Recomputes the engine's bookkeeping from its live requests. For tests and debugging."""

from collections import Counter

from tokenmill.engine.cache.blocks import BlockPool
from tokenmill.engine.engine import Engine
from tokenmill.engine.records import Ledger


class AuditError(AssertionError):
    """The engine's tables disagree with each other."""


def audit(engine: Engine) -> Ledger:
    """Call it between steps, on the engine's thread. Returns the ledger that it has verified."""
    scheduler = engine.scheduler
    sequences = scheduler.running + scheduler.waiting
    for queue in (scheduler.running, scheduler.waiting):
        ranks = [sequence.rank for sequence in queue]
        _require(ranks == sorted(set(ranks)), "a queue is out of order")
    _require(all(each.blocks for each in scheduler.running), "a running sequence has no blocks")
    _require(not any(each.blocks for each in scheduler.waiting), "a waiting sequence has blocks")

    num_live = Counter(sequence.request for sequence in sequences)
    _require(num_live.keys() == set(engine.requests.values()), "requests and sequences disagree")
    for request, count in num_live.items():
        _require(count == request.num_started - request.num_ended, "a choice went missing")
    _audit_pool(scheduler.pool, Counter(block for each in sequences for block in each.blocks))
    return engine.ledger()


def _audit_pool(pool: BlockPool, holders: Counter[int]) -> None:
    recorded = {block: count for block, count in enumerate(pool.holders) if count}
    _require(recorded == holders, "a block's count differs from the sequences that hold it")
    _require(
        sorted([*holders, *pool.freed, *pool.cached]) == list(range(len(pool.holders)))
        and len(pool.holders) <= pool.num_blocks,
        "held, cached and free blocks do not make up the pool",
    )
    _require(
        pool.index == {digest: block for block, digest in pool.digests.items()}
        and pool.digests.keys() - holders.keys() == pool.cached.keys(),
        "the prefix index names other blocks than those published",
    )


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise AuditError(fault)
