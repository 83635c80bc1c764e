"""`tokenmill run-batch`."""

import argparse
import asyncio
import contextlib
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from tokenmill.api.async_llm import AsyncLLM
from tokenmill.batch.input import BatchInput
from tokenmill.batch.output import BatchOutput
from tokenmill.batch.resuming import check_answers
from tokenmill.batch.run import answer_the_rest
from tokenmill.cli import values
from tokenmill.cli.parser import add_config_flag, with_config
from tokenmill.cli.server_flags import NOT_THE_ENGINES, add_api_flags, filled, take_reasoning_parser
from tokenmill.cli.unused_flags import IN_RUN_BATCH
from tokenmill.config import AsyncEngineArgs
from tokenmill.config.flags import add_engine_flags, engine_args_from
from tokenmill.exceptions import TokenmillError
from tokenmill.server.model import ServedModel
from tokenmill.server.service import Service
from tokenmill.server.settings import ServerSettings
from tokenmill.utils.flag_parser import SWITCH

logger = logging.getLogger(__name__)

_LOGGED_PROGRESS_SECONDS = 10  # Between updates of the bar, when it goes to a log.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flags, summary in {
        ("-i", "--input-file"): "the requests, one JSON object on each line",
        ("-o", "--output-file"): "the results; a file that a run left unfinished is resumed",
    }.items():
        parser.add_argument(*flags, type=_local_path, metavar="FILE", help=summary)
    parser.add_argument(
        "--output-tmp-dir",
        type=Path,
        metavar="FOLDER",
        help="for a temporary copy of the input (default: the output's folder)",
    )
    parser.add_argument(
        "--max-inflight",
        type=values.positive_count,
        metavar="N",
        help="lines that are open at once (default: twice --max-num-seqs)",
    )
    parser.add_argument(
        "--keep-answers",
        help="resume an output though its model, settings or input were others",
        **SWITCH,
    )
    add_config_flag(parser)
    add_api_flags(parser)
    IN_RUN_BATCH.add_to(parser)
    add_engine_flags(parser, besides=NOT_THE_ENGINES)


def run(args: argparse.Namespace) -> int:
    """Checks both files before the slow load of the model. A refused line is a result too."""
    logging.getLogger("tokenmill").setLevel(logging.INFO)
    args = with_config(args, add_arguments)
    IN_RUN_BATCH.check(args)
    if args.input_file is None or args.output_file is None:
        raise TokenmillError("Name the input with -i and the output with -o.")
    take_reasoning_parser(args)
    engine_args, path = engine_args_from(args, besides=NOT_THE_ENGINES), args.output_file
    if path.exists() and not path.is_file():
        raise TokenmillError(f"The output must be a regular file, and {path} is not.")
    spool_folder = args.output_tmp_dir or path.parent  # Not /tmp, which may be memory.
    with _writing(spool_folder), tempfile.TemporaryFile(dir=spool_folder) as spool:
        requests = BatchInput(args.input_file, spool)
        if requests.num_repeated_ids:
            message = "Lines that repeat an earlier custom_id: %d. Each gets its own result."
            logger.warning(message, requests.num_repeated_ids)
        with _writing(path), BatchOutput.open(path, requests, bool(args.keep_answers)) as output:
            if output.num_done < len(requests) or not args.keep_answers:
                _answer(engine_args, args, requests, output)
            output.finish()
    if output.displaced:
        message = "%d answers are to requests that have left the input. They are now in %s."
        logger.info(message, len(output.displaced), output.displaced_path)
    if num_missing := len(requests) - output.num_done:
        raise TokenmillError(
            f"{path} lacks {num_missing} of {len(requests)} results, through no fault of their "
            "lines. The log above has the cause, and the same command tries them again."
        )
    num_answered = output.num_done - output.num_failed
    logger.info("%s is complete: %d answered, %d failed.", path, num_answered, output.num_failed)
    if output.first_failure:
        logger.warning("The first failure: %r", output.first_failure.message)
    return 0


def _local_path(text: str) -> Path:
    if text.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError("must be a local file, not a URL")
    return Path(text)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TokenmillError(f"Cannot write to {path}: {error.strerror}.") from error


def _answer(
    engine_args: AsyncEngineArgs,
    args: argparse.Namespace,
    requests: BatchInput,
    output: BatchOutput,
) -> None:
    # Lines run in any order and a run can be resumed, so none may depend on another's response.
    settings = filled(ServerSettings, args, response_store_bytes=0)
    llm = AsyncLLM.from_engine_args(engine_args)
    try:
        asyncio.run(
            _resume(Service([ServedModel(llm, settings)], settings), args, requests, output)
        )
    finally:
        llm.shutdown()


async def _resume(
    service: Service, args: argparse.Namespace, requests: BatchInput, output: BatchOutput
) -> None:
    if output.num_done:
        if not args.keep_answers:
            await check_answers(service, requests, output)
        logger.info("Resuming: %s already has %d results.", args.output_file, output.num_done)
    try:
        with tqdm(
            total=len(requests),
            initial=output.num_done,
            unit="request",
            dynamic_ncols=True,
            mininterval=0.1 if sys.stderr.isatty() else _LOGGED_PROGRESS_SECONDS,
        ) as bar:
            await answer_the_rest(service, requests, output, bar.update, args.max_inflight)
    except BaseException:
        logger.info("Stopped with %d results. The same command resumes.", output.num_done)
        raise
