"""Downloads all that a later load needs, and nothing else."""

import contextlib

from tokenmill.checkpoint.hub import Progress as Progress
from tokenmill.checkpoint.hub import Report, watching
from tokenmill.checkpoint.preview import headers_first
from tokenmill.checkpoint.repository import on_the_hub, repository_of
from tokenmill.config import EngineArgs
from tokenmill.exceptions import ModelLoadError
from tokenmill.loading.assistants import find_assistant
from tokenmill.loading.budget import size_text
from tokenmill.loading.facts import forms_of
from tokenmill.loading.plan import Plan, download, plan
from tokenmill.loading.vision_plan import VisionPlan
from tokenmill.runner import host


def is_hub_name(name: str) -> bool:
    return repository_of(name) is not None


def pull(args: EngineArgs, report: Report = lambda _: None, *, any_size: bool = False) -> list[str]:
    """Returns the files that it fetched. An exception from `report` cancels it.

    What cannot run is refused by its headers. With `any_size`, it may be for a larger machine.
    """
    if not is_hub_name(args.model):
        raise ModelLoadError(
            f"{args.model!r} is not a Hugging Face name like 'owner/model' or 'owner/model:Q4_K_M'."
        )
    fetched: dict[str, None] = {}

    def note(progress: Progress) -> None:
        fetched[progress.file] = None
        report(progress)

    with watching(note), headers_first(), on_the_hub():
        planned = plan(args)
        if planned.is_preview:
            if not any_size:
                _require_room(planned)
            planned = download(planned)
        if isinstance(planned.vision, VisionPlan):
            planned.vision.open()  # A load would leave a projector until the first picture.
        if planned.args.wants_head and not planned.program.draft_head:
            with contextlib.suppress(ModelLoadError):  # The plan has said why it has none.
                find_assistant(args, planned.source, planned.model, planned.program, pulls=True)
    return list(fetched)


def _require_room(planned: Plan) -> None:
    """Memory that is in use now may be free by the time of the load, so all of it counts."""
    total, forms = host.total_memory(), forms_of(planned)
    own = min((form for form in forms if not form.tag), key=lambda form: form.least_bytes)
    if own.least_bytes <= total:
        return
    fitting = [form.tag for form in forms if form.tag and form.least_bytes <= total]
    advice = f"Its {' or '.join(fitting[:3])} file would fit. " if fitting else ""
    raise ModelLoadError(
        f"{planned.args.model} needs at least {size_text(own.least_bytes)} of memory, but "
        f"this machine has {size_text(total)}. {advice}To download it for another machine, use "
        "`tokenmill pull --any-size`."
    )
