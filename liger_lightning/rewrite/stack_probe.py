"""Find out, on a miniature of the whole model, whether its layers can run on real tokens alone."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._wrappers import plain_name, unwrapped
from . import attention, stand_in
from .attention import AttentionPattern, SegmentedAttention, first_argument
from .layer import BlockPattern, FusedLayer, block_patterns
from .layout import Carrier, Layout, SteadyShapes, plan
from .mlp import FusedActivation, FusedMlp
from .norm import FusedNorm
from .older_masks import let_layouts_through
from .patch import install, patch_of
from .probe import Declined, agrees, observe, sample
from .survey import survey

_SHAPE, _TOKENS = (2, 9), 29
KNOWN_ATTENTION = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")


@dataclass(frozen=True)
class LayerFindings:
    attention_name: str
    attention: AttentionPattern
    attention_results: int
    results: int | None
    block: BlockPattern | None

    def can_fuse(self, layer: nn.Module) -> bool:
        # Outside its own call, an FSDP unit's weights are shards, which the block would refuse.
        sharded = getattr(layer, "_is_fsdp_managed_module", False)
        return self.block is not None and (sharded or self.block.parts(layer) is not None)

    def with_window(self, window: int | None) -> "LayerFindings":
        pattern = replace(self.attention, heads=self.attention.heads._replace(window=window))
        return replace(self, attention=pattern, block=self.block and replace(self.block, attention=pattern))


def window_settings(config: Any) -> dict[str, int]:
    """The settings of a config or a module that may limit how far a token sees."""
    return {
        name: value
        for name, value in vars(config).items()
        if ("window" in name or "chunk" in name) and "layer" not in name and "pattern" not in name
        if type(value) is int and value > 0
    }


def layers_of(model: nn.Module) -> nn.ModuleList:
    lists = [
        module
        for module in model.modules()
        if isinstance(module, nn.ModuleList)
        and len(module)
        and all(_attention_name(unwrapped(m)) for m in module)
    ]
    if len(lists) != 1:
        raise Declined("it has no single list of layers whose attention we know")
    return lists[0]


def _attention_name(layer: nn.Module) -> str | None:
    names = [name for name, child in layer.named_children() if attention.projections(unwrapped(child))]
    return names[0] if len(names) == 1 else None


def _miniature(model: Any, wide_norms: bool) -> tuple[Any, dict[int, int]]:
    """The stand-in, and the real window for each small one that it has."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    found = stand_in.widths(head)
    if found is None or model.config._attn_implementation not in KNOWN_ATTENTION:
        raise Declined(f"its attention is {model.config._attn_implementation!r}, or its head is not linear")

    def special(module: nn.Module) -> nn.Module | None:
        if module is head:
            return stand_in.linear(stand_in.WIDTH, _TOKENS)
        if module is embedding:
            return stand_in.embedding(module, _TOKENS)
        module = unwrapped(module)
        return attention.miniature(module, wide_norms) if attention.projections(module) else None

    twin = stand_in.miniature(model, found[0], special)
    config = stand_in.replace_config(twin, model.config)
    config.output_attentions = config.output_hidden_states = False
    if config._attn_implementation != "sdpa":
        config._attn_implementation = "eager"
    # Modules keep copies of the config's windows, which a short probe would never reach.
    small: dict[int, int] = {}
    for holder in (config, *twin.modules()):
        for name, real in window_settings(holder).items():
            setattr(holder, name, small.setdefault(real, 3 + len(small)))
    if len(small) > _SHAPE[1] - 4:
        raise Declined("it has more window sizes than a probe can tell apart")
    return twin, {short: real for real, short in small.items()}


def _logits(twin: Any, tokens: Tensor, mask: Tensor | None) -> Tensor:
    # Far-off positions show any scaling that sets in with length.
    positions = torch.arange(_SHAPE[1])[None] + 10**6
    return twin(
        input_ids=tokens, attention_mask=mask, position_ids=positions, use_cache=False, return_dict=True
    ).logits


def _layout(mask: Tensor | None) -> Layout:
    return plan(survey(_SHAPE, mask, None, None, 0), True, torch.device("cpu"), SteadyShapes())


def _same(module: nn.Module, kwargs: dict[str, Any], candidates: Any, run: Any) -> Any:
    """The first candidate for which `run(candidate, x)` is what the module returns."""

    def theirs(x: Tensor) -> Tensor:
        y = module(x, **kwargs)
        return y if isinstance(y, Tensor) else y[0]

    # The large input shows clamps and caps. Its softmax is too sharp for gradients to be compared.
    x, large = sample(*_SHAPE, stand_in.WIDTH), sample(*_SHAPE, stand_in.WIDTH, scale=50)
    seen, seen_large = observe(partial(theirs, x), [x]), observe(partial(theirs, large))
    for candidate in candidates:
        if agrees(seen, partial(run, candidate, x), [x]) and agrees(
            seen_large, partial(run, candidate, large), (), 2e-3
        ):
            return candidate
    return None


def _examine_layer(
    layer: nn.Module, calls: dict[nn.Module, Any], windows: list[int], blocks: bool
) -> LayerFindings:
    name, dense = _attention_name(layer), _layout(None)
    assert name is not None
    module = layer.get_submodule(name)
    if layer not in calls or module not in calls:
        raise Declined("one of its layers did not run")
    (layer_kwargs, results), (kwargs, attention_results) = calls[layer], calls[module]
    pattern = _same(
        module,
        kwargs,
        attention.patterns(module, kwargs, windows),
        lambda pattern, x: pattern.run(module, x, dense, kwargs, "torch", "torch"),
    )
    if pattern is None or attention_results is None:
        raise Declined(f"{type(module).__name__} does something that our attention does not")

    def run_block(block: BlockPattern, x: Tensor) -> Any:
        return block.run(layer, x, dense, layer_kwargs, "none", "torch")

    block = _same(layer, layer_kwargs, block_patterns(layer, name, pattern), run_block) if blocks else None
    return LayerFindings(name, pattern, attention_results, results, block)


def examine(model: Any, blocks: bool) -> list[LayerFindings]:
    has_qk_norms = any("q_norm" in module._modules for module in layers_of(model).modules())
    try:
        return _examine(model, blocks, wide_norms=False)
    except Declined:
        # Their real width may be hidden in a shard. A stand-in with the wrong one cannot run.
        with suppress(Declined):
            if has_qk_norms:
                return _examine(model, blocks, wide_norms=True)
        raise


def _examine(model: Any, blocks: bool, wide_norms: bool) -> list[LayerFindings]:
    twin, windows = _miniature(model, wide_norms)
    layers, tokens = layers_of(twin), torch.randint(_TOKENS, _SHAPE)
    mask = torch.ones(_SHAPE, dtype=torch.long)
    mask[0, :2] = mask[1, 3] = mask[1, 7:] = 0
    weight = twin.get_input_embeddings().weight
    expected = observe(lambda: _logits(twin, tokens, mask)[mask == 1], [weight])

    calls: dict[nn.Module, Any] = {}

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if module in calls or len(args) > 1 or first_argument(args, kwargs).shape[:2] != _SHAPE:
            raise Declined("its layers are not called once each, with keywords, on (batch, length, width)")
        rest = {name: value for name, value in kwargs.items() if name != "hidden_states"}
        calls[module] = rest, None if isinstance(result, Tensor) else len(result)

    watched = [*layers, *(layer.get_submodule(_attention_name(layer) or "") for layer in layers)]
    hooks = [module.register_forward_hook(record, with_kwargs=True) for module in watched]
    with torch.no_grad():
        observe(lambda: _logits(twin, tokens, None))
    for hook in hooks:
        hook.remove()

    # The block reads the forms of its norms and MLP from their rewrites.
    for path, real in layers_of(model).named_modules() if blocks else ():
        fused = getattr(patch_of(real), "rewrite", None)
        if isinstance(fused, FusedNorm | FusedMlp | FusedActivation):
            with suppress(AttributeError):  # A wrapper's copy, which the stand-in does not have.
                install(layers.get_submodule(plain_name(path)), replace(fused, backend="torch"))
    findings = [_examine_layer(layer, calls, list(windows), blocks) for layer in layers]

    let_layouts_through(twin, layers)
    carrier = Carrier.of(_layout(mask))
    # A layer whose block must be passed over, as for some adapters, runs its own code on the layout.
    for as_blocks in {False, blocks}:
        for number, (layer, found) in enumerate(zip(layers, findings, strict=True)):
            segmented = SegmentedAttention(found.attention, found.attention_results, "torch", "torch")
            install(layer.get_submodule(found.attention_name), segmented)
            block = found.block if as_blocks else None
            install(layer, FusedLayer(number, layer is layers[-1], found.results, block, "cheap", "torch"))
        if not agrees(expected, lambda: _logits(twin, tokens, carrier)[mask == 1], [weight], 2e-4):
            raise Declined("it gives other results on real tokens alone than on the padded batch")
    return [found.with_window(windows.get(found.attention.heads.window or 0)) for found in findings]
