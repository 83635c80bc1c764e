"""Limits, read from copies of /proc and /sys as different hosts lay them out."""

import os

import pytest

from tokenmill.runner.host import available_memory, usable_cores

GIB = 2**30
MACHINE = {
    "proc/meminfo": f"MemTotal: {128 * 2**20} kB\nMemAvailable: {100 * 2**20} kB\nHugePages: 0",
    **{
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}"
        for cpu in range(16)
    },
}
V2 = {
    "proc/self/cgroup": "0::/pod/app",
    "proc/self/mountinfo": "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
    "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate",
}
# Docker without a cgroup namespace: the container's own group is mounted as the top.
V1 = {
    "proc/self/cgroup": "5:cpuset:/\n4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/",
    "proc/self/mountinfo": "31 20 0:27 /docker/abc /sys/fs/cgroup/cpu ro - cgroup x cpu,cpuacct\n"
    "32 20 0:28 /docker/abc /sys/fs/cgroup/memory ro - cgroup x rw,memory",
}


@pytest.fixture
def host(tmp_path, monkeypatch):
    def make(layout=None, cgroup_files=None, cpus=range(16)):
        groups = {f"sys/fs/cgroup/{name}": text for name, text in (cgroup_files or {}).items()}
        for name, text in (MACHINE | (layout or {}) | groups).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus), raising=False)
        return tmp_path

    return make


@pytest.mark.parametrize(("cpus", "cores"), [(range(16), 8), ([0, 8], 1), ([0, 1, 9, 10], 3)])
def test_hyperthreads_in_the_affinity_mask_count_once(host, cpus, cores):
    assert usable_cores(host(cpus=cpus)) == cores


@pytest.mark.parametrize(
    ("layout", "files", "cores"),
    [
        (V2, {"pod/app/cpu.max": "max 100000"}, 8),
        (V2, {"pod/app/cpu.max": "390000 100000"}, 3),
        (V2, {"pod/app/cpu.max": "10000 100000"}, 1),
        (V2, {"pod/app/cpu.max": "6400000 100000"}, 8),
        (V2, {"pod/app/cpu.max": "400000 100000", "pod/cpu.max": "100000 50000"}, 2),
        (V2, {"cpu.max": "500000 100000", "other/cpu.max": "100000 100000"}, 5),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        (V1, {"cpu/cpu.cfs_quota_us": 250000, "cpu/cpu.cfs_period_us": 100000}, 2),
    ],
)
def test_the_tightest_cpu_quota_is_rounded_down(host, layout, files, cores):
    assert usable_cores(host(layout, files)) == cores


@pytest.mark.parametrize(
    ("layout", "files", "gibibytes"),
    [
        (V2, {"pod/app/memory.max": "max"}, 100),
        (V2, {"pod/app/memory.max": 8 * GIB, "pod/app/memory.current": 3 * GIB}, 5),
        (V2, {"pod/app/memory.max": 8 * GIB, "pod/app/memory.current": 9 * GIB}, 0),
        (
            V2,
            {
                "pod/app/memory.max": 8 * GIB,
                "pod/memory.max": 10 * GIB,
                "pod/memory.current": 9 * GIB,
                "pod/memory.stat": f"anon {6 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
            },
            4,
        ),
        (V2, {"pod/app/memory.max": 8 * GIB, "pod/app/memory.high": "max"}, 8),
        (V2, {"pod/app/memory.max": 8 * GIB, "pod/app/memory.high": 6 * GIB}, 6),
        (V2, {"pod/memory.max": "max", "pod/memory.high": 4 * GIB, "pod/memory.current": GIB}, 3),
        (V1, {"memory/memory.limit_in_bytes": 2**63 - 4096}, 100),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": 4 * GIB,
                "memory/memory.usage_in_bytes": 3 * GIB,
                "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
            },
            2,
        ),
    ],
)
def test_memory_is_the_least_headroom_with_cached_files_free(host, layout, files, gibibytes):
    assert available_memory(host(layout, files)) == gibibytes * GIB


def test_with_no_proc_the_machines_totals_apply(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert usable_cores(tmp_path) == os.cpu_count()
    assert 0 < available_memory() <= available_memory(tmp_path)
