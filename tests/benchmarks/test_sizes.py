import pytest

from benchmarks import sizes
from tests.models import BEFORE_5


@pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")
def test_offloading_changes_no_loss(capsys):
    for package in ("bitsandbytes", "lightning", "peft"):
        pytest.importorskip(package)
    sizes.main(["--tiny", "--only", "70b-qlora", "--only", "70b-qlora-offloaded"])
    lines = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]
    rows = {line[0]: line[1:] for line in lines}
    assert rows["70b-qlora-offloaded"][-1] == rows["70b-qlora"][-1] != "nan"
    assert rows["70b-qlora"][0] == "0" and float(rows["70b-qlora"][1]) > 0
