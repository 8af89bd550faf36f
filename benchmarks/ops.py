"""Each op, forward and backward in bf16, by kernel time, as a multiple of its floor.

    python -m benchmarks.ops
    python -m benchmarks.ops --only rms_norm rope --contenders compile ours

The floor is the fewest bytes over the card's copy rate, or the FLOPs over its matmul rate. Exits with 1 if a
contender fails or computes something else than the others.
"""

import argparse
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import machine
from .op_cases import CASES, Case
from .processes import Result, Workers
from .reporting import publish, report_failure, save_results, table

CONTENDERS = ["eager", "compile", "liger", "liger-x16", "ours"]
REPEATS = 3
TOLERANCE = 0.05  # Several roundings to bf16, but far under what another function would give.


def _functions(case: Case, names: Sequence[str]) -> dict[str, Callable[..., Any]]:
    functions = {"eager": case.eager, "ours": case.ours}
    if "compile" in names:
        functions["compile"] = torch.compile(case.eager, dynamic=False)
    if case.liger and torch.cuda.is_available() and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers import functional

        functions["liger"] = partial(case.liger, functional)
        if case.matmul_bound:
            functions["liger-x16"] = partial(case.liger, functional, chunk_mem_const=16)
    return {name: functions[name] for name in CONTENDERS if name in names and name in functions}


def _run(function: Callable[..., Any], inputs: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    """The outputs, then the gradients."""
    outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    return [*outputs, *torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], grads or None)]


def _sample(x: Tensor) -> Tensor:
    return x.detach().flatten()[:: 1 + 2 * (x.numel() // 2**22)].to("cpu", torch.float32)


def _time(function: Callable[..., Any], case: Case, tiny: bool) -> tuple[Result, list[Tensor]]:
    # Liger-Kernel overwrites its inputs, so every call gets its own.
    inputs, grads = case.tensors(machine.device(), tiny)
    machine.reset_peak()
    held = machine.peak_gib()
    results = _run(function, inputs, grads)
    peak, gradient_gib = machine.peak_gib(), sum(x.nbytes for x in inputs if x.requires_grad) / machine.GIB
    result = case.work(inputs) | {"extra_gib": peak and peak - held - gradient_gib}
    samples = [_sample(x) for x in results]
    del results, inputs, grads
    calls = [case.tensors(machine.device(), tiny) for _ in range(REPEATS)]

    def repeat() -> None:
        for call in calls:
            _run(function, *call)

    return result | {"ms": sum(ms for _, ms, _ in machine.kernel_times(repeat)) / REPEATS}, samples


def measure(op: str, names: Sequence[str], tiny: bool) -> Iterator[Result]:
    case, results = CASES[op], {}
    functions = _functions(case, names)

    def attempt(name: str, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:
            results[name] = {"error": type(error).__name__, "details": str(error)}

    for name in [name for name in functions if name != "eager"]:
        attempt(name, lambda name=name: _run(functions[name], *case.tensors(machine.device(), tiny)))
        torch.cuda.empty_cache()
    machine.kernel_times(lambda: torch.ones(8, device=machine.device()))  # The profiler is slow to start.
    yield {}

    reference = None
    for name, function in functions.items():
        if name not in results and (outcome := attempt(name, partial(_time, function, case, tiny))):
            results[name], samples = outcome
            reference = reference or samples
            errors = [(a - b).norm() / b.norm() for a, b in zip(samples, reference, strict=True)]
            if not (worst := torch.stack(errors).max()) <= TOLERANCE:
                results[name] = {
                    "error": "disagrees",
                    "details": f"{worst:.3f} from the first contender's results",
                }
    yield {"contenders": results}


def _row(result: Result, names: Sequence[str], arguments: argparse.Namespace) -> list[str]:
    floor, cells = None, []
    for name in names:
        timed = result.get("contenders", {}).get(name, result)
        if "ms" not in timed:
            cells.append("failed" if "error" in timed else "")
            continue
        floor = max(timed["bytes"] / arguments.terabytes, timed["flops"] / arguments.teraflops) / 1e9
        memory = f" ({timed['extra_gib']:.2f} GiB)" if timed["flops"] and timed["extra_gib"] else ""
        cells.append(f"{timed['ms'] / floor:.2f}{memory}")
    return [result["op"], CASES[result["op"]].shape, f"{floor:.3f}" if floor else "", *cells]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, default=list(CASES))
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--output", type=Path, default=Path("runs/benchmarks"), help="folder for ops.json and ops.md")
    add("--terabytes", type=float, default=3.0, help="the card's copy rate in TB/s; default: an H100's")
    add("--teraflops", type=float, default=690, help="its sustained bf16 TFLOP/s; default: an H100's")
    add("--timeout", type=float, default=120, help="seconds for each op")
    add("--tiny", action="store_true", help="toy sizes, to try the benchmark itself")
    arguments = parser.parse_args(argv)
    names = [name for name in CONTENDERS if name in arguments.contenders]
    imports = ["torch._inductor.compile_fx"] if "compile" in names else []
    imports.append("liger_kernel.transformers.functional")
    results, failed = [], False
    with Workers(imports, arguments.timeout) as workers:
        jobs = [partial(measure, op, names, arguments.tiny) for op in arguments.only]
        # Jobs that get ready together need about 8 GiB each.
        together = max(int((workers.machine["gib"] or 16) // 8), 1)
        outcomes = (r for i in range(0, len(jobs), together) for r in workers.in_turn(jobs[i : i + together]))
        for op, result in zip(arguments.only, outcomes, strict=True):
            results.append(result | {"op": op, "machine": workers.machine})
            save_results(arguments.output / "ops.json", results)
            for name, timed in result.get("contenders", {"": result}).items():
                if "error" in timed:
                    failed = True
                    report_failure(f"{op} {name}", timed)
    publish(
        arguments.output / "ops.md",
        f"{machine.caption(workers.machine)}. Kernel time of forward and backward in bf16, over the floor at "
        f"{arguments.terabytes:g} TB/s and {arguments.teraflops:g} TFLOP/s. In brackets: peak memory "
        f"beyond the inputs and their gradients.{' Toy sizes, not these shapes.' if arguments.tiny else ''}",
        table(["Op", "Shape", "Floor, ms", *names], [_row(result, names, arguments) for result in results]),
    )
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
