"""The progress bar of a batch."""

import time
from collections.abc import Callable
from typing import Any, Self, TypeAlias

from tokenmill.outputs import PoolingRequestOutput, RequestOutput

UseTqdm: TypeAlias = bool | Callable[..., Any]  # A callable makes the bar.


class BatchProgress:
    def __init__(self, use_tqdm: UseTqdm, total: int) -> None:
        self._bar = None
        if use_tqdm is True:
            from tqdm.auto import tqdm

            use_tqdm = tqdm
        if callable(use_tqdm):
            self._bar = use_tqdm(total=total, desc="Processed prompts", dynamic_ncols=True)
        self._started = time.monotonic()
        self._num_read = self._num_written = 0

    def add_output(self, output: RequestOutput | PoolingRequestOutput[Any]) -> None:
        choices = output.outputs if isinstance(output, RequestOutput) else ()
        num_written = sum(len(choice.token_ids) for choice in choices)
        self.add_prompt(len(output.prompt_token_ids), num_written)

    def add_prompt(self, num_read: int, num_written: int) -> None:
        if self._bar is None:
            return
        self._num_read += num_read
        self._num_written += num_written
        seconds = max(time.monotonic() - self._started, 1e-9)
        read, written = self._num_read / seconds, self._num_written / seconds
        self._bar.postfix = f"in: {read:.1f} tok/s, out: {written:.1f} tok/s"
        self._bar.update(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
