"""`tokenmill run-batch`."""

import argparse
import asyncio
import logging
import sys
import tempfile
from pathlib import Path

from tqdm import tqdm

from tokenmill.api.async_llm import AsyncLLM
from tokenmill.batch.input import BatchInput
from tokenmill.batch.output import BatchOutput
from tokenmill.batch.run import answer_the_rest
from tokenmill.cli.server_flags import add_api_flags, filled
from tokenmill.config import AsyncEngineArgs
from tokenmill.config.flags import add_engine_flags, engine_args_from
from tokenmill.exceptions import TokenmillError
from tokenmill.server.service import Service
from tokenmill.server.settings import ServerSettings

logger = logging.getLogger(__name__)

_LOGGED_PROGRESS_SECONDS = 10  # Between updates of the bar, when it goes to a log.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flags, summary in {
        ("-i", "--input-file"): "the requests, one JSON object on each line",
        ("-o", "--output-file"): "the results; a file that a run left unfinished is resumed",
    }.items():
        parser.add_argument(*flags, type=Path, required=True, metavar="FILE", help=summary)
    add_api_flags(parser)
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    """Checks both files before the slow load of the model. A failed line is a result too."""
    logging.getLogger("tokenmill").setLevel(logging.INFO)
    engine_args, path = engine_args_from(args), args.output_file
    if path.exists() and not path.is_file():
        raise TokenmillError(f"The output must be a regular file, and {path} is not.")
    try:
        with tempfile.TemporaryFile(dir=path.parent) as spool:  # Not /tmp, which may be memory.
            requests = BatchInput(args.input_file, spool)
            if requests.num_repeated_ids:
                message = "Lines that repeat an earlier custom_id: %d. Each gets its own result."
                logger.warning(message, requests.num_repeated_ids)
            with BatchOutput.open(path, requests, engine_args.model_name) as output:
                if output.num_done:
                    logger.info("Resuming: %s already has %d results.", path, output.num_done)
                if output.num_done < len(requests):
                    _answer(engine_args, filled(ServerSettings, args), requests, output)
                output.finish()
    except OSError as error:
        raise TokenmillError(f"Cannot write {path}: {error.strerror}.") from error
    num_answered = output.num_done - output.num_failed
    logger.info("%s is complete: %d answered, %d failed.", path, num_answered, output.num_failed)
    if output.first_failure:
        logger.warning("The first failure: %r", output.first_failure.message)
    return 0


def _answer(
    engine_args: AsyncEngineArgs,
    settings: ServerSettings,
    requests: BatchInput,
    output: BatchOutput,
) -> None:
    llm = AsyncLLM.from_engine_args(engine_args)
    try:
        with tqdm(
            total=len(requests),
            initial=output.num_done,
            unit="request",
            dynamic_ncols=True,
            mininterval=0.1 if sys.stderr.isatty() else _LOGGED_PROGRESS_SECONDS,
        ) as bar:
            asyncio.run(answer_the_rest(Service(llm, settings), requests, output, bar.update))
    except BaseException:
        logger.info("Stopped with %d results. The same command resumes.", output.num_done)
        raise
    finally:
        llm.shutdown()
