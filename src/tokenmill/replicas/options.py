from dataclasses import dataclass

from tokenmill.server.serve import Hosting


@dataclass(frozen=True, kw_only=True)
class Fleet:
    """Each field has the `tokenmill serve` flag of the same name."""

    replicas: int
    ray_address: str | None = None
    prefix_affinity: bool = True
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    root_path: str = ""
    disable_uvicorn_access_log: bool = False
    shutdown_timeout: float = Hosting.shutdown_timeout
