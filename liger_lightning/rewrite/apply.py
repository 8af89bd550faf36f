"""`apply` and `revert`."""

import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .._wrappers import unwrapped
from ..ops._backend import resolve
from . import embedding, head, hub_kernels, mlp, norm, patch, rope, stack_probe, stand_in
from . import model as language_model
from .options import Options, parse
from .probe import Declined, sandbox, settings
from .report import Report
from .stack import Stack

_NOTHING_FOUND = {
    "norm": "no norm was found",
    "mlp": "no MLP was found",
    "loss": "no module takes labels and has get_output_embeddings(), as a Hugging Face language model does",
}


def apply(model: nn.Module, **options: Any) -> Report:
    """Rewrite `model`, or the models that it holds, onto fused kernels. See `Options` for the keywords.

    Only the `forward` of module instances changes: parameters, state-dict keys and classes stay as they are.
    A second call replaces the first.
    """
    return rewrite(model, parse(options))


def revert(model: nn.Module) -> None:
    """Undo `apply`. Outputs are the original's again, bit for bit."""
    _remove_patches(_checked(model))
    hub_kernels.turn_back_on(model)


def _remove_patches(model: nn.Module) -> None:
    for module in model.modules():
        patch.remove(module)


def _checked(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not a {type(model).__name__}. Pass the model itself.")
    return model


def rewrite(model: nn.Module, options: Options) -> Report:
    report = Report(backend=expected_backend(_checked(model), options.backend))
    before = [(module, found.rewrite) for module in model.modules() if (found := patch.patch_of(module))]
    _remove_patches(model)
    try:
        if hub_kernels.turn_off(model):
            report.notes.append("transformers' use_kernels is off, since its kernels would replace ours.")
        with sandbox():
            _Rewriter(model, options, report).run()
        if options.strict and report.skipped:
            raise RuntimeError(
                f"strict=True, and not all was fused. Turn those rewrites off, or strict.\n{report}"
            )
    except BaseException:
        _remove_patches(model)
        for module, earlier in before:
            patch.install(module, earlier)
        if not before:
            hub_kernels.turn_back_on(model)
        raise
    for _, reason in report.skipped:
        if reason.startswith("recompute="):  # Memory that the caller counts on is not saved.
            warnings.warn(f"liger_lightning: {reason}", stacklevel=3)
    return report


def expected_backend(model: nn.Module, backend: str) -> str:
    """The back end where the model is now. Each call chooses again, so the model may still move."""
    devices = {parameter.device for parameter in model.parameters()}
    device = next((device for device in devices if device.type == "cuda"), torch.device("cpu"))
    # A model that was asked to use Triton is taken to be on its way to a GPU.
    return resolve(
        backend, torch.device("cuda") if backend == "triton" and torch.cuda.is_available() else device
    )


class _Rewriter:
    def __init__(self, model: nn.Module, options: Options, report: Report) -> None:
        self.modules = list(model.named_modules())
        self.paths = {module: path for path, module in self.modules}
        self.options, self.report = options, report
        self.fused: Counter[str] = Counter()
        self.probed: dict[Any, Any] = {}
        self.met: set[str] = set()

    def run(self) -> None:
        for name, kind in (("norm", norm), ("rope", rope), ("mlp", mlp)):
            for path, module in self.modules if getattr(self.options, name) else ():
                if unwrapped(module) is module and kind.is_candidate(module):
                    self._attempt(name, path, partial(self._leaf, name, kind, module))
        for path, module in self.modules:
            if language_model.is_candidate(module):
                self._attempt("loss", path, partial(self._language_model, path, module))
        for name, reason in _NOTHING_FOUND.items():
            if getattr(self.options, name) and name not in self.met:
                self.report.skipped.append(("", f"{name}: {reason}"))
        if self.options.rope and "rope" not in self.met:
            self.report.notes.append("rope: no rotary embedding was found.")
        self.report.fused = {name: count for name, count in self.fused.items() if count}

    def _attempt(self, name: str, path: str, step: Callable[[], Any]) -> Any:
        self.met.add(name)
        try:
            return step()
        except Declined as reason:
            self.report.skipped.append((path, f"{name}: {reason}"))
            return None

    def _leaf(self, name: str, kind: Any, module: nn.Module) -> None:
        _require_unpatched(module)
        key = name, settings(module)
        if key not in self.probed:
            try:
                self.probed[key] = kind.recognise(module, self.options.backend)
            except Declined as reason:
                self.probed[key] = reason
        found = self.probed[key]
        if isinstance(found, Declined):
            raise found
        child, fused = found if isinstance(found, tuple) else ("", found)
        target = unwrapped(module.get_submodule(child))
        _require_unpatched(target)
        patch.install(target, fused)
        self.fused[name] += 1

    def _language_model(self, path: str, model: Any) -> None:
        _require_unpatched(model)
        options = self.options
        fuses_loss = options.loss and not options.keep_logits
        if fuses_loss:
            self._attempt("loss", path, partial(self._head, model))
        elif options.loss:
            self.report.notes.append("loss: keep_logits=True leaves it to the model, on full logits.")
        stack = None
        if options.unpad or options._fuses_blocks:
            stack = self._attempt("unpad and block", path, partial(self._stack, model))
        if stack is None and options.recompute not in ("none", "cheap"):
            reason = (
                f"recompute={options.recompute!r} has no effect here. Call gradient_checkpointing_enable()."
            )
            self.report.skipped.append((path, reason))
        if fuses_loss:
            embedding.prepare(model, model.get_output_embeddings())
        if fuses_loss or stack or options.verify:
            patch.install(model, language_model.FusedModel(model, options, self.report, stack, fuses_loss))

    def _head(self, model: Any) -> None:
        self.fused["loss"] += head.prepare(model.get_output_embeddings())

    def _stack(self, model: Any) -> Stack:
        for module in model.modules():
            # Linear layers are called as they are; anything else would be probed by its class's code alone.
            if not stand_in.widths(module):
                _require_unpatched(module)
        stack = Stack(model, stack_probe.examine(model, self.options._fuses_blocks), self.options)
        stack.install(model)
        self.fused["unpad"] += self.options.unpad
        for layer, found in (
            zip(stack.layers, stack.findings, strict=True) if self.options._fuses_blocks else ()
        ):
            self._attempt("block", self.paths[layer], partial(self._count_block, layer, found))
        note = "Packed examples (position_ids that restart at 0) never attend to each other."
        self.report.notes += [note] * (note not in self.report.notes)
        return stack

    def _count_block(self, layer: nn.Module, found: stack_probe.LayerFindings) -> None:
        if found.block is None:
            raise Declined("it is not a layer that we know")
        if not found.can_fuse(layer):
            raise Declined(
                "a child is hooked, wrapped, quantised or an adapter that we cannot fuse, so each is called"
            )
        self.fused["block"] += 1


def _require_unpatched(module: nn.Module) -> None:
    if reason := patch.foreign_patch(module):
        raise Declined(reason)
