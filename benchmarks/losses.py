"""Post-training losses from hidden states, forward and backward in bf16, beside eager and Liger-Kernel.

    python -m benchmarks.losses [--tiny]

Eight rows of 1,024 tokens, all scored, at width 4096 with a vocabulary of 128,256. Exits with 1 if a
contender fails or computes something else than eager.
"""

import argparse
import importlib.util
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_lightning import losses

from . import machine
from .processes import Result, Workers
from .reporting import publish, report_failure, save_results, table

CASES = ["dpo", "orpo", "jsd", "medusa, 1 head", "medusa, 5 heads"]
CONTENDERS = ["eager", "Liger-Kernel", "Liger-Kernel, Triton", "ours"]
REPEATS = 5
TOLERANCE = 0.05
Loss = Callable[..., Tensor]  # Of the target, then a hidden state and a weight for each head.


def _inputs(case: str, tiny: bool) -> list[Tensor]:
    """The second head is the reference's or the teacher's, except in Medusa, where all are trained."""
    length, width, classes = (16, 32, 200) if tiny else (1024, 4096, 128256)
    heads = int(case.split()[1]) if "medusa" in case else 1 if case == "orpo" else 2
    torch.manual_seed(0)
    with machine.device():
        tensors = [torch.randint(classes, (8, length))]
        for head in range(heads):
            pair = torch.randn(8, length, width), torch.randn(classes, width) * width**-0.5
            tensors += [x.bfloat16().requires_grad_(head == 0 or "medusa" in case) for x in pair]
    return tensors


def _full_logprobs(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.linear(hidden, weight).float().log_softmax(-1).gather(2, target[..., None])[..., 0]


def _dpo(logprobs: Loss, target: Tensor, hidden: Tensor, weight: Tensor, *reference: Tensor) -> Tensor:
    theirs = logprobs(*reference, target)
    return losses.dpo(logprobs(hidden, weight, target), target >= 0, theirs, beta=0.01).loss


def _orpo(logprobs: Loss, target: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    return losses.orpo(logprobs(hidden, weight, target), target >= 0).loss


def _full_jsd(target: Tensor, *heads: Tensor) -> Tensor:
    s, t = (F.linear(*pair).float().log_softmax(-1) for pair in (heads[:2], heads[2:]))
    mixture = ((s.exp() + t.exp()) / 2).log()
    return sum(F.kl_div(mixture, x, reduction="sum", log_target=True) for x in (s, t)) / (2 * target.numel())


def _contenders(case: str) -> dict[str, Loss]:
    if "medusa" in case:
        return {"ours": lambda target, *heads: losses.medusa(heads[::2], heads[1::2], target).loss}
    if case == "jsd":
        found = {"eager": _full_jsd, "ours": lambda target, *heads: losses.divergence(*heads, "jsd")}
    else:
        objective = _dpo if case == "dpo" else _orpo
        found = {
            "eager": partial(objective, _full_logprobs),
            "ours": partial(objective, losses.token_logprobs),
        }
    if torch.cuda.is_available() and importlib.util.find_spec("liger_kernel"):
        found |= _ligers(case)
    return found


def _ligers(case: str) -> dict[str, Loss]:
    from liger_kernel import chunked_loss
    from liger_kernel.transformers import LigerFusedLinearJSD

    if case == "dpo":
        dpo = chunked_loss.LigerFusedLinearDPOLoss(beta=0.01)
        return {"Liger-Kernel": lambda target, x, w, *reference: dpo(w, x, target, None, *reference)[0]}
    if case == "orpo":
        orpo = chunked_loss.LigerFusedLinearORPOLoss()
        return {"Liger-Kernel": lambda target, x, w: orpo(w, x, target)[0]}

    def on_rows(loss: Loss, target: Tensor, x: Tensor, w: Tensor, teacher: Tensor, v: Tensor) -> Tensor:
        return loss(x.flatten(0, 1), w, teacher.flatten(0, 1), v, target.flatten())

    chunked = chunked_loss.LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0)
    return {
        "Liger-Kernel": partial(on_rows, chunked),
        "Liger-Kernel, Triton": partial(on_rows, LigerFusedLinearJSD()),
    }


def _run(loss_of: Loss, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The loss, and the gradient of the first hidden states."""
    loss = loss_of(*inputs)
    return loss.detach(), torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])[0]


def _time(loss_of: Loss, inputs: list[Tensor]) -> Result:
    machine.reset_peak()
    held = machine.peak_gib()
    loss, grad = _run(loss_of, inputs)
    peak, gradients = machine.peak_gib(), sum(x.nbytes for x in inputs if x.requires_grad) / machine.GIB
    laps = machine.Laps()
    laps.mark()
    for _ in range(REPEATS):
        _run(loss_of, inputs)
        laps.mark()
    result = {
        "ms": statistics.median(laps.milliseconds()),
        "loss": float(loss),
        "norm": float(grad.float().norm()),
    }
    return result | {"gib": peak and peak - held, "extra_gib": peak and peak - held - gradients}


def measure(case: str, tiny: bool) -> Iterator[Result]:
    contenders, results = _contenders(case), {}
    inputs = _inputs(case, tiny)[:3] if "medusa" in case else _inputs(case, tiny)
    for name in contenders.keys() - {"eager"}:  # Compile while the other cases do.
        try:
            _run(contenders[name], inputs)
        except Exception as error:
            results[name] = {"error": type(error).__name__, "details": str(error)}
    del inputs
    torch.cuda.empty_cache()
    yield {}

    inputs = _inputs(case, tiny)
    for name in [name for name in CONTENDERS if name in contenders and name not in results]:
        results[name] = own = _time(contenders[name], inputs)
        eager = results.get("eager", own)
        if not all(abs(own[key] / eager[key] - 1) <= TOLERANCE for key in ("loss", "norm")):
            own |= {"error": "disagrees", "details": f"{own}, but eager has {eager}"}
    yield {"contenders": results}


def _cell(result: Result) -> str:
    if "error" in result or "ms" not in result:
        return "failed" if result else ""
    memory = f" / {result['gib']:.2f} ({result['extra_gib']:.2f})" if result["gib"] else ""
    return f"{result['ms']:.1f}{memory}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--output", type=Path, default=Path("runs/benchmarks"), help="folder for losses.json and losses.md")
    add("--timeout", type=float, default=180, help="seconds for each loss")
    add("--tiny", action="store_true", help="toy sizes, to try the benchmark itself")
    arguments = parser.parse_args(argv)
    with Workers([], arguments.timeout) as workers:
        outcomes = workers.in_turn([partial(measure, case, arguments.tiny) for case in CASES])
        results = [
            x | {"case": case, "machine": workers.machine} for case, x in zip(CASES, outcomes, strict=True)
        ]
    save_results(arguments.output / "losses.json", results)
    rows, failed = [], False
    for result in results:
        timed = result.get("contenders", {"ours": result})
        rows.append([result["case"], *(_cell(timed.get(name, {})) for name in CONTENDERS)])
        for name in [name for name in timed if "error" in timed[name]]:
            failed = True
            report_failure(f"{result['case']} {name}", timed[name])
    publish(
        arguments.output / "losses.md",
        f"{machine.caption(workers.machine)}. ms / peak GiB beyond the inputs (and their gradients)."
        + (" Toy sizes." if arguments.tiny else ""),
        table(["Loss", *CONTENDERS], rows),
    )
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
