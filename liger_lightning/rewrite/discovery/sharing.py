"""This module learns on a stand-in whether tokens that open several rows alike can be computed once.

It runs only when a batch has such tokens, so other runs do not wait for it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..._compat.modules import children_of
from ..._compat.wrappers import unwrapped
from ...block.recompute import Recompute
from ..core.batch_info import start_reading
from ..core.calls import Arguments, parameter_names
from ..core.declined import Declined
from ..core.layer_context import LayerContext
from ..core.layout import lay_out
from ..core.options import Options
from ..core.patch import install, original
from ..core.report import Report
from ..core.stats import Stats
from ..modules.registry import mixers_as_defined
from ..probing import limits
from ..probing.compare import TOLERANCE
from ..probing.probe import any_failure_declines, is_close, set_mode
from ..probing.trace import SHAPE
from .backbone import gives_the_same, run_traced, stand_in_for
from .plans import BackbonePlan, Executor, layers_at

# The third row forks before the second does, and the fourth is wholly an opening of the first.
_ROWS = ((3, 4, 5, 6, 7, 8, 9, 10), (3, 4, 5, 6, 7, 11, 3, 4, 5), (3, 4, 9, 8, 7, 6), (3, 4, 5, 6, 7))


@dataclass(frozen=True)
class SharingPlan:
    """It says on what terms a backbone's rows can share their openings.

    Attributes:
        needs_same_column: Rows must start in one column, even where `position_ids` are given.
        random_modules: For each, the children that lead to a module that draws random numbers in train mode.
    """

    needs_same_column: bool
    random_modules: tuple[tuple[str, ...], ...]


def _inputs(twin: nn.Module, is_staggered: bool) -> Arguments:
    tokens = torch.zeros((len(_ROWS), SHAPE[1]), dtype=torch.long)
    for number, row in enumerate(_ROWS):
        start = number if is_staggered else 0
        tokens[number, start : start + len(row)] = torch.tensor(row)
    mask = (tokens != 0).long()
    given = {"input_ids": tokens, "attention_mask": mask, "use_cache": False}
    given |= {"position_ids": (mask.cumsum(1) - 1).clamp_min(0)} if is_staggered else {}
    return Arguments.of(twin, (), {name: x for name, x in given.items() if name in parameter_names(twin)})


@contextmanager
def _noting_draws(twin: nn.Module) -> Iterator[set[nn.Module]]:
    """Yields the modules whose own code has moved the generator."""
    found, running, states = set[nn.Module](), list[nn.Module](), [torch.get_rng_state()]

    def look() -> None:
        states.append(torch.get_rng_state())
        if not torch.equal(states.pop(0), states[0]):
            found.add(running[-1])

    def before(module: nn.Module, *_: object) -> None:
        look()
        running.append(module)

    def after(*_: object) -> None:
        look()
        running.pop()

    with ExitStack() as hooks:
        for module in twin.modules():
            hooks.enter_context(module.register_forward_pre_hook(before))
            hooks.enter_context(module.register_forward_hook(after))
        yield found


def _random_modules(twin: nn.Module, arguments: Arguments, training: bool) -> tuple[tuple[str, ...], ...]:
    set_mode(twin, training)
    with any_failure_declines(), torch.no_grad(), _noting_draws(twin) as found:
        arguments.pass_to(twin)
    return tuple(tuple(filter(None, name.split("."))) for name, x in twin.named_modules() if x in found)


def examine_sharing(
    backbone: nn.Module, plan: BackbonePlan, options: Options, executor: Executor
) -> SharingPlan:
    for layer, of_the_layer in zip(layers_at(backbone, plan.path), plan.layers, strict=True):
        for mixer in of_the_layer.mixers:
            if not mixer.strategy.can_fork:
                kind = type(unwrapped(children_of(unwrapped(layer))[mixer.name])).__name__
                raise Declined(f"{kind} cannot go on from another row's tokens")
    twin, maker = stand_in_for(backbone)
    windows, layers = limits.shrink([*maker.configs, *twin.modules()]), layers_at(twin, plan.path)
    for layer, of_the_layer in zip(layers, plan.layers, strict=True):
        for module in (layer, *(children_of(layer)[mixer.name] for mixer in of_the_layer.mixers)):
            install(module, original, None)

    def shares_rightly(arguments: Arguments) -> bool:
        tokens: Tensor = arguments["input_ids"]
        pending = start_reading(
            (len(_ROWS), SHAPE[1]), arguments["attention_mask"], None, None, tokens=tokens
        )
        assert pending is not None
        layout = lay_out(pending.result, True, prefixes=pending.result.prefixes(False, shortest=2))
        context = LayerContext(layout, options, Stats(Report()), Recompute.NONE, None, windows)
        trace, real = run_traced(twin, layers, arguments, False), tokens != 0
        # The original must give all copies of a token the same values, and we must give it those too.
        outputs = [*(call.y for call in trace.calls), trace.output]
        is_alike = all(is_close(layout.restore(layout.compact(y))[real], y[real], TOLERANCE) for y in outputs)
        return is_alike and gives_the_same(executor, twin, plan, context, trace)

    with mixers_as_defined(twin, in_a_probe=True):
        aligned = _inputs(twin, False)
        if _random_modules(twin, aligned, False) or not shares_rightly(aligned):
            raise Declined("equal tokens do not get equal values in this model")
        needs_same_column = plan.right_only or not shares_rightly(_inputs(twin, True))
        return SharingPlan(needs_same_column, _random_modules(twin, aligned, True))
