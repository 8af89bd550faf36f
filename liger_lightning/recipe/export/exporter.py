"""Writes an export a layer at a time from the model as it stands, which goes on training unchanged."""

import contextlib
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import save_file

from ..data.feed import Feed
from ..errors import RecipeError
from ..model.placed import PlacedModel
from ..model.spec import ModelSpec
from ..storage.atomic import sync
from . import consent, proof, snapshot
from .card import write_model_card
from .export_format import KEPT_ADAPTERS, ExportFormat, plain_skeleton
from .failures import explained
from .merging import Tensors
from .model_writer import ModelWriter
from .publishing import drafting, publish
from .rounding import to_host
from .trained import TrainedModel

T = TypeVar("T")
_MEDUSA_FORMAT = 1


class Exporter:
    """Writes and proves exports. Every rank makes every call, and rank 0 writes.

    Make it before a step is taken or a checkpoint is loaded: the proof measures the update from that moment.
    `companions` is the folder that will hold the run's snapshot by the time of the first export.
    """

    def __init__(
        self, form: ExportFormat, spec: ModelSpec, feed: Feed, trainee: PlacedModel, companions: Path
    ) -> None:
        self._form, self._spec, self._companions = form, spec, companions
        self._trained, self._ranks = TrainedModel(spec, trainee), trainee.placement.ranks
        self._batch = proof.proof_batch(feed)
        try:
            self._start = self._score(self._trained.exact_logits)
        except RecipeError as error:
            if feed.processor and feed.processor.settings.processor_kwargs:
                raise RecipeError(
                    f"the model fails on the first rows ({error}). Its tower may take only one size of "
                    "image, so try without `images.processor_kwargs`."
                ) from None
            raise RecipeError(
                f"an export could not be proved, since the model does not run in fp32 ({error}). "
                "Set `callbacks.hf_checkpointer: false`."
            ) from None

    def export(
        self,
        folder: Path,
        facts: Mapping[str, object],
        run_id: str | None,
        between: Callable[[], None] = lambda: None,
    ) -> str:
        """Returns lines to print. `facts` go on the card. `between` runs between layers, and may raise."""
        try:
            with contextlib.ExitStack() as stack:
                draft = self._on_main(lambda: stack.enter_context(drafting(folder)))
                self._write(draft, folder, between)
                between()
                result = self._prove(draft)
                if not result.passes:
                    rejected = folder.with_name(folder.name + ".rejected")
                    self._on_main(lambda: publish(draft, rejected, run_id))
                    nearer = ", so it is nearer to the base" if result.is_nearer_to_start else ""
                    raise RecipeError(f"its {result}{nearer}; it is left in {rejected}")
                facts = {**facts, "checked": str(result)}
                self._on_main(lambda: write_model_card(draft, self._spec, self._form.apart, facts))
                self._on_main(lambda: publish(draft, folder, run_id))
                if self._spec.settings.trust_remote_code:
                    self._on_main(lambda: consent.remember_export(folder))
        except RecipeError as error:
            raise RecipeError(f"the export to {folder} failed ({str(error).rstrip('.')}).") from None
        lines = f"Model: {folder}\n  Loaded again, its {result}"
        if result.update and result.kept is None:
            lines += "\n  For an update this small, export with callbacks.hf_checkpointer.precision=float32"
        return lines

    def _on_main(self, action: Callable[[], T]) -> T:
        return self._ranks.on_main(explained()(action))

    def _write(self, draft: Path, destination: Path, between: Callable[[], None]) -> None:
        form, settings = self._form, self._spec.settings
        if form.own_base:
            self._write_model(draft / "base", between)
            self._write_adapters(draft, form.dtype, str(destination / "base"))
        elif form.apart:
            self._write_adapters(draft, form.dtype, settings.pretrained_model_name_or_path)
        else:
            self._write_model(draft, between)
            if settings.peft_config is not None:
                # In a folder of their own, since transformers would take adapters at the top for the model.
                base = None if self._spec.why_base_differs else settings.pretrained_model_name_or_path
                self._write_adapters(draft / KEPT_ADAPTERS, None, base)
        self._write_heads(draft / "medusa")

        def finish() -> None:
            for place in (draft, draft / "base") if form.own_base else (draft,):
                snapshot.copy_into(place, self._companions)
            for path in draft.rglob("*"):  # The proof cannot release pages that wait to be written.
                sync(path)

        self._on_main(finish)

    def _write_model(self, folder: Path, between: Callable[[], None]) -> None:
        spec, trained = self._spec, self._trained
        prefix = trained.prefix + ("" if spec.settings.peft_config is None else "base_model.model.")
        writers: list[ModelWriter] = []  # It stays empty on the other ranks.
        self._on_main(lambda: writers.append(ModelWriter(self._form, trained, prefix, folder)))

        def add(tensors: Tensors, packed: Tensors) -> None:
            writers[0].add(tensors, packed)

        for names in trained.names_by_layer(plain_skeleton(spec), prefix).values():
            between()
            kept = [name for name in names if self._form.apart and name in trained.placed.packed]
            packed: Tensors = {name: trained.placed.packed_weight(name) for name in kept}
            self._on_main(partial(add, trained.gather(names, prefix), packed))
        self._on_main(lambda: writers[0].finish())

    def _write_adapters(self, folder: Path, dtype: torch.dtype | None, base: str | None) -> None:
        spec, placed, prefix = self._spec, self._trained.placed, self._trained.prefix
        model = spec.on_meta()
        state = model.state_dict()
        frozen = {name for name in placed.weights if name not in placed.trained and ".default" not in name}
        names = [prefix + name for name in state if placed.first_names[prefix + name] not in frozen]
        tensors = self._trained.gather(names, prefix)
        config = model.active_peft_config
        config.base_model_name_or_path = base
        config.revision = None if spec.why_base_differs else spec.settings.revision
        if isinstance(config.target_modules, set):  # A set's order differs from one process to the next.
            config.target_modules = sorted(config.target_modules)
        if self._form.own_base:  # peft would change that base a second time as it loads.
            config.layer_replication = None
            config.init_lora_weights = spec.adapters_change_base or config.init_lora_weights
        # peft fills in a missing name from the model's.
        model.get_base_model().name_or_path = base

        def write() -> None:
            ready = {
                name: to_host(x, dtype, placed.first_names[prefix + name]) for name, x in tensors.items()
            }
            model.save_pretrained(folder, state_dict=state | ready, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # peft's card is a blank form.

        self._on_main(write)

    def _write_heads(self, folder: Path) -> None:
        """Writes Medusa's heads under the names of its own release. The base model is the folder above."""
        if not (names := [name for name in self._trained.placed.shapes if name.startswith("medusa.")]):
            return
        tensors = self._trained.gather(names, "medusa.")
        dtype = self._form.dtype or self._spec.base_skeleton.dtype

        def write() -> None:
            folder.mkdir()
            ready = {name: to_host(value, dtype, name) for name, value in tensors.items()}
            save_file(ready, folder / "medusa_lm_head.safetensors", {"format": "pt"})
            heads = len({name.partition(".")[0] for name in ready})
            config = {"format_version": _MEDUSA_FORMAT, "medusa_num_heads": heads, "medusa_num_layers": 1}
            (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

        self._on_main(write)

    def _score(self, logits: Callable[[dict[str, torch.Tensor]], torch.Tensor]) -> torch.Tensor:
        """Gives rank 0 the proof batch's logits. The other ranks help only if they hold shards."""
        found = [torch.empty(0)]

        def run() -> None:
            found[0] = logits(self._batch)

        if self._trained.placed.placement.is_sharded:
            explained()(run)()
        else:
            self._on_main(run)
        return found[0] if self._ranks.is_main else torch.empty(0)

    def _prove(self, draft: Path) -> proof.ProofResult:
        placed, placement = self._trained.placed, self._trained.placed.placement
        rounded = placement.half_dtype if placed.packed else placement.gathered_dtype
        computed = rounded or self._spec.base_skeleton.dtype
        exact, trained = self._score(self._trained.exact_logits), self._score(self._trained.logits)
        references = proof.ReferenceLogits(self._start, exact, trained, computed)

        def compare() -> proof.ProofResult:
            model = proof.load_export(draft, self._spec, draft / "base" if self._form.own_base else None)
            dtype = self._form.dtype or computed
            return proof.compare(model, self._batch, references, dtype, self._ranks.device)

        return self._on_main(compare)
