"""Every kernel under NVIDIA's compute-sanitizer, with each tensor in an allocation of its own."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from liger_lightning.ops._backend import runs_gluon

ROOT = Path(__file__).parents[2]
SOURCE = "".join(path.read_text() for path in (ROOT / "liger_lightning/kernels").rglob("*.py"))
KERNELS = set(re.findall(r"^def (\w+_kernel)\(", SOURCE, re.MULTILINE))
# These have other code for a prefix tree.
FORKED = {"convolution_kernel", "delta_scan_kernel", "delta_scan_backward_kernel", "mamba_states_kernel"}
# What a case must launch. The dense one has all the rest.
CASES = {
    "adapters": "lora_|dropout_|four_bit_",
    "experts": "experts_",
    "hybrid": "delta_|mamba_|convolution_|gated_",
    "fp8": "fp8_",
    "hopper": "hopper_",
}
CASES["dense"] = f"(?!{'|'.join(CASES.values())})"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]


def memcheck(case):
    command = ["compute-sanitizer", "--tool", "memcheck", "--report-api-errors", "no", "--print-limit", "3"]
    command += ["--kernel-name", f"regex=^({'|'.join(KERNELS)})"]
    command += ["--target-processes", "application-only"]  # Following a child, such as ldconfig, can hang.
    program = [sys.executable, "-m", "tests.kernels.ragged_steps", case]
    if case != "stray":  # This fills Triton's cache, so that no compiler runs under the sanitizer.
        subprocess.run(program, cwd=ROOT, check=True)
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    run = subprocess.run(command + program, cwd=ROOT, env=environment, capture_output=True, text=True)
    return run.stdout + run.stderr[-3000:]


@pytest.mark.parametrize("case", CASES)
def test_no_kernel_strays(case):
    if case == "adapters":
        pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    if case == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a card with FP8")
    if case == "hopper" and not runs_gluon(torch.device("cuda")):
        pytest.skip("needs Hopper and Triton 3.6")
    output = memcheck(case)
    launched = re.search("^launched:(.*)", output, re.MULTILINE)
    assert launched and "ERROR SUMMARY: 0 errors" in output, output
    builds = KERNELS | {f"{name}+tree" for name in FORKED}
    assert {name for name in builds if re.match(CASES[case], name)} <= set(launched[1].split())


def test_a_stray_read_is_caught():
    output = memcheck("stray")
    assert "Invalid __global__ read" in output, output
