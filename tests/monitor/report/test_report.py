import json
import math
import re
from html.parser import HTMLParser

import pytest

from liger_lightning.monitor.report import write_report

pytest.importorskip("matplotlib")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def write_lines(path, records):
    path.write_text("".join(json.dumps({"format_version": 1, **record}) + "\n" for record in records))


def make_run(folder, losses, seconds=0.5, memory=20.0, tokens=1000):
    folder.mkdir(parents=True)
    rows = [
        {
            "step": step,
            "loss": loss,
            "grad_norm": 1 / step,
            "learning_rate": 1e-4,
            "time/step": 60 if step == 1 else seconds,
            "tokens/real": tokens * step,
            "throughput/tokens_per_sec": tokens / seconds,
            "memory/step_peak_allocated_mem": memory,
            "memory/peak_allocated_mem": memory,
        }
        for step, loss in enumerate(losses, 1)
    ]
    write_lines(folder / "metrics.jsonl", rows)
    return folder


def cells(summary):
    rows = (re.split(r"\s{2,}", line) for line in summary.split("\n\n")[0].splitlines())
    return {row[0]: row[1:] for row in rows}


def test_two_runs_show_speed_up_memory_saved_and_loss_gap(tmp_path):
    plain = make_run(tmp_path / "plain", [3.0, 2.0, 1.5, 1.0], seconds=0.5, memory=20)
    fused = make_run(tmp_path / "fused", [3.0, 2.03, 1.5], seconds=0.2, memory=15)
    write_lines(
        fused / "rewrite.json", [{"backend": "triton", "fused": {"norm": 5}, "skipped": [["mlp", "odd"]]}]
    )

    summary = write_report([plain, fused], tmp_path / "new" / "report.html")

    expected = {
        "Steps": ["4", "3"],
        "Tokens/s": ["2,000", "5,000"],
        "Speed-up": ["-", "2.50x"],
        "Memory saved": ["-", "5.00 GB (25%)"],
        "Largest loss gap": ["-", "0.03 at step 2"],
        "Mean loss gap": ["-", "0.01 over 3 steps"],
    }
    assert {label: cells(summary)[label] for label in expected} == expected
    page = Page(tmp_path / "new" / "report.html")
    assert page.tags.count("svg") == 6
    assert all(text in page.text for text in ("2.50x", "5.00 GB (25%)", "triton back end: norm 5", "odd"))
    links = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    assert all(link.startswith("#") for link in links) and "different batches" not in summary


def test_runs_on_other_data_or_with_one_name_are_told_apart(tmp_path):
    runs = [make_run(tmp_path / "a" / "run", [1.0]), make_run(tmp_path / "b" / "run", [1.0], tokens=7)]
    assert f"{runs[1]} and {runs[0]} saw different batches" in write_report(runs, tmp_path / "report.html")


def test_a_killed_runs_files_are_read_as_far_as_they_go(tmp_path):
    run = make_run(tmp_path / "killed", [3.0, 2.0])
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\0\0\n[1]\n{"step": 3, "loss": 1.\xc3')
    (run / "rewrite.json").write_text('{"backend": "tri')
    empty = make_run(tmp_path / "empty", [])

    summary = write_report([run, empty], tmp_path / "report.html")

    assert cells(summary)["Last loss"] == ["2.0000", "-"]
    for note in ("3 lines of metrics.jsonl could not be read", "rewrite.json could not", "empty: no step"):
        assert note in summary and note in Page(tmp_path / "report.html").text


@pytest.mark.parametrize("stored", [None, math.nan, math.inf])
def test_a_loss_that_is_not_finite_is_never_a_number(tmp_path, stored):
    runs = [make_run(tmp_path / "good", [3.0, 2.0, 1.0]), make_run(tmp_path / "bad", [3.0, stored, stored])]
    table = cells(write_report(runs, tmp_path / "report.html"))

    assert table["Last loss"] == ["1.0000", "not finite"]
    assert table["Steps with no finite loss"] == ["-", "2"]
    assert table["Largest loss gap"] == ["-", "not finite at step 2"]
    assert ("id", "not-finite") in Page(tmp_path / "report.html").attributes


def test_users_text_stays_text(tmp_path):
    text = '"><script>alert(1)</script><img src=x onerror=alert(1)> {{ 6 * 7 }} $\\x$ \x1b[2J \ud800'
    run = make_run(tmp_path / "<img src=x> $_$", [1.0, 0.5])
    write_lines(run / "findings.jsonl", [{"step": 1, "kind": text, "message": text}])
    write_lines(run / "rewrite.json", [{"backend": text, "fused": {text: text}, "skipped": [[text, text]]}])

    summary = write_report([run], tmp_path / "report.html")

    page = Page(tmp_path / "report.html")
    assert not {"script", "img"} & set(page.tags)
    assert page.text.count(text[:-2]) == 7 and run.name in page.text
    assert "\x1b" not in summary and "\\x1b[2J" in summary.encode().decode()


def test_the_evaluation_before_training_is_shown(tmp_path):
    rows = [{"step": 1, "loss": 3, "initial_eval_loss": 3.5}, {"step": 2, "loss": 2, "eval_loss": 2.5}]
    write_lines(tmp_path / "metrics.jsonl", rows)
    table = cells(write_report([tmp_path], tmp_path / "report.html"))
    assert (table["Evaluation loss before training"], table["Last evaluation loss"]) == (
        ["3.5000"],
        ["2.5000"],
    )


def test_flat_names_are_read_too(tmp_path):
    row = {"step_time_sec": 2, "step_tokens_per_second": 50, "total_peak_memory_allocated_MB": 1024}
    write_lines(
        tmp_path / "metrics.jsonl", [{"step": n, "num_input_tokens_seen": 100 * n, **row} for n in (1, 2)]
    )
    table = cells(write_report([tmp_path], tmp_path / "report.html"))
    assert (table["Tokens/s"], table["Peak memory"]) == (["50"], ["1.07 GB allocated"])


def test_mistakes_are_named_and_lose_nothing(tmp_path):
    run, page = make_run(tmp_path / "run", [1.0]), tmp_path / "report.html"
    newer = make_run(tmp_path / "newer", [])
    write_lines(newer / "metrics.jsonl", [{"format_version": 2, "step": 1}])
    metrics = (run / "metrics.jsonl").read_bytes()

    for folders, output, message in [
        ([], page, "at least one run"),
        ([tmp_path / "absent"], page, "absent is not a folder"),
        ([tmp_path], page, "holds no metrics.jsonl"),
        ([newer], page, "format_version 2"),
        ([run], run, "not an HTML file"),
        ([run], run / "metrics.jsonl", "not an HTML file"),
        ([run], run / "metrics.jsonl" / "report.html", "Cannot write"),
    ]:
        with pytest.raises(ValueError, match=message):
            write_report(folders, output)
    assert (run / "metrics.jsonl").read_bytes() == metrics and not page.exists()


def test_runs_are_compared_by_the_settings_in_which_they_differ(tmp_path):
    recipes = {
        "a": "run_name: a\nx: 1\noptimizer: {lr: 1.0e-05, betas: [0.9, 0.95]}\nmix: [{name: x}, {name: y}]",
        "b": "run_name: b\nx: 1\noptimizer: {lr: 0.001}\nmix: [{name: x}, {name: <script>}]",
        "bomb": "a: &a [x, x]\nb: [*a, *a]",
    }
    for name, recipe in recipes.items():
        (make_run(tmp_path / name, [3.0, 2.0]) / "recipe.yaml").write_text(recipe)

    summary = write_report([tmp_path / name for name in recipes], page := tmp_path / "report.html")

    assert list(cells(summary).items())[1:5] == [
        ("optimizer.lr", ["1.0e-05", "0.001", "unknown"]),
        ("optimizer.betas", ["[0.9, 0.95]", "not set", "unknown"]),
        ("mix.1.name", ["y", "<script>", "unknown"]),
        ("Steps", ["2", "2", "2"]),
    ]
    assert "bomb: recipe.yaml could not be read" in summary and summary.endswith(f"Report: {page}")
    assert "optimizer.betas" in Page(page).text and "script" not in Page(page).tags


def test_an_objectives_metrics_get_a_chart_and_their_last_values(tmp_path):
    run = make_run(tmp_path / "run", [])
    rows = [{"step": 1, "loss": 1, "margin": 0.5, "initial_eval_margin": 0.1, "lr-AdamW/group0": 1}]
    rows += [{"step": 2, "loss": 1, "margin": 0.75, "eval_margin": 0.25, "step_time_sec": 1, "time/val": 1}]
    write_lines(run / "metrics.jsonl", rows)

    figures = cells(write_report([run], page := tmp_path / "report.html"))

    assert (figures["Last margin"], figures["Last evaluation margin"]) == (["0.7500"], ["0.2500"])
    titles = re.findall("<figcaption>(.*?)<", page.read_text())
    assert titles[:3] == ["Loss", "Margin (rings: evaluation)", "Learning rate"]
