"""`tokenmill bench lifecycle`."""

import argparse
import asyncio

from tokenmill.bench.client import Target, connect
from tokenmill.bench.lifecycle.findings import Check, Finding, Verdict, finding_lines, unobserved
from tokenmill.bench.lifecycle.inspection import InspectionOptions, inspect_server
from tokenmill.cli import values
from tokenmill.cli.bench.target_flags import add_target_flags, target_from

_FAILED, _OUT_OF_TIME = 1, 3
_num_drops = values.number(int, "a whole number from 1 to 500", lambda n: 1 <= n <= 500)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_flags(parser, request_timeout=120)
    add = parser.add_argument_group("checks").add_argument
    add("--seed", type=values.seed, default=0, help="for prompts and drops (default: 0)")
    add("--num-drops", type=_num_drops, default=12, metavar="N", help="default: %(default)s")
    add(
        "--settle-time-sec",
        type=values.positive,
        default=10,
        metavar="S",
        help="how long the server may take to go idle after the drops (default: %(default)s)",
    )
    add(
        "--time-limit-sec",
        type=values.positive,
        default=600,
        metavar="S",
        help="for all checks together (default: %(default)s)",
    )
    parser.add_argument("--disable-tqdm", action="store_true", help="show no progress bar")


def run(args: argparse.Namespace) -> int:
    target = target_from(args)
    findings = asyncio.run(_inspect(target, args))
    cut_off = dict.fromkeys(Check, unobserved("cut off by --time-limit-sec"))
    print(*finding_lines(cut_off | findings, target.url), sep="\n")
    if any(finding.verdict is Verdict.FAILED for finding in findings.values()):
        return _FAILED
    return _OUT_OF_TIME if len(findings) < len(Check) else 0


async def _inspect(target: Target, args: argparse.Namespace) -> dict[Check, Finding]:
    options = InspectionOptions(
        seed=args.seed,
        num_drops=args.num_drops,
        settle_time=args.settle_time_sec,
        time_limit=args.time_limit_sec,
        show_progress=not args.disable_tqdm,
    )
    async with connect(target) as client:
        model = await client.find_model(args.model, args.ready_check_timeout_sec)
        return await inspect_server(client, model.id, options)
