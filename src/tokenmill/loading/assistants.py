"""Finds the assistant that drafts for a Gemma 4.

One that nobody asked for is downloaded only with its model, so a cached model never waits for the
Hub on its account.
"""

import contextlib
import copy
import logging

from tokenmill.checkpoint.source import ModelSource
from tokenmill.config import EngineArgs
from tokenmill.exceptions import ModelLoadError
from tokenmill.models.assistant import Assistant, is_assistant
from tokenmill.models.families.gemma4 import Gemma4
from tokenmill.models.model import Model
from tokenmill.models.ops import DraftHead, Program

logger = logging.getLogger(__name__)


def with_method(args: EngineArgs) -> EngineArgs:
    """As in vLLM, an assistant that is named with no method is a head, and no draft model."""
    if args.draft_model is None or not _is_assistant(_named(args, args.draft_model)):
        return args
    args = copy.copy(args)
    args.speculative_config = {**(args.speculative_config or {}), "method": "mtp"}
    return args


def find_assistant(
    args: EngineArgs, source: ModelSource, model: Model, program: Program, pulls: bool = False
) -> DraftHead | None:
    """Raises ModelLoadError for one that does not match. A preview gets only its headers."""
    if (found := _source(args, source, model, pulls)) is None:
        return None
    if source.is_preview:
        with found.preview(0) as headers:
            if headers:
                return _record(args, headers, program)
    return _record(args, found, program)


def download_bytes(args: EngineArgs, source: ModelSource, model: Model) -> int:
    """Of the assistant that would be downloaded with the model, if there is one."""
    found = _source(args, source, model, pulls=True)
    return found.download_bytes() if found else 0


def _source(args: EngineArgs, source: ModelSource, model: Model, pulls: bool) -> ModelSource | None:
    is_gemma = isinstance(model.definition, Gemma4) and not model.head
    if args.head_model:
        if not is_gemma:
            raise _refusal(args, args.head_model, "only a Gemma 4 takes its head from other files")
        return _named(args, args.head_model)
    if not is_gemma:
        return None
    is_downloading = pulls or source.is_preview or source.is_fresh
    try:
        return source.assistant(may_download=is_downloading or args.asks_for_head)
    except ModelLoadError as error:
        if args.asks_for_head:
            raise
        advice = f"`tokenmill pull {args.model}` downloads it."
        logger.info("%s has no assistant here. %s", args.model, error if is_downloading else advice)
        return None


def _named(args: EngineArgs, name: str) -> ModelSource:
    revision = (args.speculative_config or {}).get("revision")
    return ModelSource(name, revision, args.download_dir, args.hf_token)


def _is_assistant(source: ModelSource) -> bool:
    with contextlib.suppress(ModelLoadError):  # Its plan as a draft model will say what is wrong.
        with source.preview(0) as headers:
            if headers:
                return is_assistant(headers)
        return is_assistant(source)
    return False


def _record(args: EngineArgs, source: ModelSource, program: Program) -> DraftHead:
    try:
        return Assistant.of(source).record(program)
    except ModelLoadError:
        raise
    except ValueError as error:
        raise _refusal(args, source.name, str(error)) from error


def _refusal(args: EngineArgs, name: str, reason: str) -> ModelLoadError:
    return ModelLoadError(f"{name} cannot draft for {args.model}: {reason}.")
