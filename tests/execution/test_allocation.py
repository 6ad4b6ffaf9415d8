import pytest

from reid.execution.resources import Node, ResourceConfig, allocate_resources, describe_local_node
from reid.utils import concurrency
from reid.utils.cgroup import read_cpu_quota


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ({}, (6, 1, 3)),
        ({"gpu": 0.5}, (3, 0.5, 6)),
        ({"gpu": 0.4, "cpu": 1}, (1, 0.4, 6)),
        ({"gpu": 0, "cpu": 8}, (8, 0, 7)),
    ],
)
def test_allocate_resources_divides_nodes_into_slots(requested, expected):
    nodes = [Node("a", "head", 0, 0), Node("b", "two", 12, 2), Node("c", "one", 32, 1), Node("d", "none", 16, 0)]
    allocation = allocate_resources(ResourceConfig(**requested), nodes)
    assert (allocation.cpu, allocation.gpu, allocation.slots) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/slice/job", {"slice/cpu.max": "300000 100000", "slice/job/cpu.max": "800000 100000"}, 3),
        (
            "4:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            0.5,
        ),
        ("5:cpuset:/\n4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_read_cpu_quota_returns_the_lowest_of_both_cgroup_versions(tmp_path, membership, files, expected):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert read_cpu_quota(tmp_path, tmp_path / "membership") == expected


@pytest.mark.parametrize(("quota", "expected"), [(None, 64), (4.5, 4), (0.5, 1), (100, 64)])
def test_describe_local_node_respects_the_cpu_quota(monkeypatch, quota, expected):
    monkeypatch.setattr(concurrency.os, "sched_getaffinity", lambda process_id: range(64), raising=False)
    monkeypatch.setattr(concurrency, "read_cpu_quota", lambda: quota)
    assert describe_local_node().cpu == expected
