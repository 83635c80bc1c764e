import os
from pathlib import Path

import pytest

from tests.kernels.programs import load, random_program
from tokenmill.runner import host


def test_only_the_nodes_of_usable_cores_count(tmp_path, monkeypatch):
    for cpu, node in enumerate([0, 0, 1, 2]):
        (tmp_path / f"cpu{cpu}" / f"node{node}").mkdir(parents=True)
    for usable, nodes in [({0, 1}, []), ({1, 3}, [0, 2])]:
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, usable=usable: usable)
        assert host.memory_nodes(tmp_path) == nodes


@pytest.mark.skipif(not os.path.exists("/proc/self/numa_maps"), reason="The kernel has no NUMA")
def test_a_models_memory_is_interleaved_over_them(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "memory_nodes", lambda: [0])
    runner = load(random_program(tmp_path, 0))
    assert "interleave:0" in Path("/proc/self/numa_maps").read_text()
    runner.close()
