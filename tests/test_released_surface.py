"""A program written against the release keeps working.

released_surface.json lists what the release's docs show, and no more, with the release's defaults.
"""

import importlib
import inspect
import json
import operator
import pkgutil
import types
from pathlib import Path

import pytest
from starlette.routing import Match

from tests.support import surface
from tokenmill import AsyncEngineArgs, AsyncLLM
from tokenmill.server.app import build_app
from tokenmill.server.model import ServedModel
from tokenmill.server.service import Service
from tokenmill.server.settings import ServerSettings

RELEASED = json.loads(Path(__file__).with_name("released_surface.json").read_text())


def breaks(released, function):
    """The released parameters that a call can no longer pass as it did, and new required ones."""
    if released is None:  # An attribute.
        return []
    old, new = released.split(", "), surface.parameters(function)
    num_positional = old.index("*")
    moved = [was for was, now in zip(old[:num_positional], new, strict=False) if was != now]
    lost = [each for each in old if each not in new and each != "**"]
    required = [each for each in new if each not in old and "=" not in each and each != "**"]
    return sorted({*moved, *lost, *required})


@pytest.fixture
def engine(tiny_loaded):
    llm = AsyncLLM(AsyncEngineArgs(tiny_loaded.config.model), tiny_loaded)
    yield llm
    llm.shutdown()


def test_import_paths():
    for module, names in RELEASED["imports"].items():
        found = importlib.import_module(module)
        assert [name for name in names.split() if not hasattr(found, name)] == [], module


def test_results_keep_their_fields():
    for path, names in RELEASED["fields"].items():
        kind = pkgutil.resolve_name(path)
        now = {*dir(kind), *inspect.signature(kind).parameters}
        assert [name for name in names.split() if name not in now] == [], path


def test_arguments_keep_their_names_order_and_defaults(engine):
    members = types.SimpleNamespace(tokenizer=engine.get_tokenizer(), **vars(engine))
    broken = {
        path: breaks(released, pkgutil.resolve_name(path))
        for path, released in RELEASED["signatures"].items()
    } | {
        path: breaks(released, operator.attrgetter(path)(members))
        for path, released in RELEASED["engine_members"].items()
    }
    assert {path: names for path, names in broken.items() if names} == {}


def test_the_comparison_of_arguments_finds_each_kind_of_break():
    released = "a, b=1, *, c=2"
    assert breaks(released, lambda a, b=1, d=0, *, e=0, c=2: None) == []
    assert breaks(released, lambda a, d=0, b=1, *, c=2: None) == ["b=1"]
    assert breaks(released, lambda a, *, b=1, c=2: None) == ["b=1"]
    assert breaks(released, lambda a, b=1, *, c=3, d: None) == ["c=2", "d"]


def test_flags_and_their_defaults():
    for commands, released in RELEASED["flags"].items():
        for command in commands.split(", "):
            now = surface.flags(command)
            known = {*now, *(flag.partition("=")[0] for flag in now)}
            assert [flag for flag in released.split("; ") if flag not in known] == [], command


def test_routes(engine):
    app = build_app(engine, ServerSettings(enable_tokenizer_info_endpoint=True, dev_mode=True))

    def is_served(route):
        method, path = route.split()
        scope = {"type": "http", "method": method, "path": path}
        return any(each.matches(scope)[0] is Match.FULL for each in app.routes)

    assert [route for route in RELEASED["routes"] if not is_served(route)] == []
    assert not is_served("GET /absent")


def test_metrics(engine):
    settings = ServerSettings()
    now = surface.metrics(Service([ServedModel(engine, settings)], settings).metrics)
    assert {name: now.get(name) for name in RELEASED["metrics"]} == RELEASED["metrics"]
