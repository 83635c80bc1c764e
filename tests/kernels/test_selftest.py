"""The kernels without Python: under the sanitisers, and for Arm under emulation."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from tokenmill import _native
from tokenmill.checkpoint.tensors import FLOAT_TYPES, GGUF_TYPES
from tokenmill.runner.formats import NARROWED

ROOT = Path(__file__).parents[2]
FORMATS = {*FLOAT_TYPES, "INT16", "INT15", "INT8", "INT8N", "INT6", "INT5", "INT4", *GGUF_TYPES}
FORMATS |= {f"{name}N" for name in NARROWED}


def require_tools(*names):
    if missing := [name for name in names if not shutil.which(name)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Needs {', '.join(missing)}.")


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def digests(folder, *definitions, launcher=(), only=()):
    """Builds and runs the self-test. Gives each target's digest for each format."""
    run("cmake", "-S", ROOT, "-B", folder, "-DTOKENMILL_SELFTEST=ON", *definitions)
    run("cmake", "--build", folder, "--parallel", min(os.cpu_count(), 8))
    found = {}
    for line in run(*launcher, folder / "selftest", folder / "weights", *only).splitlines():
        target, format, digest, *_ = line.split()
        found.setdefault(target, {})[format] = digest
    print("Targets exercised:", *found)
    return found


@pytest.fixture(scope="module")
def sanitised(tmp_path_factory):
    require_tools("cmake", "c++")
    flags = "-Og -DTOKENMILL_SANITISED -fsanitize=address,undefined -fno-sanitize-recover=all"
    return digests(tmp_path_factory.mktemp("sanitised"), f"-DCMAKE_CXX_FLAGS={flags}")


def test_every_target_is_clean_under_the_sanitisers_and_gives_the_same_bits(sanitised):
    assert sanitised["portable"].keys() == {*FORMATS, "tower"}
    assert sanitised == dict.fromkeys(_native.targets(), sanitised["portable"])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="NEON is tested natively on Arm")
def test_neon_gives_the_same_bits_under_emulation(sanitised, tmp_path):
    require_tools("aarch64-linux-gnu-g++", "qemu-aarch64")
    emulated = digests(
        tmp_path,
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
        launcher=("qemu-aarch64", "-cpu", "neoverse-n1"),
        only=["neon"],
    )
    assert emulated == {"neon": sanitised["portable"]}
