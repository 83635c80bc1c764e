"""Describes signatures, flags, routes and metrics as plain data, to compare with a release's."""

import argparse
import contextlib
import inspect
from unittest import mock

from tokenmill import cli

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def parameters(function):
    """Each as "name" or "name=default", with "*" before those that are given by keyword only."""
    positional, by_keyword = [], []
    for each in inspect.signature(function).parameters.values():
        text = each.name if each.default is each.empty else f"{each.name}={each.default!r}"
        if each.kind is each.VAR_KEYWORD:
            by_keyword.append("**")
        elif each.kind is not each.VAR_POSITIONAL and each.name != "self":
            (positional if each.kind in _POSITIONAL else by_keyword).append(text)
    return [*positional, "*", *by_keyword]


def flags(command):
    """Each flag of `tokenmill COMMAND`, with "=default" if the parser has one."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        cli.main([*command.split(), "--help"])
    parser = print_help.call_args.args[0]
    return [
        flag if action.default in (None, argparse.SUPPRESS) else f"{flag}={action.default!r}"
        for flag, action in parser._option_string_actions.items()
    ]


def metrics(registry):
    """Each family's type, with the names of its labels."""
    return {
        family.name: " ".join([family.type, *sorted(family.samples[0].labels)])
        for family in registry.collect()
    }
