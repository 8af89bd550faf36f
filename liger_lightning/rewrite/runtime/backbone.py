"""The rewrite of a backbone, the module that owns the layers: decide for each batch how they run."""

import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._compat.modules import children_of, hooks_of, is_fsdp_unit
from ..._compat.tensors import BUILT_IN_SDPA, not_compiled
from ..._compat.wrappers import unwrapped
from ...block.recompute import Recompute
from ..core import layout
from ..core.auditing import current_audit
from ..core.batch_info import BatchInfo
from ..core.calls import Arguments, parameter_names
from ..core.declined import Declined
from ..core.forward_context import (
    ForwardContext,
    asks_for,
    current_forward,
    inputs_of,
    is_cached,
    read_batch_if_plain,
)
from ..core.hooks import any_must_run, any_watches, is_hooked
from ..core.layer_context import LayerContext
from ..core.masks import GivenMasks
from ..core.options import Options
from ..core.patch import foreign_patch, install, original, patch_of
from ..core.stats import Stats
from ..discovery.backbone import examine, path_to_layers
from ..discovery.leaves import rewrite_leaves
from ..discovery.plans import BackbonePlan, LayerPlan, layers_at
from ..modules.linear.readers import crosses_tokens
from ..probing.fingerprint import (
    MOST_CHANGES_IN_A_ROW,
    Watch,
    down_to_linears,
    forget_changed_classes,
    verdict,
)
from . import offload, recompute
from .backbone_call import EXECUTOR, BackboneCall, run_unpacked
from .fp8.choice import converted
from .graphs.runner import GraphRunner
from .layer import LEAVES_THE_BLOCK, CheckpointedLayer

# Arguments whose meaning we know. Any other one, unless it is None or False, may change what attention does.
_UNDERSTOOD = {
    *(
        "input_ids",
        "inputs_embeds",
        "attention_mask",
        "position_ids",
        "labels",
        "shift_labels",
        "return_dict",
    ),
    *(
        "logits_to_keep",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "per_layer_inputs",
    ),
}
# Collators that pack rows send these beside `position_ids`, with the same meaning.
_PACKING_HINTS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
_NEVER = ("output_attentions", "is_causal", "use_cache", "cache", "past_key_values", "cache_params")


class FusedBackbone:
    def __init__(self, backbone: nn.Module, options: Options, stats: Stats) -> None:
        self.options = options
        self.stats, self.steady = stats, layout.SteadyShapes()
        self.plan: BackbonePlan | None = None
        self.watch: Watch | None = None
        self.planner: recompute.RecomputePlanner | None = None
        self.graphs = GraphRunner(options, stats)
        self.declined = ""
        self.changes = 0
        self.padding_is_read = self.linears_cross = False
        # From a trainer that calls the backbone itself, for the next call.
        self.announced: ForwardContext | None = None
        self._probe(backbone)

    def _probe(self, backbone: nn.Module) -> None:
        options, path = self.options, path_to_layers(backbone)
        self.plan = self.watch = self.planner = None
        try:
            if path is None or self.changes > MOST_CHANGES_IN_A_ROW:
                raise Declined("it has no list of layers" if path is None else "it changes at every call")
            self.plan = verdict(
                examine,
                backbone,
                path,
                Options(backend="torch", block=options._fuses_blocks, delta_rule=options.delta_rule),
                EXECUTOR,
            )
        except Declined as reason:
            self.declined = str(reason)
        for number, layer in enumerate(map(unwrapped, layers_at(backbone, path)) if path else ()):
            mixers = self.plan.layers[number].mixers if self.plan else ()
            for module in (unwrapped(children_of(layer)[x.name]) for x in mixers):
                if patch_of(module) is None:
                    install(module, original, options)
            if self.plan is not None or (
                options.recompute not in ("none", "cheap") and not foreign_patch(layer)
            ):
                install(
                    layer,
                    original
                    if options.recompute in ("none", "cheap")
                    else CheckpointedLayer(Recompute(options.recompute)),
                    options,
                )

    def counts(self, backbone: nn.Module) -> Iterator[tuple[nn.Module, str | None, str | None]]:
        """Each layer, what the report calls it, and what keeps it from being a block."""
        assert self.plan is not None
        for layer, plan in zip(
            map(unwrapped, layers_at(backbone, self.plan.path)), self.plan.layers, strict=True
        ):
            # Outside its own call, an FSDP unit's weights are shards, which the block would refuse.
            usable = [
                x for x in (plan.whole, *plan.halves) if x and (is_fsdp_unit(layer) or x.can_run(layer))
            ]
            kind = "block" if plan.whole in usable else plan.kind(len(usable))
            is_known = plan.whole is not None or plan.kind(len(plan.halves)) == "block"
            yield (
                layer,
                kind,
                None if kind == "block" else LEAVES_THE_BLOCK if is_known else _what_is_foreign(layer, plan),
            )

    def _refresh(self, backbone: nn.Module) -> None:
        """Probe again if anything that the plan rests on has changed."""
        if self.plan is None or (self.watch is not None and self.watch.holds(backbone)):
            self.changes = 0
            return
        before, is_first = self.plan, self.watch is None
        self._probe(backbone)
        self.changes = 0 if self.plan is before else self.changes + 1
        if not is_first or self.plan != before:
            with self.stats.forward(counted=False):
                list(rewrite_leaves(backbone, self.options, self.stats))
        if self.plan != before:
            outcome = "were probed again" if self.plan else f"keep their padding: {self.declined}"
            self.stats.warn_once(
                f"the model's layers or their settings have changed since the rewrite, and {outcome}."
            )
        if self.plan is not None:
            embedding = backbone.get_input_embeddings()  # type: ignore[operator]
            watched = [
                module
                for child in backbone.children()
                if child is not embedding
                for module in child.modules()
            ]
            kinds = {type(module): module for module in reversed(watched)}
            self.linears_cross = any(map(crosses_tokens, kinds.values()))
            self.hooks = [table for module in watched for table in hooks_of(module)]
            # The last norm is given zeros at pad positions. Embeddings and angles get the batch itself.
            parts = [x for name, x in backbone.named_children() if "norm" in name or name.startswith("ln")]
            parts.append(layers_at(backbone, self.plan.path))
            self.watch = Watch(backbone, [module for part in parts for module in down_to_linears(part)])

    @not_compiled
    def __call__(self, backbone: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments.of(backbone, args, kwargs)
        caller, self.announced = self.announced or current_forward.get() or ForwardContext(), None
        if is_cached(arguments) and not caller.labelled:
            return original(backbone, *args, **kwargs)
        caller.reached = True
        with self.stats.forward():
            forget_changed_classes()
            self._refresh(backbone)
            batch = self._survey(backbone, arguments, caller)
            if batch is None:
                if caller.labelled:
                    self.stats.slow(
                        "layers run unfused, because the mask or the positions are not 2-D.", False
                    )
                return original(backbone, *args, **kwargs)
            wants_no_cache = caller.labelled or batch.packed or self.options.unpad == "always"
            if (
                wants_no_cache
                and not (batch.jumps or is_cached(arguments))
                and "use_cache" in parameter_names(backbone)
            ):
                arguments = arguments.changed({"use_cache": False})
            return self._run(backbone, arguments, caller, batch)

    def _survey(self, backbone: nn.Module, arguments: Arguments, caller: ForwardContext) -> BatchInfo | None:
        inputs, mask, positions = (
            inputs_of(arguments),
            arguments.get("attention_mask"),
            arguments.get("position_ids"),
        )
        if inputs is None or (self.plan is None and caller.model is None):
            return None
        if positions is None or (positions.ndim == 3 and caller.model is not None):
            positions = caller.positions
        is_wanted = caller.labelled or self.options.unpad == "always" or positions is not None
        if not is_wanted and (self.plan is None or asks_for(backbone, arguments, "use_cache")):
            return None
        if _is_built(mask) and caller.model is not None:
            mask = caller.mask
        known, shape = caller.batch, (inputs.shape[0], inputs.shape[1])
        if (
            known is not None
            and known.real.shape == shape
            and mask is caller.mask
            and positions is caller.positions
        ):
            return known
        pending = read_batch_if_plain(shape, mask, positions, caller.targets, 2**62)
        return None if pending is None else pending.result

    def _obstacle(self, backbone: nn.Module, arguments: Arguments, batch: BatchInfo) -> str | None:
        """Why the call must stay as it is."""
        if batch.jumps:
            return "position_ids break off to something other than 0"
        if arguments.get("use_cache") is None and asks_for(backbone, arguments, "use_cache"):
            return "a cache is expected"
        if arguments.get("output_attentions") is None and asks_for(backbone, arguments, "output_attentions"):
            return "the config asks for attention weights"
        for name in _unusual(arguments):
            if name in _NEVER or name not in parameter_names(backbone):
                return f"the call has the argument {name}"
        if F.scaled_dot_product_attention is not BUILT_IN_SDPA:
            return "something has replaced PyTorch's attention function"
        return None

    def _why_padding_shows(
        self, backbone: nn.Module, arguments: Arguments, caller: ForwardContext, batch: BatchInfo
    ) -> str | None:
        if batch.pad_predicts:
            return (
                "a target is predicted from a pad position. Set to -100 the labels of the padding, and "
                "that of a left-padded row's first token"
            )
        if self.plan is not None and self.plan.right_only and not batch.padded_on_the_right:
            return "this model's tokens see the padding before them. Pad on the right"
        if self.linears_cross:
            return "an adapter or a linear layer mixes tokens, those of the padding too"
        if self.options.unpad == "always":
            return None
        if self.padding_is_read:
            return "the loss reads pad positions"
        model: Any = caller.model
        head = model.get_output_embeddings() if caller.labelled else None
        if is_hooked(backbone) or (head is not None and is_hooked(head)):
            return "a hook reads their output. Use unpad='always' if it reads no pad position"
        if asks_for(backbone, arguments, "output_hidden_states"):
            return "hidden states are asked for. Use unpad='always' if their pad positions are not read"
        return caller.padding_shows or (
            None if batch.targets is not None else "the labels do not fit the batch"
        )

    def _run(
        self, backbone: nn.Module, arguments: Arguments, caller: ForwardContext, batch: BatchInfo
    ) -> Any:
        stats, plan, options = self.stats, self.plan, self.options
        if obstacle := self._obstacle(backbone, arguments, batch):
            if batch.packed:
                stats.slow(f"packed examples may attend to each other, because {obstacle}.")
            elif plan is not None:
                stats.slow(f"layers run unfused and on their padding, because {obstacle}.", caller.labelled)
            return arguments.pass_to(original, backbone)
        is_built = _is_built(arguments.get("attention_mask"))
        validates_mask = plan is not None and (is_built or plan.validates_masks or bool(_unusual(arguments)))
        skips_mask = (
            plan is not None and plan.skips_mask and not validates_mask and current_audit.get() is None
        )
        if batch.packed and batch.pad_predicts:
            stats.warn_once(
                "a packed row has a target that is predicted from padding. Set its label to -100."
            )
        if batch.packed and not ((skips_mask and plan and not plan.counts_columns) or is_built):
            return self._unpack(backbone, arguments, caller, batch)
        if plan is None:
            what = (
                "packed examples may attend to each other"
                if batch.packed
                else "layers run unfused and on their padding"
            )
            stats.slow(f"{what}, because they were not recognised: {self.declined}.", batch.packed)
            return arguments.pass_to(original, backbone)
        hooks = list(filter(None, self.hooks))
        watched = any_watches(hooks)
        shows = (
            "a hook watches them. Remove it"
            if watched
            else self._why_padding_shows(backbone, arguments, caller, batch)
        )
        drop = bool(options.unpad) and not shows
        if not batch.packed and (watched or (batch.padded and shows)):
            stats.slow(f"layers run unfused and on their padding, because {shows}.", caller.labelled)
            return arguments.pass_to(original, backbone)
        has_holes = batch.padded and batch.has_holes
        if has_holes and not drop and not batch.packed:
            stats.slow(
                "layers run unfused, because unpad=False and a row has padding between its tokens.", False
            )
            return arguments.pass_to(original, backbone)
        device = inputs_of(arguments).device  # type: ignore[union-attr]
        on_host = layout.plan(batch, drop or has_holes, self.steady)
        laid = on_host.to(device)
        tokens = sum(laid.segments.lengths)
        if stats.counting:
            stats.tokens, stats.slots = stats.tokens + tokens, stats.slots + batch.real.size
        stats.note("unpad", self, int(drop or (bool(options.unpad) and not batch.padded)))
        context = LayerContext(
            laid,
            options,
            stats,
            Recompute(options.recompute),
            GivenMasks(batch, device) if validates_mask else None,
            convert_linears=converted if options.fp8 else None,
        )
        plan = replace(plan, skips_mask=skips_mask, restores=plan.restores or bool(_unusual(arguments)))
        plans_memory = options.recompute in ("auto", "offload")
        levels = self._levels(backbone, caller, laid.segments.lengths, device) if plans_memory else ()
        call = BackboneCall(
            backbone, plan, context, arguments, levels, partial(_on_gradient, weakref.ref(self))
        )
        if (
            not (options.graphs and stats.counting and torch.is_grad_enabled())
            or current_audit.get() is not None
        ):
            return call.run()
        model = caller.model if caller.model and hasattr(caller.model, "get_output_embeddings") else backbone
        return self.graphs.run(call, on_host, model, _reader(backbone, arguments, hooks))

    def _unpack(
        self, backbone: nn.Module, arguments: Arguments, caller: ForwardContext, batch: BatchInfo
    ) -> Any:
        def run(given: Arguments, real: Tensor) -> Any:
            apart = BatchInfo(real.numpy(), np.zeros(real.shape, bool), 0, False, False)
            return self._run(backbone, given, replace(caller, padding_shows=None), apart)

        plain = arguments.changed(dict.fromkeys(_PACKING_HINTS & arguments.keys()))
        try:
            return run_unpacked(layout.plan(batch, True), plain, run)
        except Declined as reason:
            self.stats.slow(f"packed examples may attend to each other, because {reason}.")
            return arguments.pass_to(original, backbone)

    def _levels(
        self, backbone: nn.Module, caller: ForwardContext, lengths: tuple[int, ...], device: torch.device
    ) -> tuple[str, ...]:
        assert self.plan is not None
        layers = layers_at(backbone, self.plan.path)
        self.planner = self.planner or recompute.RecomputePlanner(backbone, layers)
        levels = (Recompute.OFFLOAD,) * len(layers)
        if self.options.recompute == "auto":
            levels = self._chosen(caller.model or backbone, layers, lengths, device)
        if device.type == "cuda" and torch.is_grad_enabled():
            offload.require_room(self.planner.host_bytes(backbone, levels, lengths))
        return levels

    def _chosen(
        self, model: nn.Module, layers: Any, lengths: tuple[int, ...], device: torch.device
    ) -> tuple[str, ...]:
        assert self.plan is not None and self.planner is not None
        fused = [
            x.whole is not None and (is_fsdp_unit(unwrapped(y)) or x.whole.can_run(unwrapped(y)))
            for x, y in zip(self.plan.layers, layers, strict=True)
        ]
        levels = self.planner.levels(model, layers, fused, lengths, device)
        notes, choice = self.stats.report.notes, recompute.describe(levels)
        if self.stats.counting and choice not in notes:
            notes[:] = [*(note for note in notes if not note.startswith("recompute='auto' chose")), choice]
        return levels


def _reader(backbone: nn.Module, arguments: Arguments, hooks: list[Any]) -> str | None:
    """What needs each layer to be called."""
    if any_must_run(hooks):
        return "the layers have hooks, or are sharded"
    for name in ("hidden_states", "router_logits"):
        if asks_for(backbone, arguments, f"output_{name}"):
            return f"the layers' {name.replace('_', ' ')} are asked for"
    return None


def _on_gradient(reference: "weakref.ref[FusedBackbone]") -> None:
    fused = reference()
    if fused is None or fused.options.unpad == "always":
        raise RuntimeError(
            "A gradient reached a pad position, which unpad='always' never computed. Mask the padding out of "
            "the loss, or use unpad=True."
        )
    fused.padding_is_read = True
    fused.stats.warn_once(
        "the loss reads pad positions, which this step had not computed. Later steps keep their padding. "
        "Mask it out of the loss, or use unpad=False."
    )


def _is_built(mask: Any) -> bool:
    return mask is not None and getattr(mask, "ndim", None) != 2


def _unusual(arguments: Arguments) -> list[str]:
    known = _UNDERSTOOD | _PACKING_HINTS if arguments.get("position_ids") is not None else _UNDERSTOOD
    given = (
        name for name, x in arguments.items() if x is not None and (x is not False or name == "is_causal")
    )
    return [name for name in given if name not in known]


def _what_is_foreign(layer: nn.Module, plan: LayerPlan) -> str:
    ours = {half.patterns[0].child for half in plan.halves}
    names = [type(unwrapped(children_of(layer)[x.name])).__name__ for x in plan.mixers if x.name not in ours]
    return (
        f"{' and '.join(names)} {'run their' if names[1:] else 'runs its'} own code"
        if names
        else "it is not a layer that we know"
    )
