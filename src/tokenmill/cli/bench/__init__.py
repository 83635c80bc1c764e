"""`tokenmill bench` and its commands."""

import argparse

from tokenmill.cli.bench import latency, lifecycle, report, serve, throughput

_COMMANDS = {
    "serve": (serve, "Measure an OpenAI-compatible server under load"),
    "throughput": (throughput, "Measure the engine in process, on one large batch"),
    "latency": (latency, "Time a small batch in process, many times over"),
    "lifecycle": (lifecycle, "Check a server for mixed-up, changing or leaked requests"),
    "report": (report, "Compare saved results on one HTML page"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="benchmark", required=True, metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=f"{summary}."))


def run(args: argparse.Namespace) -> int:
    module, _ = _COMMANDS[args.benchmark]
    status: int = module.run(args)
    return status
