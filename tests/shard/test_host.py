import os

import pytest

from shardline_shard import host


def container(root, cgroup, files):
    for name, text in {"proc/self/cgroup": cgroup, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/", {"sys/fs/cgroup/cpu.max": "350000 100000"}),
        (
            "0::/pod/shard",
            {
                "sys/fs/cgroup/pod/cpu.max": "350000 100000",
                "sys/fs/cgroup/pod/shard/cpu.max": "max 100000",
            },
        ),
        (
            "3:cpu,cpuacct:/docker/abc",
            {
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "175000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "50000",
            },
        ),
    ],
)
def test_threads_keep_within_the_containers_cpu_limit(tmp_path, monkeypatch, cgroup, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    pool = host.cpu_pool(container(tmp_path, cgroup, files))
    assert [pool.threads(sharers) for sharers in (1, 2, 8)] == [3, 1, 1]


def test_only_containers_with_no_limit_of_their_own_share_a_pool(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))

    def pool(name, limit):
        return host.cpu_pool(container(tmp_path / name, "0::/", {"sys/fs/cgroup/cpu.max": limit}))

    assert pool("a", "max 100000") == pool("b", "max 100000")
    assert pool("a", "max 100000").threads(4) == 16
    assert pool("c", "200000 100000").name != pool("d", "200000 100000").name


def test_free_memory_keeps_within_the_containers_limit(tmp_path):
    root = container(tmp_path, "0::/", {"sys/fs/cgroup/memory.max": str(2**20)})
    assert host.free_memory(root) == 0
