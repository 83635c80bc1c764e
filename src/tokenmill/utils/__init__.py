"""Helpers that belong to no one layer."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenmill.utils.argparse_utils import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser", "random_uuid"]  # vLLM has these here.


def random_uuid() -> str:
    """16 hexadecimal digits, for a request id."""
    return os.urandom(8).hex()


if not TYPE_CHECKING:  # A type checker would take it to mean that any name exists.

    def __getattr__(name: str) -> Any:
        """Every module imports this package, and few need argparse."""
        if name != "FlexibleArgumentParser":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tokenmill.utils.argparse_utils import FlexibleArgumentParser

        return FlexibleArgumentParser
