from benchmarks import optimizers


def test_it_times_each_optimizer_and_outlives_a_peer_that_fails(capsys, monkeypatch):
    monkeypatch.setitem(optimizers.OPTIMIZERS, "torchao, 8 bits", ("json", lambda weights: 1 / 0))
    optimizers.main(["--tensors", "2", "--shape", "64", "128"])
    lines = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]
    rows = {line[0]: line[1:] for line in lines}
    assert float(rows["Ours, 8 bits"][0]) > 0 and rows["Ours, 8 bits"][1:] == ["1.00", "2.06"]
    assert rows["Ours, full state"][2] == "4.00" and "bitsandbytes, 8 bits" in rows
    assert "ZeroDivisionError" in rows["torchao, 8 bits"][0]
