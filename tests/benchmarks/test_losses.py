from benchmarks import losses


def test_ours_agrees_with_eager_and_a_wrong_result_is_a_fault(monkeypatch):
    def timed(case):
        return list(losses.measure(case, tiny=True))[-1]["contenders"]

    monkeypatch.setattr(losses, "_ligers", lambda case: {})
    for case in losses.CASES:
        assert "error" not in timed(case)["ours"], case
    monkeypatch.setattr(losses.losses, "divergence", lambda hidden, weight, *_: (hidden @ weight.T).mean())
    assert timed("jsd")["ours"]["error"] == "disagrees"
