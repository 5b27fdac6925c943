import os

import pytest

from llama_cffi.cpus import count_usable_cpus
from tests.subprocesses import run_python


@pytest.fixture
def count_cpus(tmp_path, monkeypatch):
    """`count_usable_cpus` on 16 simulated logical CPUs, where n and n + 8 are SMT siblings."""

    def write_file(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    def count_on_simulated_machine(allowed=range(16), cgroup=None, limits=None):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed), raising=False)
        for cpu in range(16):
            name = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
            write_file(name, f"{cpu % 8},{cpu % 8 + 8}")
        if cgroup:
            write_file("proc/self/cgroup", cgroup)
        for name, text in (limits or {}).items():
            write_file(f"sys/fs/cgroup/{name}", text)
        return count_usable_cpus(tmp_path)

    return count_on_simulated_machine


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity on this system")
def test_real_affinity_mask_is_respected():
    code = """
        import os
        from llama_cffi.cpus import count_usable_cpus
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(count_usable_cpus())
    """
    assert run_python(code) == "1"


@pytest.mark.parametrize(
    ("allowed", "expected"), [(range(16), 8), ([0, 8], 1), ([0, 1, 2], 3), ([0, 8, 9], 2)]
)
def test_smt_siblings_count_as_one_core(count_cpus, allowed, expected):
    assert count_cpus(allowed) == expected


def test_every_allowed_cpu_counts_without_topology(count_cpus):
    assert count_cpus([20, 21, 22]) == 3


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"pod/app/cpu.max": "max 100000"}, 8),
        ({"pod/app/cpu.max": "300000 100000"}, 3),
        ({"pod/app/cpu.max": "250000 100000"}, 2),
        ({"pod/app/cpu.max": "10000 100000"}, 1),
        ({"pod/app/cpu.max": "6400000 100000"}, 8),
        ({"pod/app/cpu.max": "400000 100000", "pod/cpu.max": "100000 50000"}, 2),
        ({"cpu.max": "200000 100000"}, 2),
        ({"other/cpu.max": "100000 100000"}, 8),
    ],
)
def test_lowest_ancestor_cgroup_v2_quota_applies(count_cpus, limits, expected):
    assert count_cpus(cgroup="0::/pod/app", limits=limits) == expected


# In a container, the cgroup is mounted at the root, but /proc reports its path on the host.
@pytest.mark.parametrize("directory", ["cpu,cpuacct/docker/app", "cpu,cpuacct"])
@pytest.mark.parametrize(("quota", "expected"), [(-1, 8), (300000, 3)])
def test_cgroup_v1_quota_applies(count_cpus, directory, quota, expected):
    cgroup = "5:cpuset:/docker/app\n4:cpu,cpuacct:/docker/app\n0::/"
    limits = {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": 100000}
    assert count_cpus(cgroup=cgroup, limits=limits) == expected
