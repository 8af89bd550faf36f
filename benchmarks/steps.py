"""Whole training steps beside the peers: forward, backward, clipping and AdamW, on random weights.

    python -m benchmarks.steps
    python -m benchmarks.steps --workloads sft mpt --contenders compile ours --profile
    python -m benchmarks.steps --model Qwen/Qwen2.5-1.5B --batch 8 --length 1024
    python -m benchmarks.steps --merge first/steps.json second/steps.json

Exits with 1 if a contender fails, or if its first loss or gradient norm disagrees with the others'.
"""

import argparse
import dataclasses
import importlib.util
import os
import time
import zlib
from collections.abc import Sequence
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from . import loop, steps_report, unsloth_peer
from .contenders import CONTENDERS, Contender
from .machine import GIB
from .processes import Result, Workers
from .reporting import load_results, report_failure, save_results
from .workloads import WORKLOADS, Workload

_IMPORTS = ["torch._dynamo", "transformers.models.llama.modeling_llama", "liger_lightning.rewrite.apply"]
_IMPORTS_OF = {"compile": "torch._inductor.compile_fx", "liger": "liger_kernel.transformers.monkey_patch"}
Entry = tuple[Workload, Contender]


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, help="default: all")
    add("--contenders", nargs="+", choices=CONTENDERS, help="default: all that suit each workload")
    add("--output", type=Path, default=Path("runs/benchmarks"), help="folder for steps.json, .md and .png")
    add(
        "--merge",
        nargs="+",
        type=Path,
        metavar="JSON",
        help="run nothing; redraw from these, the later winning",
    )
    add("--steps", type=int, help="timed steps; default: 1 to 40, by workload")
    add("--profile", action="store_true", help="print the top kernels and the GPU's idle share")
    add(
        "--no-rehearsal",
        action="store_true",
        help="compile in each contender's own turn: slower, but undisturbed",
    )
    add("--caches", type=Path, help="keep compiled kernels in this folder, for later runs")
    add("--timeout", type=float, default=240, help="seconds for each contender")
    add("--tiny", action="store_true", help="toy sizes, to try the benchmark itself")
    own = parser.add_argument_group("a workload of your own").add_argument
    own("--model", help="a Hub name or folder; only its config is read")
    own("--batch", type=int, help="default: 4")
    own("--length", type=int, help="default: 2048")
    own("--precision", choices=["bf16", "mixed", "fp32"], help="default: mixed")
    own("--padded", action="store_true", default=None, help="rows of log-normal lengths, up to --length")
    own("--lora", type=int, metavar="RANK", help="train LoRA adapters on all linear layers")
    own("--tight", action="store_true", default=None, help='peers checkpoint, and we use recompute="auto"')
    arguments = parser.parse_args(argv)
    for name in ("batch", "length", "precision", "padded", "lora", "tight"):
        if getattr(arguments, name) is not None and not arguments.model:
            parser.error(f"--{name} needs --model.")
    for name in ("batch", "length", "lora", "steps"):
        if getattr(arguments, name) is not None and getattr(arguments, name) < 1:
            parser.error(f"--{name} must be 1 or more.")
    if arguments.merge and (arguments.model or arguments.workloads or arguments.contenders):
        parser.error("--merge runs nothing, so it takes no model, workloads or contenders.")
    return arguments


def _workloads(arguments: argparse.Namespace) -> list[Workload]:
    workloads = [WORKLOADS[name] for name in arguments.workloads or ([] if arguments.model else WORKLOADS)]
    if arguments.model:
        rows, length, precision = (
            arguments.batch or 4,
            arguments.length or 2048,
            arguments.precision or "mixed",
        )
        kind = {"padded": bool(arguments.padded), "lora_rank": arguments.lora, "tight": bool(arguments.tight)}
        name = f"{Path(arguments.model).name} {rows} x {length}"
        workloads.append(Workload(name, arguments.model, rows, length, precision, **kind))
        try:
            workloads[-1].config()
        except (OSError, ValueError) as error:
            raise SystemExit(f"--model {arguments.model} has no config that can be read: {error}") from None
    if arguments.tiny:
        workloads = [workload.tiny() for workload in workloads]
    return [dataclasses.replace(workload, steps=arguments.steps or workload.steps) for workload in workloads]


def _cache(workers: Workers, workload: Workload, contender: Contender) -> Path:
    """Contenders share a folder only where they compile the same code."""
    variant = (
        contender.name
        if contender.family == "compile" or contender.cold or contender.fp8
        else contender.family
    )
    # Our kernels do not depend on the batch's shape, so the long workloads reuse dense's.
    owner = repr(dataclasses.replace(workload, name="", rows=0, length=0, steps=0, warm_up=0, tight=False))
    # Liger-Kernel's experts take minutes to tune, and padding changes none of these two's kernels.
    if contender.family in ("liger", "unsloth"):
        owner = repr(workload.model)
    owner = workload.name if contender.family == "compile" or contender.cold else owner
    return (
        workers.scratch if contender.cold else workers.caches
    ) / f"{variant}-{zlib.crc32(owner.encode()):x}"


def _rehearsal_gib(workload: Workload, contender: Contender) -> float:
    """A generous guess: two layers and the embeddings with their gradients, activations, and logits."""
    config = workload.config().get_text_config()
    width, vocabulary = config.hidden_size, config.vocab_size
    tokens = max(map(sum, workload.lengths())) if contender.by_hand else workload.rows * workload.length
    logits = tokens * vocabulary * (4 if contender.family == "compile" else 0.5)
    weights = 8 * vocabulary * width + 200 * width**2
    experts = getattr(config, "num_local_experts", 0) or getattr(config, "num_experts", 0)
    weights += 30 * experts * width * getattr(config, "moe_intermediate_size", width)
    return 1 + (weights + logits + 100 * tokens * width) / GIB


def _rehearse(workers: Workers, entries: list[Entry]) -> dict[Path, Result]:
    """Compiling is most of a run and needs little of the GPU, so it is done first, many jobs at once."""
    by_cache: dict[Path, Entry] = {}

    def urgency(entry: Entry) -> tuple[bool, ...]:
        workload, contender = entry
        is_slowest = contender.family == "liger" and "moe" in workload.name
        return not is_slowest, contender.family != "compile", contender.name != "ours"

    for workload, contender in sorted(entries, key=urgency):
        if contender.family not in ("transformers", "unsloth") and not contender.cold:
            by_cache.setdefault(_cache(workers, workload, contender), (workload, contender))
    jobs = [partial(loop.rehearse, *entry, cache) for cache, entry in by_cache.items()]
    results = workers.together(jobs, [_rehearsal_gib(*entry) for entry in by_cache.values()])
    for (workload, contender), result in zip(by_cache.values(), results, strict=True):
        if "error" in result:
            print(f"{workload.name} {contender.name} will compile in its own turn: {result['error']}")
    return {cache: result for cache, result in zip(by_cache, results, strict=True) if "error" not in result}


def _run(arguments: argparse.Namespace) -> list[Result]:
    began, workloads = time.monotonic(), _workloads(arguments)
    contenders = [c for c in CONTENDERS.values() if c.name in (arguments.contenders or CONTENDERS)]
    entries = [(w, c) for w in workloads for c in contenders if c.is_standard_in(w)]
    if not entries:
        raise SystemExit("None of these contenders runs on these workloads. Leave out --contenders.")
    imports = _IMPORTS + [_IMPORTS_OF[c.family] for c in contenders if c.family in _IMPORTS_OF]
    imports += ["peft"] * any(w.lora_rank for w in workloads)
    if importlib.util.find_spec("bitsandbytes"):  # peft imports it, and it starts CUDA, which ends forking.
        imports = [name for name in imports if not name.startswith(("peft", "liger_kernel"))]
    with Workers(imports, arguments.timeout) as workers:
        workers.caches = arguments.caches or workers.scratch
        run = {"machine": workers.machine, "run": datetime.now(timezone.utc).isoformat(timespec="seconds")}
        results = []
        for workload, contender in list(entries):
            if obstacle := contender.obstacle(workload.config().model_type, bool(workers.machine["gib"])):
                results.append(
                    run | {"workload": workload.name, "contender": contender.name, "absent": obstacle}
                )
                entries.remove((workload, contender))
        os.environ[unsloth_peer.FOLDER] = str(workers.scratch / "model")
        # Unsloth's import takes half a minute, so its workers start now.
        early = {
            w.name: workers.start(
                partial(unsloth_peer.measure, w, c, _cache(workers, w, c), False, arguments.profile)
            )
            for w, c in entries
            if c.family == "unsloth"
        }
        for workload in (w for w in workloads if w.name in early):
            workers.run(partial(unsloth_peer.save, workload))
        rehearsed = (
            {} if arguments.no_rehearsal or not workers.machine["gib"] else _rehearse(workers, entries)
        )
        for workload in workloads:
            # A waiting worker holds a little of the card, so whoever needs all of it goes last.
            field = [c for w, c in entries if w is workload]
            field.sort(key=lambda c: c.name == "transformers" and not workload.tight)
            caches = [_cache(workers, workload, contender) for contender in field]
            jobs = [
                early[workload.name]
                if contender.family == "unsloth"
                else partial(loop.measure, workload, contender, cache, cache in rehearsed, arguments.profile)
                for contender, cache in zip(field, caches, strict=True)
            ]
            for contender, cache, result in zip(field, caches, workers.in_turn(jobs), strict=True):
                result |= (
                    run | rehearsed.get(cache, {}) | {"workload": workload.name, "contender": contender.name}
                )
                results.append(result)
                save_results(arguments.output / "steps.json", results)
                _announce(f"[{time.monotonic() - began:3.0f} s] {workload.name} {contender.name}", result)
    return results


def _announce(name: str, result: Result) -> None:
    if "error" in result:
        report_failure(name, result)
        return
    captures = f", captures {result['capture_s']:.1f} s" if result.get("capture_s") else ""
    print(f"{name}: {steps_report.cell(result)}{captures}", flush=True)
    if profile := result.get("profile"):
        print(f"  kernels {profile['busy_ms']:.1f} ms, idle {profile['idle']:.1%}")
        for kernel, ms, count in profile["kernels"]:
            print(
                f"  {ms:7.2f} ms {count:4}x {kernel.replace('at::native::', '').removeprefix('void ')[:80]}"
            )


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _arguments(argv)
    if arguments.merge:
        stored = [result for path in arguments.merge for result in load_results(path)]
        results = list({(result["workload"], result["contender"]): result for result in stored}.values())
    else:
        results = _run(arguments)
    save_results(arguments.output / "steps.json", results)
    faults = steps_report.write(results, arguments.output)
    return 1 if faults else 0


if __name__ == "__main__":
    raise SystemExit(main())
