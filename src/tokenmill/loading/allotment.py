"""How much of a fixed budget a model takes. It follows from the model and the budget alone.

So a model has the same context, and so the same answers, whatever else is loaded at the time.
"""

import contextlib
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
    share = _share_alone(plan, room)
    return _with_screen(share, room // 2 if share.num_bytes <= room // 2 else room)


def allot_together(plans: Sequence[Plan], room: int, *, leaves_half: bool) -> list[Allotment]:
    """For models that stay loaded."""
    shares = _shares_together(plans, room, leaves_half)
    for index, share in enumerate(shares):
        left = (room // 2 if leaves_half else room) - sum(each.num_bytes for each in shares)
        shares[index] = _with_screen(share, share.num_bytes + left)
    return shares


def _with_screen(share: Allotment, most_bytes: int) -> Allotment:
    """The output matrix's screen comes on top of a model's share, if it fits."""
    plan, num_bytes, context = share
    if (with_it := num_bytes + screen_bytes(plan.program, plan.options)) <= most_bytes:
        return Allotment(plan, with_it, context)
    return Allotment(plan.with_options(may_screen=False), num_bytes, context)


def _share_alone(plan: Plan, room: int) -> Allotment:
    if _may_drop_head(plan):
        alone = _share_alone(plan.without_head(), room)
        return _with_head(alone, plan, room // 2 if alone.num_bytes <= room // 2 else room)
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
    if any(map(_may_drop_head, plans)):
        bare = [plan.without_head() if _may_drop_head(plan) else plan for plan in plans]
        shares = _shares_together(bare, room, leaves_half)
        for index, plan in enumerate(plans):
            if _may_drop_head(plan):
                left = room - sum(each.num_bytes for each in shares)
                shares[index] = _with_head(shares[index], plan, shares[index].num_bytes + left)
        return shares
    plans = [_with_draft_cache(plan, room) for plan in plans]
    needs = list(map(whole_need, plans))
    spare = room - sum(need.weights for need in needs)
    if leaves_half:
        spare = min(spare, max(spare // 2, sum(need.least_cache for need in needs)))
    caches = divide_caches(needs, min(spare, environment.kv_cache_bytes() or spare))
    return list(map(_with_cache, plans, needs, caches))


def _may_drop_head(plan: Plan) -> bool:
    return plan.program.draft_head is not None and not plan.keeps_head


def _with_head(alone: Allotment, plan: Plan, most_bytes: int) -> Allotment:
    """A drafting head comes on top of a model's share, if it fits. The context stays the same."""
    plan = replace(plan, keeps_head=True)
    with contextlib.suppress(ModelLoadError):  # A cache of a given size may be too small for it.
        need = whole_need(plan.with_options(max_model_len=alone.context))
        cache_bytes = need.context_cache
        if alone.context == plan.options.max_model_len:
            cache_bytes = max(cache_bytes, alone.plan.options.kv_cache_memory_bytes or 0)
        both = _with_cache(plan, need, cache_bytes)
        if both.num_bytes <= most_bytes and both.context == alone.context:
            return both
    heads.log_no_room(plan.args)
    return alone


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
