"""Token ids as a waiting request holds them."""

from array import array
from collections.abc import Sequence


def packed(ids: Sequence[int]) -> Sequence[int]:
    """Four bytes for each id, where a list takes forty and slows the garbage collector."""
    try:
        return array("I", ids)
    except OverflowError:  # Whoever knows the vocabulary will refuse these.
        return array("q", ids)
