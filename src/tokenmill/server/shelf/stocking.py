"""From the options of a server's models to its shelf."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tokenmill.api.heap import trim_soon
from tokenmill.checkpoint.adapter import read_adapter
from tokenmill.checkpoint.repository import offline
from tokenmill.checkpoint.source import ModelSource
from tokenmill.config import AsyncEngineArgs
from tokenmill.exceptions import ModelLoadError
from tokenmill.loading.allotment import Allotment, allot, allot_together
from tokenmill.loading.budget import WORKING_BYTES, memory_budget, size_text
from tokenmill.loading.catalog import Catalog, Entry
from tokenmill.loading.plan import Plan, download, naming_model, plan
from tokenmill.runner.formats import can_quantize
from tokenmill.server.loading import ModelOptions, load_models
from tokenmill.server.model import ServedModel
from tokenmill.server.shelf.keeper import Keeper
from tokenmill.server.shelf.shelf import Downloaded, Shelf
from tokenmill.server.shelf.slot import Adapter, Slot

logger = logging.getLogger(__name__)

_REQUESTS_SHARE = 16  # Open requests get the budget divided by this.
_MEDIA_SHARE = 32  # Each store of pictures or sounds gets the room divided by this.
_LEAST_FOR_REQUESTS = 32 << 20
_PROCESS_BYTES = WORKING_BYTES // 2  # The interpreter and its libraries.


@dataclass(frozen=True, kw_only=True)
class Stock:
    """What a server offers, and in how much memory."""

    models: Sequence[ModelOptions] = ()
    downloaded: ModelOptions | None = None  # The options of every model in the catalog.
    max_memory: int | None = None  # None: what is available at the start.

    @property
    def all_options(self) -> list[ModelOptions]:
        """The first has the options of the process."""
        return [*self.models, *([self.downloaded] if self.downloaded else [])]

    def __str__(self) -> str:
        names = [model.args.model_name for model in self.models]
        return ", ".join([*names, *(["the downloaded models"] if self.downloaded else [])])


def from_ollamas_store(options: ModelOptions) -> ModelOptions:
    """The same, unless its model is named as in that store."""
    args = options.args
    if (entry := Catalog(args.download_dir).find_ollamas(args.model)) is None:
        return options
    if entry.refusal:
        raise ModelLoadError(entry.refusal)
    own = entry.engine_options()
    own["served_model_name"] = args.served_model_name or list(
        dict.fromkeys([args.model, entry.name])
    )
    own["mmproj"] = None if args.no_mmproj else args.mmproj or own.get("mmproj")
    return options._replace(args=dataclasses.replace(args, **own), entry=entry)


def open_shelf(stock: Stock, log_prefix: str = "") -> Shelf:
    """Loads the models that stay, and downloads and checks those that were named and do not."""
    staying = [each for each in stock.models if each.keep_alive is None]
    has_others = len(staying) < len(stock.all_options)
    room, for_requests, plans, media = 0, None, None, None
    if has_others or stock.max_memory:
        room, for_requests = _divide_budget(stock)
        media = room // _MEDIA_SHARE
        plans = [_plan_named(each).with_media_bounds(media) for each in staying]
        allotments = allot_together(plans, room, leaves_half=has_others)
        room -= sum(each.num_bytes for each in allotments)
        plans = [each.plan for each in allotments]
    on_demand = iter([_on_demand(it, room) for it in stock.models if it.keep_alive is not None])
    models = load_models(staying, log_prefix, plans) if staying else []
    # With one model there is nothing to keep up, and a new process is the surest repair.
    is_alone = len(stock.all_options) == 1
    loaded = (Slot.staying(it, None if is_alone else _planner_of(it, media)) for it in models)
    given = [next(loaded if each.keep_alive is None else on_demand) for each in stock.models]
    downloaded = None
    if options := stock.downloaded:
        catalog = Catalog(options.args.download_dir)
        downloaded = Downloaded(catalog, partial(_of, options, room), options.args)
    shelf = Shelf(given, Keeper(room, log_prefix), downloaded, for_requests)
    if has_others:
        count = sum(not slot.stays for slot in shelf.slots)
        logger.info("%sOn demand: %d models, in %s.", log_prefix, count, size_text(room))
        trim_soon()
    return shelf


def _divide_budget(stock: Stock) -> tuple[int, int]:
    """Between the models and the open requests."""
    args = stock.all_options[0].args
    budget = stock.max_memory or int(memory_budget().available * args.gpu_memory_utilization)
    usual = max(_LEAST_FOR_REQUESTS, budget // _REQUESTS_SHARE)
    for_requests = int(args.max_open_request_bytes or usual)
    if (room := budget - for_requests - _PROCESS_BYTES) <= 0:
        raise ModelLoadError(
            f"The server may use {size_text(budget)} of memory, but it needs "
            f"{size_text(budget - room)} for itself and its requests. Raise --max-memory."
        )
    return room, for_requests


def _allot(planned: Plan, room: int) -> Allotment:
    vision = planned.vision
    planned = planned.with_media_bounds(room // _MEDIA_SHARE)
    if not isinstance(vision, str) and vision.projector and not vision.projector.is_here:
        planned = planned.with_options(later_bytes=0)  # No request may download it.
    return allot(planned, room)


def _plan_named(options: ModelOptions) -> Plan:
    with naming_model(options.args, is_one_of_several=True):
        return plan(options.args)


def _on_demand(options: ModelOptions, room: int) -> Slot:
    args, first = options.args, _plan_named(options)
    with naming_model(args, is_one_of_several=True):
        if first.is_preview:
            _allot(first, room)  # Refuses what is too large.
            first = download(first)
        if first.draft and first.draft.is_preview:
            download(first.draft)
        if not isinstance(first.vision, str):
            with contextlib.suppress(ModelLoadError):  # A request with an image will say why.
                first.vision.open()
        adapters = {name: _fetched(args, name, path) for name, path in args.named_adapters}
        tokenizer = first.load_tokenizer if first.config.kind == "generator" else None
        fills_in = bool(tokenizer and tokenizer().infill_tokens)

    def plan_again() -> Allotment:
        with offline():
            return _allot(plan(args), room)

    return Slot(
        usual_keep_alive=options.keep_alive,
        names=args.model_names,
        args=args,
        settings=options.settings,
        kind=first.config.kind,
        context=plan_again().context,
        entry=options.entry,
        adapters=adapters,
        fills_in=fills_in,
        plan=plan_again,
    )


def _fetched(args: AsyncEngineArgs, name: str, path: str) -> Adapter:
    source = ModelSource(path, None, args.download_dir, args.hf_token, prefer="settings")
    return Adapter(name, path, read_adapter(source).digest)


def _planner_of(model: ServedModel, media: int | None) -> Callable[[], Allotment]:
    """For a model that stays, should its engine fail. It gets the cache and head that it had."""
    args, info, context = model.llm.args, model.llm.info, model.llm.model_config.max_model_len

    def plan_again() -> Allotment:
        with offline():
            again = plan(args) if info.has_draft_head else plan(args).without_head()
            again = again.with_options(
                num_blocks=info.num_blocks or None, max_model_len=context, shrink_context=False
            )
            again = again if media is None else again.with_media_bounds(media)
        return Allotment(again, info.weight_bytes + info.num_blocks * info.block_bytes, context)

    return plan_again


def _of(options: ModelOptions, room: int, entry: Entry) -> Slot:
    """The flags are for models of every kind, so each takes those that can apply to it."""
    assert entry.kind is not None
    args: AsyncEngineArgs = dataclasses.replace(options.args, **entry.engine_options())
    if entry.kind == "transcriber":
        args.enable_lora = args.max_model_len = None
    longest, args.max_model_len = int(args.max_model_len or 0), None
    if longest and entry.kind == "generator":
        args.max_model_len = min(longest, entry.context)

    def plan_entry() -> Allotment:
        with offline(skips_folders=True):
            usual = plan(args)
            if usual.options.quantization and not can_quantize(usual.program):
                logger.warning(
                    "%s runs without --quantization %s, since it is already quantised.",
                    entry.name,
                    args.quantization,
                )
                usual = plan(dataclasses.replace(args, quantization=None))
            if 0 < longest < usual.options.max_model_len:
                usual = plan(dataclasses.replace(usual.args, max_model_len=longest))
        return _allot(usual, room)

    return Slot(
        usual_keep_alive=options.keep_alive,
        names=[entry.name],
        args=args,
        settings=options.settings,
        kind=entry.kind,
        entry=entry,
        plan=plan_entry,
    )
