"""What a model is and how much memory it needs, without a download of its weights."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tokenmill.checkpoint.gguf.names import is_gguf_name
from tokenmill.checkpoint.hub import Progress, watching
from tokenmill.checkpoint.preview import headers_first
from tokenmill.checkpoint.repository import offline
from tokenmill.config import EngineArgs
from tokenmill.exceptions import ModelLoadError
from tokenmill.loading import assistants
from tokenmill.loading.allotment import whole_need
from tokenmill.loading.catalog import Catalog, Entry
from tokenmill.loading.fit import most_packed_bytes
from tokenmill.loading.model import Kind
from tokenmill.loading.plan import Plan, plan
from tokenmill.runner.formats import can_quantize, is_imported


class Form(NamedTuple):
    """One way to run a model. The sizes are of memory."""

    name: str
    weight_bytes: int
    least_bytes: int  # All that it holds, with the shortest context that it starts with.
    whole_bytes: int  # With one sequence of its whole context.
    tag: str | None = None  # Of another GGUF file. Its sizes are then upper bounds.


@dataclass(frozen=True, kw_only=True)
class Facts:
    kind: Kind
    architecture: str
    num_parameters: int
    context: int
    sees: bool
    entry: Entry | None  # If it is in the catalog.
    download_bytes: int | None  # None if its weights are on this machine.
    forms: list[Form]


def facts_of(args: EngineArgs) -> Facts:
    """Refuses a model that cannot run. It adds nothing to the cache."""
    entry = None if args.revision else Catalog(args.download_dir).find(args.model)
    if entry and entry.refusal and entry.ollama is None and entry.repository is None:
        raise ModelLoadError(entry.refusal)
    with contextlib.ExitStack() as held:
        if entry and (entry.ollama or not entry.refusal):
            held.enter_context(offline(skips_folders=True))
            planned = plan(replace(args, **entry.engine_options()))
        else:
            entry, scratch = None, held.enter_context(TemporaryDirectory(prefix="tokenmill-"))
            held.enter_context(_no_weights(args.model))
            planned = plan(replace(args, download_dir=scratch))
        tensors = planned.model.open_checkpoint().tensors.values()
        return Facts(
            kind=planned.config.kind,
            architecture=planned.model.definition.architecture,
            num_parameters=sum(math.prod(tensor.shape) for tensor in tensors),
            context=planned.options.max_model_len,
            sees=not isinstance(planned.vision, str),
            entry=entry,
            download_bytes=_download_bytes(planned) if planned.is_preview else None,
            forms=forms_of(planned),
        )


def forms_of(planned: Plan) -> list[Form]:
    """The first is the one that runs with no flag. None needs an optional head."""
    planned = planned.least()

    def form(name: str, **options: object) -> Form:
        changed = planned.with_options(**options)
        need, weights = whole_need(changed), changed.memory_need().weights
        if planned.model.speech:  # Its program is only the decoder.
            weights = sum(map(math.prod, _shapes(planned))) * 2
        least, whole = need.weights + need.least_cache, need.weights + need.context_cache
        return Form(name, weights, least, whole)

    forms = [own := form("default")]
    if can_quantize(planned.program) and not planned.model.speech:
        half = own if is_imported(planned.program) else form("--dtype half", dtype="half")
        if half.weight_bytes < own.weight_bytes * 0.9:
            forms.append(half)
        forms += (form(f"--quantization {name}", quantization=name) for name in ("int8", "int4"))
    with contextlib.suppress(ModelLoadError):  # Only the Hub knows of the other files.
        for tag, size in sorted(planned.source.gguf_sizes().items(), key=lambda item: -item[1]):
            weights = most_packed_bytes(tag, size)
            more = weights - own.weight_bytes
            forms.append(
                Form(f":{tag}", weights, own.least_bytes + more, own.whole_bytes + more, tag)
            )
    return forms


def _download_bytes(planned: Plan) -> int:
    size = planned.source.download_bytes()
    if planned.program.draft_head:
        size += assistants.download_bytes(planned.args, planned.source, planned.model)
    return size


def _shapes(planned: Plan) -> Iterator[tuple[int, ...]]:
    return (tensor.shape for tensor in planned.model.open_checkpoint().tensors.values())


@contextlib.contextmanager
def _no_weights(name: str) -> Iterator[None]:
    def check(progress: Progress) -> None:
        # A folder's safetensors are a small layer of sentence-transformers.
        file = progress.file
        if is_gguf_name(file) or (file.endswith(".safetensors") and "/" not in file):
            raise ModelLoadError(
                f"The Hub will not send the header of {file} alone, so {name} can be described "
                "only after `tokenmill pull`."
            )

    with watching(check), headers_first():
        yield
