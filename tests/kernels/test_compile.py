import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from liger_lightning import ops

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("targets", [("80", "90"), ("gfx90a", "gfx942")], ids=["nvidia", "amd"])
def test_every_kernel_builds(targets):
    is_old = Version(pytest.importorskip("triton").__version__) < Version("3.6")
    if "gfx90a" in targets and is_old and "TRITON_HIP_LLD_PATH" not in os.environ:
        pytest.skip("this Triton has no linker for AMD. Set TRITON_HIP_LLD_PATH to an ld.lld")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_ahead", *targets]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    built = {(name, target) for name, target, size in map(str.split, run.stdout.splitlines()) if int(size)}
    source = "".join(path.read_text() for path in (ROOT / "liger_lightning/kernels").rglob("*.py"))
    launched = set(re.findall(r"^def ((?!fp8_|hopper_)\w+_kernel)\(", source, re.MULTILINE))
    assert built == {(name, target) for name in launched for target in targets}


def test_hoppers_attention_builds_with_its_products_overlapped():
    if tuple(map(int, pytest.importorskip("triton", "3.6").__version__.split(".")[:2])) >= (3, 9):
        pytest.skip("Gluon has changed, and only Triton 3.6 runs these kernels")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment |= {"TRITON_DUMP_PTXAS_LOG": "1", "TRITON_ALWAYS_COMPILE": "1"}
    command = [sys.executable, "-m", "tests.kernels.attention_hopper.compile_ahead"]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    shared = [int(size) for size in re.findall(r"^built hopper_\w+ (\d+)", run.stdout, re.MULTILINE)]
    assert len(shared) == run.stdout.count("spill stores") == 12 and max(shared) <= 227 * 1024
    assert "Performance Loss" not in run.stdout


@pytest.mark.gpu
def test_fifty_lengths_compile_nothing_new(monkeypatch):
    from liger_lightning.kernels import launch

    builds, run = set(), launch._run
    monkeypatch.setattr(
        launch,
        "_run",
        lambda kernel, grid, args, constants: builds.add(run(kernel, grid, args, constants).hash),
    )

    def step(length):
        x = torch.randn(2, length, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        weight = torch.randn(96, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        q = ops.swiglu(ops.rms_norm(x, weight[0]), ops.layer_norm(x, weight[1])).unflatten(2, (2, 32))
        table = x.detach()[:1, :, :32]
        hidden = sum(ops.rope(q.transpose(1, 2), q.transpose(1, 2), table, table)).transpose(1, 2).flatten(2)
        ops.linear_cross_entropy(hidden, weight, torch.randint(96, (2, length), device="cuda")).backward()

    step(7)
    first = set(builds)
    for length in range(2, 52):
        step(length)
    assert first and builds == first
