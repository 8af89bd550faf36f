"""Whole training steps beside the peers: forward, backward, clipping and AdamW, on random weights.

    python -m benchmarks.steps
    python -m benchmarks.steps --workloads sft mpt --contenders compile ours --profile
    python -m benchmarks.steps --model Qwen/Qwen2.5-1.5B --batch 8 --length 1024
    python -m benchmarks.steps --workloads sft chat --against HEAD~3
    torchrun --nproc_per_node 8 -m benchmarks.steps --workloads fsdp fsdp-chat
    python -m benchmarks.steps --merge first/steps.json second/steps.json

Exits with 1 if a contender fails, or if its first loss or gradient norm disagrees with the others'.
"""

import argparse
import dataclasses
import importlib.util
import math
import os
import re
import time
from collections.abc import Sequence
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from . import checkouts, loop, ranks, side_by_side, steps_report, unsloth_peer
from .contenders import CONTENDERS, Contender
from .processes import Result, Workers
from .rehearsal import Entry, cache_folder, rehearse
from .reporting import load_results, report_failure, save_results
from .workloads import SHARDED, WORKLOADS, Workload

# liger_lightning is not among these, since each worker imports its own checkout.
_IMPORTS = ["torch._dynamo", "triton", "transformers.models.llama.modeling_llama"]
_IMPORTS_OF = {"compile": "torch._inductor.compile_fx", "liger": "liger_kernel.transformers.monkey_patch"}
_PUBLISHED = [checkouts.ROOT / f"docs/results/{card}.json" for card in ("h100", "h200")]


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, help="default: all")
    add("--contenders", nargs="+", choices=CONTENDERS, help="default: all that suit each workload")
    add(
        "--against",
        metavar="CHECKOUT",
        help="a folder or a git revision of this package, to time beside ours; peers then run only if named",
    )
    add(
        "--options",
        nargs="+",
        metavar="NAME=VALUE",
        help="also time ours with these options, such as fp8=True graphs=True; peers then run only if named",
    )
    add("--output", type=Path, default=Path("runs/benchmarks"), help="folder for steps.json, .md and .png")
    add(
        "--merge",
        nargs="+",
        type=Path,
        metavar="JSON",
        help="run nothing; redraw from these, the later winning",
    )
    add("--steps", type=int, help="timed steps in a round; default: 1 to 40, by workload")
    add("--rounds", type=int, help="turns for each contender; default: 4, or 1 where a round is one step")
    add("--profile", action="store_true", help="print the top kernels and the GPU's idle share")
    add(
        "--no-rehearsal",
        action="store_true",
        help="compile in each contender's own turn: slower, but undisturbed",
    )
    add("--caches", type=Path, help="keep compiled kernels in this folder, for later runs")
    add("--timeout", type=float, default=240, help="seconds for each warm-up and each turn")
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
    for name in ("batch", "length", "lora", "steps", "rounds"):
        if getattr(arguments, name) is not None and getattr(arguments, name) < 1:
            parser.error(f"--{name} must be 1 or more.")
    for text in arguments.options or ():
        if not re.fullmatch(r"\w+=\w+", text):
            parser.error(f"--options takes NAME=VALUE, such as graphs=True, not {text!r}.")
    for name in ("model", "workloads", "contenders", "against", "options"):
        if arguments.merge and getattr(arguments, name):
            parser.error(f"--merge runs nothing, so it takes no --{name}.")
    return arguments


def _workloads(arguments: argparse.Namespace) -> list[Workload]:
    every = [workload.name for workload in SHARDED] if ranks.launched() else list(WORKLOADS)
    names = arguments.workloads or ([] if arguments.model else every)
    workloads = [WORKLOADS[name] for name in dict.fromkeys(names)]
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
    if ranks.launched() and (unsharded := [x.name for x in workloads if x.ranks == 1]):
        raise SystemExit(
            f"{unsharded[0]} runs on one card. Start it without torchrun, or name {', '.join(every)}."
        )
    if arguments.against and (sharded := [x.name for x in workloads if x.ranks > 1]):
        raise SystemExit(f"--against cannot time {sharded[0]}, which is sharded. Name others in --workloads.")
    if arguments.tiny:
        workloads = [workload.tiny() for workload in workloads]
    return [dataclasses.replace(workload, steps=arguments.steps or workload.steps) for workload in workloads]


def _entries(arguments: argparse.Namespace) -> list[Entry]:
    """Ours come first in each workload, so that they share the card with each other before any peer."""
    names = arguments.contenders or (["ours"] if arguments.against or arguments.options else CONTENDERS)
    contenders = [CONTENDERS[name] for name in dict.fromkeys(names)]
    if arguments.options:
        contenders.append(CONTENDERS["ours"].with_options(arguments.options))
    contenders.sort(key=lambda contender: contender.family != "ours")
    entries = [(w, c) for w in _workloads(arguments) for c in contenders if c.is_standard_in(w)]
    if not entries:
        raise SystemExit("None of these contenders runs on these workloads. Leave out --contenders.")
    if arguments.against and not any(c.family == "ours" for _, c in entries):
        raise SystemExit("--against times ours in another checkout. Add ours to --contenders.")
    return entries


def _with_checkout(entries: list[Entry], label: str, folder: Path) -> list[Entry]:
    paired = []
    for workload, contender in entries:
        paired.append((workload, contender))
        if contender.family == "ours":
            paired.append((workload, contender.in_checkout(label, folder)))
    return paired


def _imports(entries: list[Entry]) -> list[str]:
    imports = _IMPORTS + [_IMPORTS_OF[c.family] for _, c in entries if c.family in _IMPORTS_OF]
    if any(workload.lora_rank for workload, _ in entries):
        imports.append("peft")
    if importlib.util.find_spec("bitsandbytes"):  # peft imports it, and it starts CUDA, which ends forking.
        imports = [name for name in imports if not name.startswith(("peft", "liger_kernel"))]
    return imports


def expected_peak_gib(workload: Workload, contender: Contender) -> float:
    """Returns the published peak, or infinity for a contender that must have the card to itself."""
    is_automatic = workload.tight and not (workload.recompute or contender.recompute)
    if contender.family == "ours" and (is_automatic or "recompute" in dict(contender.options)):
        return math.inf  # recompute="auto" goes by the free memory, and other levels have other peaks.
    key = workload.name, contender.base_name
    rows = [row for path in _PUBLISHED for row in load_results(path)]
    peaks = {(row["workload"], row["contender"]): row.get("peak_gib") for row in rows}
    return peaks.get(key) or math.inf


def _entrant(
    workload: Workload, contender: Contender, cache: Path, rehearsed: bool, arguments: argparse.Namespace
) -> side_by_side.Entrant:
    rounds = arguments.rounds or (1 if workload.steps == 1 else 4)
    measure = unsloth_peer.measure if contender.family == "unsloth" else loop.measure
    job = partial(measure, workload, contender, cache, rounds, rehearsed, arguments.profile)
    peak_gib = expected_peak_gib(workload, contender)
    return side_by_side.Entrant(workload.name, contender.name, job, rounds, peak_gib)


def _run(arguments: argparse.Namespace) -> list[Result]:
    began, entries = time.monotonic(), _entries(arguments)
    with Workers(_imports(entries), arguments.timeout) as workers:
        workers.caches = arguments.caches or workers.scratch
        if arguments.against:
            entries = _with_checkout(entries, *checkouts.locate(arguments.against, workers.scratch))
        run = {"machine": workers.machine, "run": datetime.now(timezone.utc).isoformat(timespec="seconds")}
        results = []
        for workload, contender in list(entries):
            if obstacle := contender.obstacle(workload.config().model_type, bool(workers.machine["gib"])):
                results.append(
                    run | {"workload": workload.name, "contender": contender.name, "absent": obstacle}
                )
                entries.remove((workload, contender))
        os.environ[unsloth_peer.FOLDER] = str(workers.scratch / "model")
        for workload in (w for w, c in entries if c.family == "unsloth"):
            workers.run(partial(unsloth_peer.save, workload))
        rehearsed = {} if arguments.no_rehearsal or ranks.launched() else rehearse(workers, entries)
        print(f"[{time.monotonic() - began:3.0f} s] Ready to time.", flush=True)
        caches = {(w.name, c.name): cache_folder(workers, w, c) for w, c in entries}
        entrants = [
            _entrant(w, c, cache, cache in rehearsed, arguments)
            for (w, c), cache in zip(entries, caches.values(), strict=True)
        ]
        for entrant, result in side_by_side.run(workers, entrants):
            result |= run | rehearsed.get(caches[entrant.workload, entrant.name], {})
            results.append(result | {"workload": entrant.workload, "contender": entrant.name})
            if not ranks.is_first():
                continue
            save_results(arguments.output / "steps.json", results)
            _announce(f"[{time.monotonic() - began:3.0f} s] {entrant.workload} {entrant.name}", result)
            for row in steps_report.checkout_ratios(results, only_latest=True):
                print("  {}, {}: time {}, peak memory {}".format(*row), flush=True)
    return results


def _announce(name: str, result: Result) -> None:
    if "error" in result:
        report_failure(name, result)
        return
    captures = f", captures {result['capture_s']:.1f} s" if result.get("capture_s") else ""
    ran = ", ".join(f"{kind} x{count}" for kind, count in result.get("ran", {}).items())
    print(f"{name}: {steps_report.cell(result)}{captures}" + (f" ({ran})" if ran else ""), flush=True)
    if "plan" in result:
        print(f"  {steps_report.ranks_of(result)}; {result['plan']}")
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
    if not ranks.is_first():
        return int(any("error" in result for result in results))
    save_results(arguments.output / "steps.json", results)
    faults = steps_report.write(results, arguments.output)
    return 1 if faults else 0


if __name__ == "__main__":
    raise SystemExit(main())
