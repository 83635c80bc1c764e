"""Whether a model's output matrix gets a screen, which csrc/ops/screen.h describes."""

import os
from dataclasses import replace
from typing import NamedTuple

from tokenmill import _native
from tokenmill.models.ops import Logits
from tokenmill.runner.formats import WeightPlan, stacks_of
from tokenmill.utils import checks

_SWITCH = "TOKENMILL_SCREEN"
_SCREENS = {
    **dict.fromkeys(("INT16", "BF16", "F16", "F32"), "INT6"),
    **dict.fromkeys(("INT8", "INT8N", "Q8_0", "Q8_0N", "Q6_K", "Q6_KN"), "INT4"),
}
_GROUP_SIZE = 64
_LEAST_SAVING = 0.11  # Of the bytes that a token reads.
_LEAST_BYTES = 16 << 20  # A smaller matrix may stay in the CPU's cache.


class Screen(NamedTuple):
    format: str
    num_bytes: int


def screen_for(plan: WeightPlan) -> Screen | None:
    """None where it would gain little."""
    switch = os.environ.get(_SWITCH, "").strip()
    if switch not in ("", "0", "1"):
        checks.refuse(_SWITCH, "0 or 1", switch)
    last = plan.program.ops[-1]
    if switch == "0" or not isinstance(last, Logits) or last.head.inputs % _GROUP_SIZE:
        return None
    stack = stacks_of(last)["head"]
    packing, size = plan.packings[stack], plan.sizes[stack]
    if (name := _SCREENS.get(packing.bands[0][1])) is None:
        return None
    num_bytes = _native.packed_bytes(replace(packing, bands=[(0, name)]))
    pays = size >= _LEAST_BYTES and size - num_bytes >= _LEAST_SAVING * plan.step_bytes
    return Screen(name, num_bytes) if pays or switch == "1" else None
