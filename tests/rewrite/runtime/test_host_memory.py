from types import SimpleNamespace

import pytest

from liger_lightning.rewrite.runtime.host_memory import available

V2 = {"memory.max": 600, "memory.current": 500, "memory.stat": "anon 430\nactive_file 30\ninactive_file 40"}
V1 = {"memory.limit_in_bytes": 600, "memory.usage_in_bytes": 500}
V1 |= {"memory.stat": "active_file 0\ntotal_active_file 30\ntotal_inactive_file 40"}
UNLIMITED = V2 | {"memory.max": "max"}


@pytest.mark.parametrize(
    ("listing", "groups", "expected"),
    [
        ("0::/", {"": V2}, 170),
        ("0::/job/step", {"job": V2, "job/step": UNLIMITED, "other": V2 | {"memory.max": 500}}, 170),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/", {"memory": V1}, 170),
        ("0::/", {"": V2 | {"memory.max": 5000}}, 1000),
        ("0::/", {"": UNLIMITED}, 1000),
        (None, {}, 1000),
    ],
)
def test_a_cgroup_limits_the_free_memory(tmp_path, monkeypatch, listing, groups, expected):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    files = {f"sys/fs/cgroup/{group}/{name}": x for group, own in groups.items() for name, x in own.items()}
    for name, text in (files | ({"proc/self/cgroup": listing} if listing else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert available(tmp_path) == expected
