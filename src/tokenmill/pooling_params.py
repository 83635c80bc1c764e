"""Scripts often import `PoolingParams` and never use it. Making one is refused."""

from tokenmill.exceptions import UnsupportedError


class PoolingParams:
    def __init__(self, *args: object, **kwargs: object) -> None:
        raise UnsupportedError("Pooling is not supported: tokenmill generates text.")
