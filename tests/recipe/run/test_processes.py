"""What only real processes can show: launchers, several ranks, and the scripts in recipes/."""

import importlib
import os
import runpy
import sys

import pytest

from tests.recipe.processes import finish
from tests.recipe.support import (
    IN_ORDER,
    ROOT,
    SHORT,
    UNEVEN,
    column,
    data,
    free_port,
    pretrained,
    reference,
    weights,
)


def launcher(module, *arguments):
    """Forked after its imports. The ranks that it starts are new processes."""
    os.chdir(ROOT / "recipes")
    sys.argv = [module, *arguments]
    return importlib.import_module(module).main()


@pytest.mark.slow
def test_two_ranks_take_one_processs_steps(work, trainer, llama):
    """The last step has one row, so rank 1 has nothing to learn from."""
    port, rows = str(free_port()), work.write("uneven.jsonl", UNEVEN)
    address = ["--master_addr", "127.0.0.1", "--master_port", port]
    launch = {
        "composer": ["composer.cli.launcher", "-n", "2", *address, "train.py"],
        "lightning": [
            "torch.distributed.run",
            "--nproc_per_node",
            "2",
            *address,
            "-m",
            "liger_lightning",
            "train",
        ],
    }[trainer]
    settings = [
        *SHORT,
        *pretrained(llama),
        *IN_ORDER,
        data(rows),
        f"eval_loader.dataset.hf_name={rows}",
        f"trainer={trainer}",
        "global_train_batch_size=4",
        "device_train_microbatch_size=1",
        "save_interval=2ba",
        f"run_dir={work.path}/{{run_name}}",
    ]
    importlib.import_module(launch[0])
    finish(work.path, [{}], launcher, *launch, "../yamls/smoke.yaml", *settings)
    (run,) = work.path.glob("smoke-*")
    losses, norms, model = reference(llama, [UNEVEN[:4], UNEVEN[4:8], UNEVEN[8:]], lr=1e-3)
    assert column(run, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert column(run, "eval_loss") == pytest.approx(reference(run / "hf", [UNEVEN], 0)[0], rel=1e-5)
    for name, value in weights(run).items():
        assert (value - model.state_dict()[name]).abs().mean() < 1e-6, name


@pytest.mark.parametrize(
    ("script", "needs"),
    [
        ("plain_pytorch", "torch"),
        ("fabric_loop", "lightning"),
        ("lightning_callback", "lightning"),
        ("composer_algorithm", "composer"),
    ],
)
def test_each_example_learns(tmp_path, monkeypatch, capfd, script, needs):
    pytest.importorskip(needs)
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(ROOT / "recipes" / f"{script}.py"))
    if needs == "composer":
        names["trainer"].close()
    assert float(capfd.readouterr().out.split("final loss")[1].split()[0]) < 1


def test_the_quickstart_falls_back_without_a_hub(work, capsys, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.snapshot_download", unreachable)
    assert runpy.run_path(str(ROOT / "recipes/quickstart.py"))["main"]([]) == 0
    output = capsys.readouterr().out
    assert "No Hub in reach" in output and "Before:" in output and "After:" in output
    losses = [float(loss) for loss in output.split("Held-out loss:")[1].splitlines()[0].split("->")]
    assert losses == sorted(losses, reverse=True) and len(losses) == 4
