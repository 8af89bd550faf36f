"""This module has `apply` and `revert`."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .._compat.wrappers import plain_name, unwrapped
from ..block.recompute import Recompute
from ..ops._backend import resolve
from .core import hub_kernels, patch
from .core.calls import head_of
from .core.declined import Declined
from .core.options import Options, parse
from .core.patch import require_unpatched
from .core.report import Report
from .core.stats import Stats
from .discovery.backbone import path_to_layers, takes_a_batch
from .discovery.leaves import rewrite_leaves
from .discovery.plans import LayerPlan
from .modules.head import deferral, embedding
from .runtime.backbone import FusedBackbone
from .runtime.fp8.report import report_fp8
from .runtime.model import FusedModel, FusedWrapper, is_language_model

_NOTHING_FOUND = {
    "norm": "no norm was found",
    "mlp": "no MLP was found",
    "loss": "no module takes labels and has get_output_embeddings(), as a Hugging Face language model does",
}
_PACKING = "Packed examples (position_ids that restart at 0) never attend to each other."


def apply(model: nn.Module, **options: object) -> Report:
    """Rewrites `model`, or the models that it holds, onto fused kernels. See `Options` for the keywords.

    Only the `forward` of module instances changes: parameters, state-dict keys and classes stay as they are.
    A second call replaces the first.
    """
    return rewrite(model, parse(options)).report


def revert(model: nn.Module) -> None:
    """Undoes `apply`. Outputs are the original's again, bit for bit."""
    _remove_patches(_checked(model))
    hub_kernels.turn_back_on(model)


def _remove_patches(model: nn.Module) -> None:
    for module in model.modules():
        patch.remove(module)


def _checked(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not a {type(model).__name__}. Pass the model itself.")
    return model


def rewrite(model: nn.Module, options: Options) -> Stats:
    found = ((module, patch.patch_of(module)) for module in _checked(model).modules())
    before = [(module, earlier.rewrite, earlier.options) for module, earlier in found if earlier]
    try:
        rewriter = Rewriter(model, options)
        stats = rewriter.run()
        if options.strict and stats.report.skipped:
            raise RuntimeError(
                f"strict=True, and not all was fused. Turn those rewrites off, or strict.\n{stats.report}"
            )
    except BaseException:
        _remove_patches(model)
        for earlier in before:
            patch.install(*earlier)
        if not before:
            hub_kernels.turn_back_on(model)
        raise
    if rewriter.ignores_recompute:  # Memory that the caller counts on is not saved.
        warnings.warn(f"liger_lightning: {_no_effect(options)}", stacklevel=3)
    return stats


def _no_effect(options: Options) -> str:
    return f"recompute={options.recompute!r} has no effect here. Call gradient_checkpointing_enable()."


def expected_backend(model: nn.Module, backend: str) -> str:
    """Returns the back end where the model is now. Each call chooses again, so the model may still move."""
    devices = {parameter.device for parameter in model.parameters()}
    device = next((device for device in devices if device.type == "cuda"), torch.device("cpu"))
    # A model that was asked to use Triton is taken to be on its way to a GPU.
    return resolve(
        backend, torch.device("cuda") if backend == "triton" and torch.cuda.is_available() else device
    )


class Rewriter:
    """It rewrites a model once, and writes the report."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.model, self.options, self.ignores_recompute = model, options, False
        self.report = Report(backend=expected_backend(model, options.backend))
        self.stats = Stats(self.report, options.strict)
        self.layers: list[tuple[nn.Module, LayerPlan]] = []
        self.paths = {module: path for path, module in model.named_modules() if unwrapped(module) is module}
        self.fused: Counter[str] = Counter()
        self.met: set[str] = set()

    def run(self) -> Stats:
        _remove_patches(self.model)
        if hub_kernels.turn_off(self.model):
            self.report.notes.append(
                "transformers' use_kernels is off, since its kernels would replace ours."
            )
        for kind, path, reason in rewrite_leaves(self.model, self.options, self.stats):
            with self._attempt(kind, path):
                self._count(kind, reason)
        backbones = self._backbones() if self.options.unpad or self.options._fuses_blocks else []
        for module, path in self.paths.items():
            inside = {inner: name for name, inner in module.named_modules()} if takes_a_batch(module) else {}
            below = [
                inside[backbone] for backbone in backbones if backbone in inside and backbone is not module
            ]
            if is_language_model(module) and module not in backbones:
                with self._attempt("loss", path):
                    self._language_model(path, module, below)
            elif len(below) == 1 and not patch.foreign_patch(module):
                patch.install(module, FusedWrapper(self.options, self.stats), self.options)
        for backbone in backbones:
            with self._attempt("unpad and block", self.paths[backbone]):
                self._backbone(backbone)
        for name, reason in _NOTHING_FOUND.items():
            if (
                getattr(self.options, name)
                and name not in self.met
                and not (name == "mlp" and "experts" in self.met)
            ):
                self.report.skipped.append(("", f"{name}: {reason}"))
        if self.options.rope and "rope" not in self.met:
            self.report.notes.append("rope: no rotary embedding was found.")
        self.report.fused = {name: count for name, count in self.fused.items() if count}
        if self.options.fp8:
            report_fp8(self.stats, self.paths, self.layers)
        return self.stats

    @contextmanager
    def _attempt(self, name: str, path: str) -> Iterator[None]:
        self.met.add(name)
        try:
            yield
        except Declined as reason:
            self.report.skipped.append((path, f"{name}: {reason}"))

    def _count(self, kind: str | None, reason: str | None) -> None:
        if kind is not None and (reason is None or kind == "half_block"):
            self.fused[kind] += 1
        if reason is not None:
            raise Declined(reason)

    def _backbones(self) -> list[nn.Module]:
        """Returns the backbones to rewrite.

        An encoder's and a decoder's batches differ, so a model that has both keeps its padding.
        """
        found = [x for x in self.paths if path_to_layers(x) and not is_language_model(x)]
        for module in filter(takes_a_batch, self.paths):
            inside = set(module.modules()) & set(found)
            if len(inside) > 1 and getattr(getattr(module, "config", None), "is_encoder_decoder", False):
                found = [backbone for backbone in found if backbone not in inside]
        return found

    def _language_model(self, path: str, model: nn.Module, backbones: list[str]) -> None:
        require_unpatched(model)
        options = self.options
        fuses_loss = options.loss and not options.keep_logits
        if fuses_loss:
            with self._attempt("loss", path):
                self.fused["loss"] += deferral.prepare(head_of(model), options)
            embedding.prepare(model, head_of(model), options)
        elif options.loss:
            self.report.notes.append("loss: keep_logits=True leaves it to the model, on full logits.")
        if not backbones and (options.unpad or options._fuses_blocks):
            self.report.skipped.append(
                (path, "unpad and block: it has no single backbone with a list of layers")
            )
        if not backbones and Recompute(options.recompute).saves_memory:
            self.report.skipped.append((path, _no_effect(options)))
            self.ignores_recompute = True
        if fuses_loss or backbones or options.verify:
            below = plain_name(backbones[0]) if len(backbones) == 1 else None
            patch.install(model, FusedModel(model, options, self.stats, below, fuses_loss), options)

    def _backbone(self, backbone: nn.Module) -> None:
        require_unpatched(backbone)
        fused = FusedBackbone(backbone, self.options, self.stats)
        patch.install(backbone, fused, self.options)
        watched = fused.watched
        if watched.plan is None:
            raise Declined(watched.declined)
        self.fused["unpad"] += bool(self.options.unpad)
        self.layers += watched.layers(backbone)
        self.stats.layers = len(self.layers)
        if _PACKING not in self.report.notes:
            self.report.notes.append(_PACKING)
        for layer, kind, reason in watched.outcomes(backbone) if self.options._fuses_blocks else ():
            with self._attempt("block", self.paths[layer]):
                self._count(kind, reason)
