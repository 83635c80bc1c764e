"""The progress bar of loading."""

import sys
import time
from typing import Any, Self

_QUIET_LOAD_SECONDS = 1.0  # A model that loads in this time shows no bar, and imports no tqdm.


class LoadProgress:
    """Shown only on a terminal, so that a server's log gets no carriage returns."""

    def __init__(self, is_wanted: bool) -> None:
        self._is_shown = is_wanted and sys.stderr is not None and sys.stderr.isatty()
        self._started = time.monotonic()
        self._bar: Any = None

    def update(self, num_done: int, total: int) -> None:
        if self._bar is not None:
            self._bar.update(num_done - self._bar.n)
        elif self._is_shown and time.monotonic() - self._started >= _QUIET_LOAD_SECONDS:
            from tqdm import tqdm

            self._bar = tqdm(
                desc="Loading weights",
                initial=num_done,
                total=total,
                unit="B",
                unit_scale=True,
                leave=False,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
