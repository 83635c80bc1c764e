"""Recomputes the engine's bookkeeping from its live requests."""

import itertools
from collections import Counter
from collections.abc import Iterable

from tokenmill.engine.cache.blocks import BlockPool
from tokenmill.engine.cache.lease import Lease
from tokenmill.engine.engine import Engine
from tokenmill.engine.queue import FairQueue
from tokenmill.engine.records import Ledger


class AuditError(AssertionError):
    """The engine's tables disagree with each other."""


def audit(engine: Engine) -> Ledger:
    """Call it between steps, on the engine's thread. Returns the ledger that it has verified."""
    queue = engine.scheduler.queue
    waiting = [sequence for call in queue.calls.values() for sequence in call.waiting]
    for sequences in (queue.running, *(call.waiting for call in queue.calls.values())):
        ranks = [sequence.rank for sequence in sequences]
        _require(ranks == sorted(set(ranks)), "a queue is out of order")
    has_blocks = (all(each.lease.tables) for each in queue.running)
    _require(all(has_blocks), "a running sequence has no blocks")
    _require(not any(each.lease.tables for each in waiting), "a waiting sequence has blocks")

    num_live = Counter(sequence.request for sequence in queue.running + waiting)
    _require(num_live.keys() == set(engine.requests.values()), "requests and sequences disagree")
    for request, count in num_live.items():
        _require(count == request.num_started - request.num_ended, "a choice went missing")
    _audit_calls(queue)
    _audit_pool(engine.scheduler.cache.pool, [each.lease for each in queue.running])
    _audit_encodings(engine)
    for drafter in engine.scheduler.drafters:
        followed = drafter._lookups if hasattr(drafter, "_lookups") else drafter._followers
        _require(followed.keys() <= {*queue.running, *waiting}, "a drafter follows an ended choice")
        kept = getattr(drafter, "_kept", {})
        _require(kept.keys() <= {*queue.running, *waiting}, "a head keeps an ended choice's state")
        if drafter.pool:
            _audit_pool(drafter.pool, [each.lease for each in followed.values()])
    return engine.ledger()


def _audit_calls(queue: FairQueue) -> None:
    num_parts = dict.fromkeys(queue.calls, 0)
    for request, count in Counter(sequence.request for sequence in queue.running).items():
        _require(count == request.num_running, "a request's running choices are miscounted")
        num_parts[request.prepared.priority, request.call_key] += -(-count // queue.part_size)
    for call in queue.calls.values():
        _require(call.num_parts == num_parts[call.id], "a call's parts are miscounted")
        _require(bool(call.waiting or call.num_parts), "an empty call is kept")
    _require(
        {call.prefilling for call in queue.calls.values() if call.prefilling is not None}
        == {sequence for sequence in queue.running if not sequence.decoding},
        "calls and sequences disagree on who is prefilling",
    )


def _audit_encodings(engine: Engine) -> None:
    encodings = engine.scheduler.encodings
    held = Counter(it for request in engine.requests.values() for it in request.encodings.values())
    for encoding in {*held, *encodings.index.values()}:
        _require(encoding.num_holders == held[encoding], "an encoding's holders are miscounted")
    begun = {it for it in held if it.work is not None}
    _require(begun == set(encodings._begun), "the half-done encodings are miscounted")
    unheld = {key: it for key, it in encodings.index.items() if not it.num_holders}
    _require(
        encodings.cached == {key: len(it.output) for key, it in unheld.items()}
        and all(it.is_done for it in unheld.values())
        and sum(encodings.cached.values()) <= engine._config.encoding_cache_bytes,
        "an encoding is neither held nor within the cache's limit",
    )


def _audit_pool(pool: BlockPool, leases: Iterable[Lease]) -> None:
    holders = Counter(itertools.chain.from_iterable(t for each in leases for t in each.held()))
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
