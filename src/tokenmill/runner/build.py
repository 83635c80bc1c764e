"""Hands a program to the native code: first its weights, to be packed, and then its ops."""

import dataclasses
import hashlib
import sys
import time
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import TypeAlias

import msgspec
import numpy as np

from tokenmill import _native
from tokenmill.models.ops import Op
from tokenmill.runner import host
from tokenmill.runner.adapter_sites import sites_of
from tokenmill.runner.formats import Stack, WeightPlan, stacks_of
from tokenmill.runner.head import head_facts, join_head
from tokenmill.runner.packs.folder import PackFolder
from tokenmill.runner.packs.pack import Pack
from tokenmill.runner.runner import NativeRunner, is_any_running
from tokenmill.runner.runtime import cache_layout, choose_target, native_errors
from tokenmill.runner.screen import Screen

Field: TypeAlias = float | str | list[float]
OpRecord: TypeAlias = tuple[str, dict[str, Field]]

_QUIET_LOAD_SECONDS = 1.0  # A model that loads in this time shows no bar, and imports no tqdm.
_CORES_THAT_FILL_THE_BUS = 8
_MOST_GROWTH = 4  # A machine with more cores has more channels too.


class WeightStore:
    """A model's packed matrices. Ops name them by number, so a program can start later."""

    @native_errors()
    def __init__(
        self,
        plan: WeightPlan,
        threads: int | None,
        shows_progress: bool = False,
        packs: PackFolder | None = None,
    ) -> None:
        """Finds the matrices in `packs`, or reads and packs each one, without the GIL."""
        self._cores, self._shows_progress = host.usable_cores(), shows_progress
        self._plan, self._target, self._threads = plan, choose_target(), threads or self._cores
        _native.interleave_memory(host.memory_nodes())
        self._pack = Pack.of(packs, plan)
        self._is_read = self._read_pack()
        if not self._is_read:
            if self._pack and self._pack.is_writable():
                self._pack.settle()
            else:
                self._pack = None
            self._add_matrices(is_packed=False)
        self._joined = join_head(plan.program)
        self._ops = op_records(plan, self._joined.ops)

    def _read_pack(self) -> bool:
        if self._pack is None or not self._pack.read(self._threads):
            return False
        self._add_matrices(is_packed=True)
        if not (is_intact := self._pack.matches(self._digests)):
            self._pack.discard("it is damaged")
        return is_intact

    def _add_matrices(self, is_packed: bool) -> None:
        """To a new model."""
        plan, pack = self._plan, self._pack
        self._model = model = _native.Model(self._target, self._threads, self._cores)
        self._digests = [
            model.place(plan.packings[stack], pack.image, pack.offsets[stack], is_packed)
            if pack
            else model.pack(plan.packings[stack])
            for stack in (_with_progress(plan.sizes) if self._shows_progress else plan.sizes)
        ]

    @native_errors()
    def start(
        self,
        vocab_size: int,
        num_blocks: int,
        max_model_len: int,
        max_rows: int,
        screen: Screen | None = None,
    ) -> NativeRunner:
        """Runs the plan's program over the packed matrices, with a cache of its own."""
        plan = self._plan
        block_bytes, groups = cache_layout(plan.program)
        _, buffer_widths, routes = self._joined
        num_ops, num_stacks = len(plan.program.ops), plan.num_own_stacks
        records = list(self._ops)
        if screen:  # It changes no answer, so the digests do not see it.
            name, fields = records[num_ops - 1]
            records[num_ops - 1] = name, fields | {"screen": screen.format}
        self._model.start(records, buffer_widths, vocab_size, num_blocks, routes)
        head_digest = _digest(self._ops[num_ops:], self._digests[num_stacks:])
        if self._pack and not self._is_read:
            self._pack.write_soon(self._digests, is_any_running)
        return NativeRunner(
            _model=self._model,
            vocab_size=vocab_size,
            num_blocks=num_blocks,
            cache_groups=groups,
            max_rows=max_rows,
            free_rows=_free_rows(self._target, self._threads),
            max_model_len=max_model_len,
            threads=self._threads,
            target=self._target,
            weight_format=plan.format_name,
            weight_bytes=plan.num_bytes,
            screen_bytes=screen.num_bytes if screen else 0,
            step_bytes=plan.step_bytes,
            weight_digest=_digest(self._ops[:num_ops], self._digests[:num_stacks]),
            block_bytes=block_bytes,
            adapter_sites=sites_of(plan),
            pack=self._pack,
            head=head_facts(plan, block_bytes * groups[-1].state_blocks, head_digest)
            if routes
            else None,
        )


def _digest(ops: list[OpRecord], matrix_digests: list[int]) -> str:
    digest = hashlib.sha256(msgspec.msgpack.encode(ops))  # Ops hold the vectors.
    digest.update(b"".join(each.to_bytes(8) for each in matrix_digests))
    return digest.hexdigest()


def _with_progress(sizes: dict[Stack, int]) -> Iterator[Stack]:
    """The bar is only for a terminal, so that a server's log gets no carriage returns."""
    is_terminal, started = sys.stderr is not None and sys.stderr.isatty(), time.monotonic()
    stacks, num_done = iter(sizes), 0
    for stack in stacks:
        yield stack
        num_done += sizes[stack]
        if is_terminal and time.monotonic() - started >= _QUIET_LOAD_SECONDS:
            from tqdm import tqdm

            title, total = "Loading weights", sum(sizes.values())
            with tqdm(
                desc=title, initial=num_done, total=total, unit="B", unit_scale=True, leave=False
            ) as bar:
                for later in stacks:
                    yield later
                    bar.update(sizes[later])


def _free_rows(target: str, threads: int) -> int:
    """Past a few cores, arithmetic grows with their number and the memory's bandwidth does not."""
    growth = min(max(threads / _CORES_THAT_FILL_THE_BUS, 1), _MOST_GROWTH)
    return int(_native.free_rows(target) * growth)


def op_records(plan: WeightPlan, ops: Sequence[Op]) -> list[OpRecord]:
    """Each op's class name and fields, as csrc/ops/record.h describes them."""
    numbers = {stack: number for number, stack in enumerate(plan.packings)}
    records = []
    for op in ops:
        matrices = {name: numbers[stack] for name, stack in stacks_of(op).items()}
        wishes = {"pass_rows": getattr(op, "pass_rows", None)}
        records.append((type(op).__name__, dict(_flatten(vars(op) | matrices | wishes))))
    return records


def _flatten(values: dict[str, object], prefix: str = "") -> Iterator[tuple[str, Field]]:
    for name, value in values.items():
        if dataclasses.is_dataclass(value):
            yield from _flatten(vars(value), f"{prefix}{name}.")
        elif isinstance(value, Enum):
            yield prefix + name, value.name
        elif isinstance(value, np.ndarray):
            yield prefix + name, value.tolist()
        elif isinstance(value, int | float | np.number):
            yield prefix + name, float(value)
