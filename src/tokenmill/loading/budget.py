"""The memory that the models of a process may use, and how several divide it."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from tokenmill.exceptions import ModelLoadError
from tokenmill.loading import environment
from tokenmill.runner import host
from tokenmill.runner.packs.folder import files_in_use
from tokenmill.runner.runner import all_runners

# The interpreter, the tokenizer and the buffers of a pass.
WORKING_BYTES = 256 << 20


class MemoryBudget(NamedTuple):
    available: int  # What the system can still give this process.
    promised: int = 0  # The part of it that other models' caches will touch in time.


class MemoryNeed(NamedTuple):
    """Of one model, in bytes. A cache whose size was given has that size in each field."""

    weights: int
    least_cache: int  # With less, the model does not start.
    context_cache: int  # With less, its context is shortened.
    wanted_cache: int  # What it would take alone, on a machine with memory to spare.


def memory_budget(pack_name: str | None = None) -> MemoryBudget:
    """`pack_name` is that of the model to be loaded, which would share the pages of its pack."""
    runners = all_runners()
    promised = sum(runner.promised_bytes() for runner in runners)
    # The system counts mapped weights as free, though every step needs them.
    packs = (pack for runner in runners if (pack := runner.pack) and pack.image.is_mapped())
    own = {pack.name: pack.num_bytes for pack in packs}
    own_bytes, all_bytes = (
        sum(size for name, size in mapped.items() if name != pack_name)
        for mapped in (own, files_in_use() | own)
    )
    available = host.available_memory() - own_bytes
    if all_bytes > own_bytes:  # Other processes may have cgroups of their own.
        available = min(available, host.machine_memory() - all_bytes)
    return MemoryBudget(max(0, available), promised)


def cache_room(needs: Sequence[MemoryNeed], memory_share: float) -> int:
    """What is left for the caches of models that are about to be loaded together."""
    budget = memory_budget()
    usable = int(budget.available * memory_share) - budget.promised
    room = usable - sum(need.weights + WORKING_BYTES for need in needs)
    return min(room, environment.kv_cache_bytes() or room)


def divide_caches(needs: Sequence[MemoryNeed], room: int) -> list[int]:
    """Every model's context comes first. Beyond that, none gets more than another that wants more.

    If the contexts do not fit together, the longest caches are cut to one size.
    """
    if (short := sum(need.least_cache for need in needs) - room) > 0:
        weights = ", ".join(size_text(need.weights) for need in needs)
        caches = ", ".join(size_text(need.least_cache) for need in needs)
        raise ModelLoadError(
            f"These models need {size_text(short)} more memory than they may use. In order, "
            f"their weights take {weights}, and their KV caches at least {caches}. Quantise one, "
            "lower its max_model_len or kv_cache_memory_bytes, or serve fewer."
        )
    bounds = [(need.context_cache, need.wanted_cache) for need in needs]
    if sum(low for low, _ in bounds) > room:
        bounds = [(need.least_cache, need.context_cache) for need in needs]

    def shares(level: int) -> list[int]:
        return [min(max(level, low), high) for low, high in bounds]

    return shares(bisect_right(range(1, room + 1), room, key=lambda level: sum(shares(level))))


def size_text(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
