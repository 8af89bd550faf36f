"""This module runs a layer's mixer on real tokens, by the strategy that its plan has."""

from torch import Tensor, nn

from ..core.auditing import auditing, current_audit
from ..core.calls import Arguments, Result, first_of
from ..core.layer_context import LayerContext
from ..core.patch import original
from ..discovery.plans import MixerPlan
from ..modules.own_code import PaddedView


def run_mixer(
    plan: MixerPlan, context: LayerContext, module: nn.Module, /, *args: object, **kwargs: object
) -> Result:
    arguments, strategy, signature = Arguments.of(module, args, kwargs), plan.strategy, plan.signature
    context = context.on(arguments.x.device)
    if context.keeps_padding:
        strategy = PaddedView()
    elif strategy.is_attention and not context.has_usual_masks(arguments, strategy.window):
        strategy = PaddedView()
        context.stats.slow("attention keeps its padding where its mask is not one that we know.", aloud=False)
    audit = current_audit.get()
    if audit is None or signature.shares_state or strategy.keeps_padding:
        return strategy.run(signature, context, module, arguments)
    audit(
        [module],
        lambda x: first_of(strategy.run(signature, context, module, arguments.with_x(x))),
        lambda x: run_as_original(plan, context, module, arguments.with_x(x)),
        arguments.x,
    )
    with auditing(None):
        return strategy.run(signature, context, module, arguments)


def run_as_original(
    plan: MixerPlan, context: LayerContext, module: nn.Module, arguments: Arguments
) -> Tensor:
    """Returns the real tokens of what the module's own code gives on the padded batch."""
    padded = plan.signature.padded(context, arguments)
    return context.layout.compact(first_of(padded.pass_to(original, module)))
