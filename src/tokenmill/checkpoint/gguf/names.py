"""What the names of GGUF files say: which are shards of one model, and which a tag means."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from tokenmill.checkpoint.messages import quoted
from tokenmill.exceptions import ModelLoadError

# With no tag, the first of these that exists. llama.cpp starts with the same two.
_DEFAULT_TAGS = (
    *("Q4_K_M", "Q4_0", "Q4_K_XL", "Q4_K_S", "IQ4_XS", "IQ4_NL", "MXFP4"),
    *("Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16"),
)
_MAX_LISTED_CHARACTERS = 450

_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.ASCII)
_TAG = re.compile(r"(?<![a-z\d])(UD-)?([IT]?Q\d\w*|B?FP?(16|32)|(MX|NV)FP4\w*)(?=[./-])", re.I)
_UNSUPPORTED_TAG = re.compile(r"Q4_0_\d_\d|IQ\d_(K|BN)|\w+_R\d+$")  # Retired, or ik_llama.cpp's.
_DRAFTER = re.compile(r"(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_ASSISTANT = re.compile(r"(?<![a-z\d])(mtp|assistant)(?![a-z\d])", re.IGNORECASE)
_WORD = re.compile(r"[^\W_]+")
_BITS = re.compile(r"\d+")


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def shard_names(name: str) -> list[str]:
    """The names of all shards, given any of them. A file that is not split is its only shard."""
    shard = _SHARD.fullmatch(name)
    if shard is None or not 1 <= int(shard["number"]) <= int(shard["count"]):
        return [name]
    numbers = range(1, int(shard["count"]) + 1)
    return [f"{shard['stem']}-{number:05}-of-{shard['count']}.gguf" for number in numbers]


def is_projector(name: str) -> bool:
    return is_gguf_name(name) and "mmproj" in name.rpartition("/")[2].lower() and _is_shown(name)


def has_tag(name: str) -> bool:
    return bool(_TAG.search(name))


def stem_of(name: str) -> str:
    """What the files of one model share, whatever their type. A projector's name may lack it."""
    base = name.rpartition("/")[2]
    base = f"{shard['stem']}.gguf" if (shard := _SHARD.fullmatch(base)) else base
    words = _WORD.findall(_TAG.sub("", base).lower())
    return "".join(word for word in words if word not in ("mmproj", "model", "gguf"))


class GGUFNames:
    """The GGUF models among the files of a folder or a repository, each by its first shard."""

    def __init__(self, place: str, files: Collection[str]) -> None:
        self._place = place
        self._projectors = sorted(filter(is_projector, files))
        self._all = sorted({shard_names(name)[0] for name in files if _is_model(name)})
        # If there is nothing else, the prefix may be part of a model's own name.
        self._models = [name for name in self._all if not is_drafter(name)] or self._all

    def __bool__(self) -> bool:
        return bool(self._models)

    def matching(self, tag: str) -> list[str]:
        """A tag is a whole part of the name, in any case: F16 is not found in BF16.

        It may also be the name itself.
        """
        if (first := shard_names(tag)[0]) in self._all:
            return [first]
        if "/" in tag:
            return []
        pattern = re.compile(rf"(?<![a-z\d]){re.escape(tag)}(?=[./-])", re.IGNORECASE)
        return [name for name in self._models if pattern.search(name)]

    def choose(self, tag: str | None) -> str:
        if not self._models:
            raise ModelLoadError(f"{self._place} has no GGUF model.")
        if tag is None:
            found = next(filter(None, map(self.matching, _DEFAULT_TAGS)), self._models)
        elif not (found := self.matching(tag)):
            raise ModelLoadError(
                f"{self._place} has no GGUF file for {quoted(tag)}. "
                f"It has {_listed(_tags(self._models))}."
            )
        # Variants add words to the plain file's name, as model-UD-Q4_K_M does to model-Q4_K_M.
        words = {name: set(_WORD.findall(name.lower())) for name in found}
        plainest = min(found, key=len)
        if not all(words[plainest] <= others for others in words.values()):
            raise ModelLoadError(
                f"{self._place} has several GGUF files that fit: {_listed(found)}. "
                f"Name one, as {self._place}/FILE."
            )
        return plainest

    def has_one_model(self) -> bool:
        return len(set(map(stem_of, self._models))) <= 1

    def projectors(self, model: str) -> list[str]:
        """Those in the model's folder or above, with the best first, unless named for another.

        After the name, the order is llama.cpp's: the nearest folder, the tag, the nearest bits.
        """
        stem = stem_of(model)
        others = set(map(stem_of, self._models)) - {stem, ""}

        def distance(name: str) -> tuple[int, ...]:
            is_other_tag, bits = _tag_of(name) != _tag_of(model), abs(_bits(name) - _bits(model))
            return stem_of(name) != stem, -name.count("/"), is_other_tag, bits

        near = (it for it in self._projectors if model.startswith(it[: it.rfind("/") + 1]))
        return sorted((name for name in near if stem_of(name) not in others), key=distance)

    def assistants(self, model: str, by_prefix: bool) -> list[str]:
        """The files whose names say that they may draft for the model, with the best first.

        `by_prefix` takes only llama.cpp's own form, which starts with "mtp-".
        """

        def is_marked(name: str) -> bool:
            base = name.rpartition("/")[2]
            return bool(base.lower().startswith("mtp-") if by_prefix else _ASSISTANT.search(base))

        def stem(name: str) -> str:
            return stem_of(_ASSISTANT.sub("", name))

        def distance(name: str) -> tuple[int, ...]:
            return -shared(name), name.count("/"), abs(_bits(name) - _bits(model))

        def shared(name: str) -> int:
            shorter, longer = sorted((stem(name), stem(model)), key=len)
            return len(shorter) if longer.startswith(shorter) else 0

        marked = [name for name in self._all if name != model and is_marked(name)]
        is_alone = len({stem(name) for name in self._all if name not in marked}) <= 1
        return sorted((name for name in marked if is_alone or shared(name)), key=distance)

    def only_drafts(self, name: str) -> bool:
        return (first := shard_names(name)[0]) in self._all and first not in self._models

    def sizes_by_tag(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The bytes of the model that each tag would choose, of the tags that can run."""
        totals = {}
        for tag in _tags(self._models):
            if not _UNSUPPORTED_TAG.match(tag) and tag.isprintable():
                with suppress(ModelLoadError):
                    totals[tag] = sum(sizes.get(name, 0) for name in shard_names(self.choose(tag)))
        return totals

    def refuse_unsupported(self, name: str) -> None:
        """Spares the download of a file whose name shows that it would be refused."""
        if not _UNSUPPORTED_TAG.match(tag := _tag_of(name)):
            return
        usable = [other for other in _tags(self._models) if not _UNSUPPORTED_TAG.match(other)]
        advice = f"its {_listed(usable)}" if usable else "a Q4_K_M or Q8_0 file of the model"
        raise ModelLoadError(
            f"tokenmill does not run {tag} files such as {quoted(name)} of {self._place}. "
            f"Use {advice}."
        )


def _is_model(name: str) -> bool:
    """A vision tower and an importance matrix are GGUF files too."""
    base = name.rpartition("/")[2].lower()
    is_imatrix = "imatrix" in base and not _TAG.search(name)
    return is_gguf_name(name) and _is_shown(name) and not ("mmproj" in base or is_imatrix)


def _is_shown(name: str) -> bool:
    return all(part and not part.startswith(".") for part in name.split("/"))  # Nor "..".


def _bits(name: str) -> int:
    bits = _BITS.search(_tag_of(name)) if has_tag(name) else None
    return int(bits[0][:2]) if bits else 16


def is_drafter(name: str) -> bool:
    """Layers that only propose tokens for the model beside them."""
    return bool(_DRAFTER.match(name.rpartition("/")[2]))


def _tag_of(name: str) -> str:
    """The tag in a file's name, or the name if it has none."""
    tags = [match[0].upper() for match in _TAG.finditer(name)]
    return tags[-1] if tags else name


def _tags(names: list[str]) -> list[str]:
    return sorted(set(map(_tag_of, names)))


def _listed(names: list[str]) -> str:
    text = ", ".join(name if name.isprintable() else quoted(name) for name in names)
    return text if len(text) <= _MAX_LISTED_CHARACTERS else text[:_MAX_LISTED_CHARACTERS] + "..."
