"""How much of a fixed budget a model takes. It follows from the model and the budget alone.

So a model has the same context, and so the same answers, whatever else is loaded at the time.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenmill.exceptions import ModelLoadError
from tokenmill.loading import environment, heads
from tokenmill.loading.budget import MemoryBudget, MemoryNeed, divide_caches, size_text
from tokenmill.loading.fit import screen_bytes, size_cache
from tokenmill.loading.plan import Plan
from tokenmill.runner.runtime import cache_layout

_ENGINE_BYTES = 24 << 20  # The buffers of a pass.
_BYTES_PER_TOKEN = 1024  # Of the vocabulary: the tokenizer, the grammars' trie and the logits.
_SURPLUS_SHARE = 8  # Beyond its context, a cache grows to the room divided by this.
_USEFUL_CONTEXT = 8192  # To fit beside its like, a model gives up nothing below this.


class Allotment(NamedTuple):
    plan: Plan  # With the size of its KV cache fixed.
    num_bytes: int  # The most that it will hold.
    context: int


def allot(plan: Plan, room: int) -> Allotment:
    """By default its cache leaves half of the rest, so that a smaller model fits beside it.

    A small model keeps to half of the room, so that any two of them fit, if it loses little by it.
    """
    share = _share_alone(plan.least(), room)
    return _with_extras(share, plan, room // 2 if share.num_bytes <= room // 2 else room)


def allot_together(plans: Sequence[Plan], room: int, *, leaves_half: bool) -> list[Allotment]:
    """For models that stay loaded. What they leave sets the contexts of those that come and go."""
    shares = _shares_together([plan.least() for plan in plans], room, leaves_half)
    for index, plan in enumerate(plans):
        left = 0 if leaves_half else room - sum(each.num_bytes for each in shares)
        shares[index] = _with_extras(shares[index], plan, shares[index].num_bytes + left)
    return shares


def _with_extras(share: Allotment, whole: Plan, most_bytes: int) -> Allotment:
    """Adds what only saves time, if it fits: an optional head, then the output matrix's screen."""
    if whole.has_optional_head:
        size = share.plan.options.kv_cache_memory_bytes
        headed = replace(share.plan, program=whole.program, cache_bytes_alone=size)
        if both := _refit(share, headed, 0, most_bytes):
            share = both
        else:
            heads.log_left_out(whole.args, heads.NO_ROOM)
    if not (screen := screen_bytes(share.plan.program, share.plan.options)):
        return share
    unscreened = share._replace(plan=share.plan.with_options(may_screen=False))
    return _refit(share, share.plan, screen, most_bytes) or unscreened


def _refit(share: Allotment, plan: Plan, more_bytes: int, most_bytes: int) -> Allotment | None:
    """At the same context. Where memory is short, the cache gives up what it has beyond that."""
    before = share.plan.options.kv_cache_memory_bytes or 0
    try:
        need = whole_need(plan.with_options(max_model_len=share.context))
        cache_bytes = need.context_cache
        if share.context == plan.options.max_model_len:
            cache_bytes = max(cache_bytes, min(before, most_bytes - need.weights - more_bytes))
        plan, num_bytes, context = _with_cache(plan, need, cache_bytes)
    except ModelLoadError:  # A cache of a given size may be too small for a head.
        return None
    is_allowed = cache_bytes <= max(before, environment.kv_cache_bytes() or cache_bytes)
    if num_bytes + more_bytes > most_bytes or context != share.context or not is_allowed:
        return None
    return Allotment(plan, max(num_bytes + more_bytes, share.num_bytes), context)


def _share_alone(plan: Plan, room: int) -> Allotment:
    plan = _with_draft_cache(plan, room)
    need = whole_need(plan)
    if (least := need.weights + need.least_cache) > room:
        raise ModelLoadError(
            f"{plan.args.model_name} needs {size_text(least)} of memory, but the server has "
            f"{size_text(max(0, room))} for models that come and go. Use a smaller format, lower "
            "--max-model-len, or raise --max-memory."
        )
    wanted = max(need.context_cache, min(need.wanted_cache, room // _SURPLUS_SHARE))
    wanted = min(wanted, (room - need.weights) // 2, environment.kv_cache_bytes() or wanted)
    usual = _with_cache(plan, need, max(need.least_cache, wanted))
    in_half = room // 2 - need.weights
    if usual.num_bytes > room // 2 and in_half >= max(need.least_cache, wanted // 2):
        modest = _with_cache(plan, need, in_half)
        if modest.context >= min(usual.context, _USEFUL_CONTEXT):
            return modest
    return usual


def _shares_together(plans: Sequence[Plan], room: int, leaves_half: bool) -> list[Allotment]:
    plans = [_with_draft_cache(plan, room) for plan in plans]
    needs = list(map(whole_need, plans))
    spare = room - sum(need.weights for need in needs)
    if leaves_half:
        spare = min(spare, max(spare // 2, sum(need.least_cache for need in needs)))
    caches = divide_caches(needs, min(spare, environment.kv_cache_bytes() or spare))
    return list(map(_with_cache, plans, needs, caches))


def _with_draft_cache(plan: Plan, room: int) -> Plan:
    if plan.draft is None:
        return plan
    need = plan.draft.memory_need()
    size = max(need.least_cache, min(need.wanted_cache, room // _SURPLUS_SHARE))
    return replace(plan, draft=plan.draft.with_options(kv_cache_memory_bytes=size))


def whole_need(plan: Plan) -> MemoryNeed:
    """Its `weights` are all that it holds beside its KV cache."""
    need = plan.memory_need()
    others = _ENGINE_BYTES + _BYTES_PER_TOKEN * plan.model.vocab_size + plan.options.later_bytes
    if plan.draft and (size := plan.draft.options.kv_cache_memory_bytes):
        others += size - plan.draft.memory_need().least_cache
    if plan.tower_bytes:  # `later_bytes` has it too.
        others -= plan.tower_bytes
    elif plan.model.speech:  # A transducer's program is only its encoder.
        count = sum(math.prod(it.shape) for it in plan.model.open_checkpoint().tensors.values())
        whole = count * (4 if plan.options.dtype == "float32" else 2)
        others += max(0, whole - need.weights) + plan.engine_config.encoding_cache_bytes
    return need._replace(weights=need.weights + others)


def _with_cache(plan: Plan, need: MemoryNeed, cache_bytes: int) -> Allotment:
    plan = plan.with_options(kv_cache_memory_bytes=cache_bytes or None)
    cache = size_cache(plan.options, 0, *cache_layout(plan.program), MemoryBudget(2**60))
    return Allotment(plan, need.weights + cache_bytes, cache.max_model_len)
