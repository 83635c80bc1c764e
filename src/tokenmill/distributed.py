"""vLLM's import path for the call that scripts make between two engines."""

import gc


def cleanup_dist_env_and_memory(shutdown_ray: bool = False) -> None:
    """Frees the engines that only reference cycles keep alive. An engine here starts no Ray."""
    gc.collect()
