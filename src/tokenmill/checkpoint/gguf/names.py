"""What the names of GGUF files say: which are shards of one model, and which a tag means."""

import re

_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.ASCII)


def shard_names(name: str) -> list[str]:
    """The names of all shards, given any of them. A file that is not split is its only shard."""
    shard = _SHARD.fullmatch(name)
    if shard is None or not 1 <= int(shard["number"]) <= int(shard["count"]):
        return [name]
    numbers = range(1, int(shard["count"]) + 1)
    return [f"{shard['stem']}-{number:05}-of-{shard['count']}.gguf" for number in numbers]
