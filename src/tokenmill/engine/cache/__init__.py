"""The bookkeeping of the KV cache. The rest of the engine uses it through `manager`."""
