"""The environment variables by which vLLM's CPU backend is sized."""

import os
import re

from tokenmill.runner import host
from tokenmill.utils import checks

_KV_SPACE = "VLLM_CPU_KVCACHE_SPACE"
_CORES = "VLLM_CPU_OMP_THREADS_BIND"


def kv_cache_bytes() -> int | None:
    value = os.environ.get(_KV_SPACE, "").strip()
    if value and not re.fullmatch(r"\d{1,6}(\.\d+)?", value):
        checks.refuse(_KV_SPACE, "a number of GiB", value)
    return round(float(value or 0) * 2**30) or None


def listed_cores() -> str | None:
    """The cores listed for the first rank, as written."""
    value = os.environ.get(_CORES, "").split("|")[0].strip()
    return None if value in ("", "auto", "all", "nobind") else value


def bind_to_cores() -> None:
    """Confines this thread, and those it starts, to the listed cores."""
    value = listed_cores()
    if value is None:
        return
    cores: set[int] = set()
    for part in value.split(","):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip())
        if match is None:
            checks.refuse(_CORES, "a list of cores such as 0-15,32", value)
        cores.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    try:
        host.bind_to_cpus(cores)
    except OSError:
        checks.refuse(_CORES, "a list of cores that this process may use", value)
