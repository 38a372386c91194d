"""In a container, the RAM to plan with is the cgroup's."""

from types import SimpleNamespace

import pytest
from comfyui_lockstep.parallel.common import ram

GB = 2**30
CACHE = "active_file {0}\ninactive_file {0}\n"
VERSIONS = {
    2: ("0::/pod/job", "", "memory.max", "memory.current", "max", CACHE),
    1: (
        "4:memory:/pod/job",
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        2**63,
        CACHE.replace("\n", "\ntotal_", 1),
    ),
}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("limited", ["", "pod", "pod/job", None])
def test_the_tightest_limit_counts_and_the_cache_of_files_is_available(monkeypatch, tmp_path, version, limited):
    line, mount, limit_file, use_file, no_limit, statistics = VERSIONS[version]
    for group in ("", "pod", "pod/job"):
        folder = tmp_path / mount / group
        folder.mkdir(exist_ok=True)
        (folder / limit_file).write_text(f"{32 * GB if group == limited else no_limit}\n")
        (folder / use_file).write_text(f"{30 * GB}\n")
        (folder / "memory.stat").write_text(("total_" if version == 1 else "") + statistics.format(4 * GB))
    (tmp_path / "own").write_text(f"3:cpu,cpuacct:/other\n{line}\n")
    monkeypatch.setattr(ram, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(ram, "_GROUPS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=512 * GB, available=400 * GB))
    assert ram.ram() == ((512 * GB, 400 * GB) if limited is None else (32 * GB, 10 * GB))
