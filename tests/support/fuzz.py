"""How long a fuzz test runs: briefly in the suite, and for longer from `benchmarks/fuzz.py`.

Mark the test with `pytest.mark.fuzz`, and loop over `range(examples(200))` as its seeds, or give
Hypothesis `max_examples=examples(200), derandomize=True, deadline=None`.
"""

import os


def examples(quick: int) -> int:
    """The number of examples to try, given the number that suits CI."""
    return quick * int(os.environ.get("TOKENMILL_FUZZ_FACTOR", "1"))
