"""The CPU quota of a container or a systemd slice. CPU affinity does not reflect it."""

from contextlib import suppress
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def read_cpu_quota(root: Path = CGROUP_ROOT, membership_file: Path = MEMBERSHIP_FILE) -> float | None:
    """Return the lowest quota, in cores, of this process's cgroup and its ancestors, or None if there is none."""
    if not membership_file.exists():
        return None
    quotas = []
    for line in membership_file.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container mounts its own cgroup as the root, where the deeper directories do not exist.
        group = Path(path.lstrip("/"))
        for directory in (root / controllers / ancestor for ancestor in (group, *group.parents)):
            with suppress(OSError):
                # Version 2 has one hierarchy, which lists no controllers.
                names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
                quota, period = " ".join((directory / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    quotas.append(int(quota) / int(period))
    return min(quotas, default=None)
