"""The step benchmark's check, tables and chart, made from its stored results."""

from pathlib import Path

from .contenders import CONTENDERS, contender_named
from .machine import caption
from .processes import Result
from .reporting import publish, table

# Relative. Rounding to bf16 alone moves a gradient norm by up to 0.4%.
TOLERANCES = {"loss": 2e-3, "grad_norm": 2e-2}
FP8_TOLERANCES = {"loss": 1e-2, "grad_norm": 1e-1}
_COLOURS = {"transformers": "#b0b0b0", "compile": "#e0a458", "liger": "#8d77ab", "ours": "#1f77b4"}
_COLOURS["unsloth"] = "#5aa469"
Field = dict[str, Result]  # One workload's results, by contender.


def cell(result: Result) -> str:
    if "ms" not in result:
        return result.get("absent") or ("out of memory" if "out of memory" in result["error"] else "failed")
    return f"{result['ms']:.1f}" + (f" / {result['peak_gib']:.1f}" if result["peak_gib"] else "")


def ranks_of(result: Result) -> str:
    """Returns on how many ranks a sharded workload ran, and whether they were real."""
    return f"{'simulated, one rank of' if result['simulated'] else 'real ranks:'} {result['ranks']}"


def _name(result: Result) -> str:
    return f"{result['workload']} ({ranks_of(result)})" if "ranks" in result else result["workload"]


def _in_order(field: Field) -> Field:
    order = list(CONTENDERS)
    names = sorted(field, key=lambda name: (order.index(contender_named(name).base_name), name))
    return {name: field[name] for name in names}


def _measured(field: Field) -> Field:
    return {name: result for name, result in _in_order(field).items() if "ms" in result}


def checkout_ratios(results: list[Result], only_latest: bool = False) -> list[list[str]]:
    """Returns a row for each workload that two checkouts ran, with our time and peak over the other's."""
    timed = {(result["workload"], result["contender"]): result for result in results if "ms" in result}
    rows = []
    for (workload, name), theirs in timed.items():
        base, _, checkout = name.partition("@")
        ours = timed.get((workload, base)) if checkout else None
        if ours is None or (only_latest and results[-1] not in (ours, theirs)):
            continue
        time = f"{ours['ms'] / theirs['ms']:.3f}"
        if ours["run"] == theirs["run"] and name in ours["beside"]:
            by_round = [a / b for a, b in zip(ours["rounds_ms"], theirs["rounds_ms"], strict=True)]
            time += f" ({min(by_round):.3f} to {max(by_round):.3f})"
        else:
            time += " (not interleaved)"
        memory = f"{ours['peak_gib'] / theirs['peak_gib']:.3f}" if theirs["peak_gib"] else "not measured"
        rows.append([workload, f"{base} over {checkout}", time, memory])
    return rows


def faults_of(workload: str, field: Field) -> list[str]:
    """Failures, and disagreements with the first contender, which is transformers wherever that ran."""
    faults = [f"{workload}, {name}: {result['error']}" for name, result in field.items() if "error" in result]
    measured = [(name, result) for name, result in _measured(field).items() if "loss" in result]
    # A simulated rank gathers copies of its own shard, so its values depend on what is sharded.
    measured = [(name, result) for name, result in measured if not result.get("simulated")]
    for name, result in measured[1:]:
        for key, tolerance in (FP8_TOLERANCES if contender_named(name).fp8 else TOLERANCES).items():
            first, expected = measured[0][0], measured[0][1][key]
            if not abs(result[key] - expected) <= tolerance * abs(expected):
                faults.append(
                    f"{workload}, {name}: first {key} {result[key]:.5g}, but {first} has {expected:.5g}"
                )
    return faults


def _standing(workload: str, field: Field, by_hand: bool) -> list[str] | None:
    """Ours against the fastest peer and against the leanest."""
    field = _measured(field)
    peers = [
        r
        for name, r in field.items()
        if contender_named(name).family != "ours" and contender_named(name).by_hand == by_hand
        if not contender_named(name).fp8
    ]
    if not peers or "ranks" in peers[0]:
        return None
    fastest = min(peers, key=lambda result: result["ms"])
    name = f"{workload}, peers unpadded by hand" if by_hand else workload
    cells = [name, contender_named(fastest["contender"]).label]
    for name in ("ours", "ours-torch", "ours-full"):
        cells.append(f"{fastest['ms'] / field[name]['ms']:.2f}x" if name in field else "")
        if name in field and field[name]["peak_gib"]:
            cells[-1] += f" / {field[name]['peak_gib'] / min(peer['peak_gib'] for peer in peers):.2f}"
    has_both = not by_hand and {"reduce-overhead", "ours"} <= field.keys()
    return [*cells, f"{field['reduce-overhead']['ms'] / field['ours']['ms']:.2f}x" if has_both else ""]


def _sharded_standings(field: Field) -> list[list[str]]:
    """Returns a row for each peer of a sharded workload, with our speed and memory over that peer's."""
    field, rows = _measured(field), []
    for name, peer in field.items():
        if "ranks" in peer and contender_named(name).family != "ours":
            rows.append([_name(peer), contender_named(name).label])
            for ours in map(field.get, ("ours", "ours-sharded")):
                memory = f" / {ours['peak_gib'] / peer['peak_gib']:.2f}" if ours and peer["peak_gib"] else ""
                rows[-1].append(f"{peer['ms'] / ours['ms']:.2f}x{memory}" if ours else "")
    return rows


def _fp8_standing(workload: str, field: Field) -> list[str] | None:
    """FP8 changes results, so it has a table of its own."""
    field = _measured(field)
    if not (ours := field.get("ours-fp8")):
        return None
    peers = [
        r for r in field.values() if (c := contender_named(r["contender"])).family != "ours" and not c.by_hand
    ]
    exact = [r for r in peers if r["contender"] != "torchao"]
    rivals = field.get("torchao"), min(exact, key=lambda r: r["ms"], default=None), field.get("ours")
    cells = [workload, *(f"{rival['ms'] / ours['ms']:.2f}x" if rival else "" for rival in rivals)]
    leanest = min((peer["peak_gib"] or 0 for peer in peers), default=0)
    return [*cells, f"{ours['peak_gib'] / leanest:.2f}" if leanest else ""]


def _details(result: Result) -> list[str]:
    from liger_lightning.monitor.cards import peak_flops  # Only once no more workers will be forked.

    cells = [_name(result), contender_named(result["contender"]).label, cell(result)]
    if "ms" not in result:
        return cells + [""] * 5
    peak = peak_flops(result["machine"]["name"])
    cells.append(f"{result['flops'] / result['ms'] * 1e3 / peak:.0%}" if peak and result.get("flops") else "")
    forms = {"compile_s": ".0f", "first_step_s": ".1f", "loss": ".4f", "grad_norm": ".4g"}
    return cells + [format(result[key], form) if key in result else "" for key, form in forms.items()]


def write(results: list[Result], folder: Path) -> list[str]:
    """Writes steps.md and steps.png, and returns the faults."""
    fields: dict[str, Field] = {}
    for result in sorted(results, key=lambda result: "absent" in result):
        fields.setdefault(result["workload"], {})[result["contender"]] = result
    faults = [fault for workload, field in fields.items() for fault in faults_of(workload, field)]
    standings = [_standing(*item, by_hand) for item in fields.items() for by_hand in (False, True)]
    in_fp8 = [row for item in fields.items() if (row := _fp8_standing(*item))]
    fp8_header = ["fp8=True", "Over torchao", "Over the fastest bf16 peer", "Over ours in bf16", "Memory"]
    runs = len({result["run"] for result in results})
    header = ["Workload", "Contender", "ms a step / peak GiB", "MFU", "Compiling, s", "First step, s"]
    ours = [contender_named(name).label for name in ("ours", "ours-torch", "ours-full")]
    peers_header = ["Workload", "Fastest peer", *ours, "ours over reduce-overhead"]
    ratios = checkout_ratios(results)
    sharded = [row for field in fields.values() for row in _sharded_standings(field)]
    publish(
        folder / "steps.md",
        "; ".join(sorted({caption(result["machine"]) for result in results}))
        + (f". Merged from {runs} runs." if runs > 1 else "."),
        table(
            [*header, "First loss", "First gradient norm"],
            [_details(result) for field in fields.values() for result in _in_order(field).values()],
        ),
        "MFU counts what the real tokens need, over the card's stated bf16 peak. "
        '"Compiling" is the warm-up of '
        "two layers from empty caches, run beside other such jobs. Where it is given, the first step starts "
        "from the caches that it filled.",
        "Speed over the fastest peer's / peak memory over the leanest peer's:" if any(standings) else "",
        table(peers_header, filter(None, standings)) if any(standings) else "",
        table(["Workload", "Peer", "ours", CONTENDERS["ours-sharded"].label], sharded) if sharded else "",
        table(["Workload", "Checkouts", "Time (range over rounds)", "Peak memory"], ratios) if ratios else "",
        table(fp8_header, in_fp8) if in_fp8 else "",
        "\n".join(f"- FAULT: {fault}" for fault in faults),
    )
    compared = {name: _measured(field) for name, field in fields.items() if len(_measured(field)) > 1}
    if compared:
        _draw(compared, folder / "steps.png")
    return faults


def _draw(fields: dict[str, Field], path: Path) -> None:
    from matplotlib.figure import Figure

    apart = {
        name for field in fields.values() for name in field if (c := contender_named(name)).cold or c.fp8
    }
    shown = {w: {n: r for n, r in field.items() if n not in apart} for w, field in fields.items()}
    shown = {workload: field for workload, field in shown.items() if field}
    if not shown:
        return
    heights = [len(field) + 1 for field in shown.values()]
    figure = Figure(figsize=(10, 0.6 + 0.22 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(shown), 2, squeeze=False, sharey="row", height_ratios=heights)
    for row, (workload, field) in zip(grid, shown.items(), strict=True):
        contenders = [contender_named(name) for name in field]
        for axes, key in zip(row, ("ms", "peak_gib"), strict=True):
            values = [result[key] or 0 for result in field.values()]
            bars = axes.barh(
                [c.label for c in contenders], values, color=[_COLOURS[c.family] for c in contenders]
            )
            axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
            axes.set(xticks=[], xlim=(0, 1.12 * max(values) or 1))
            axes.tick_params(labelsize=8, length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        row[0].invert_yaxis()
        is_simulated = next(iter(field.values())).get("simulated")
        row[0].set_ylabel(f"{workload}\n(simulated)" if is_simulated else workload, fontweight="bold")
    grid[0][0].set_title("Milliseconds a step", loc="left")
    grid[0][1].set_title("Peak memory, GiB", loc="left")
    figure.align_ylabels()
    figure.savefig(path, dpi=110)
