"""What the page polls: numbers about one engine, and nothing that any request said."""

import secrets
import time

from msgspec import Struct

from tokenmill.server.http.endpoint import Content
from tokenmill.server.page.pool_map import PoolMap, PoolMapper
from tokenmill.server.service import Service


class Pool(Struct):
    block_size: int  # In tokens. The next three are in blocks.
    held: int
    cached: int
    free: int
    map: PoolMap


class Status(Struct):
    """Any replica may answer a poll, so compare two statuses only if their `engine` is equal."""

    engine: str
    uptime: float  # In seconds. The page divides by it to turn totals into rates.
    model: str
    max_model_len: int
    target: str
    threads: int
    weight_format: str
    running: int
    waiting: int
    generation_tokens: int  # This and the next two are totals.
    prefix_cache_queries: int
    prefix_cache_hits: int
    pool: Pool


class Monitor:
    """Reads one engine when asked. With no page open, it costs nothing."""

    def __init__(self, service: Service) -> None:
        self._engine_id = secrets.token_hex(4)
        self._start_time = time.monotonic()
        self._mapper = PoolMapper(service.llm.block_states, service.llm.info.num_blocks)

    async def report(self, service: Service) -> Content:
        llm = service.llm
        await llm.check_health()
        info, stats = llm.info, llm.stats()
        status = Status(
            engine=self._engine_id,
            uptime=time.monotonic() - self._start_time,
            model=service.model_names[0],
            max_model_len=llm.model_config.max_model_len,
            target=info.target,
            threads=info.threads,
            weight_format=info.weight_format,
            running=stats.running,
            waiting=stats.waiting,
            generation_tokens=stats.counters.generation_tokens,
            prefix_cache_queries=stats.counters.prefix_cache_queries,
            prefix_cache_hits=stats.counters.prefix_cache_hits,
            pool=Pool(
                block_size=info.block_size,
                held=stats.held_blocks,
                cached=stats.cached_blocks,
                free=stats.free_blocks,
                map=self._mapper.read(),
            ),
        )
        return Content.of(status)._replace(headers={"cache-control": "no-store"})
