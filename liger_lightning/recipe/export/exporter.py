"""Writes an export a layer at a time from the model as it stands, which goes on training unchanged."""

import contextlib
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import save_file

from ... import distributed
from ...rewrite.runtime.fp8.choice import without_fp8
from ..data.feed import Feed
from ..errors import RecipeError, first_line
from ..model import four_bit
from ..model.blueprint import Blueprint
from ..model.placed import Placed
from ..model.pretrained import PretrainedFiles
from ..model.towers import Wrapper, find_wrapper
from ..storage.atomic import PARTIAL, commit, remove, sync
from ..storage.pieces import whole
from . import companions, proof
from .adapters import Tensors, without_adapters
from .form import Form, plain_skeleton
from .weight_files import WeightFiles

T = TypeVar("T")
_MEDUSA_FORMAT = 1
_SMALLEST_FILE, _LARGEST_FILE = 1 << 25, 5 * 10**9
_FILES_FOR_EACH_SHARD = 4


class Exporter:
    """Every rank makes every call. Rank 0 writes."""

    def __init__(self, form: Form, blueprint: Blueprint, tokenizer: Any, feed: Feed, trainee: Placed) -> None:
        self._form, self._blueprint, self._tokenizer, self._trainee = form, blueprint, tokenizer, trainee
        self._ranks, self._batch = trainee.placement.ranks, proof.proof_batch(feed)
        self._generation = companions.generation_config(blueprint, tokenizer, feed)
        self._processor = self._ranks.on_main(lambda: companions.processor_files(blueprint, tokenizer))
        first = next(iter(blueprint.skeleton.state_dict()))
        self._prefix = "" if first in trainee.shapes else "model."  # Of the model's names, in a holder.

    def export(self, folder: Path, facts: dict[str, Any], between: Callable[[], None] = lambda: None) -> str:
        """`facts` go on the card. `between` runs between layers, and may raise. Returns a line to print."""
        draft = folder.with_name(folder.name + PARTIAL)
        own_base = draft / "base" if self._form.own_base else None
        try:
            self._on_main(lambda: remove(draft))
            self._on_main(lambda: draft.mkdir(parents=True))
            if own_base or not self._form.apart:
                self._write_model(own_base or draft, between)
            if self._form.apart:
                self._write_adapters(draft, folder / "base" if own_base else None)
            self._write_heads(draft / "medusa")
            self._on_main(lambda: self._write_companions(draft, own_base))
            between()
            error, allowed = self._prove(draft, own_base)
            summary = (
                f"logits differ from the trained model's by {error:.1e}; rounding explains {allowed:.1e}"
            )
            if not error <= allowed:
                rejected = folder.with_name(folder.name + ".rejected")
                self._on_main(lambda: commit(draft, rejected))
                raise RecipeError(f"its {summary}; it is left in {rejected}")
            facts = facts | {"checked": summary}
            self._on_main(
                lambda: companions.write_model_card(draft, self._blueprint, self._form.apart, facts)
            )
            self._on_main(lambda: commit(draft, folder))
        except RecipeError as error:
            raise RecipeError(f"the export to {folder} failed ({error}).") from None
        finally:
            if self._ranks.is_main:
                remove(draft)
        return f"Model: {folder}\n  Loaded again, its {summary}"

    def _on_main(self, action: Callable[[], T]) -> T:
        return self._ranks.on_main(_explained()(action))

    def _gather(self, names: list[str], prefix: str) -> Tensors:
        """Rank 0 gets them, by their names after `prefix`. A tied weight is gathered once."""
        found, firsts = {}, self._trainee.first_names
        for first in dict.fromkeys(firsts[name] for name in names):
            value = self._trainee.whole(first)
            found[first] = value if self._ranks.is_main else value.new_empty(0)
        return {name.removeprefix(prefix): found[firsts[name]] for name in names}

    def _for_file(self, value: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
        return value.to("cpu", dtype if value.is_floating_point() else None, copy=True).contiguous()

    def _write_model(self, folder: Path, between: Callable[[], None]) -> None:
        blueprint, plain = self._blueprint, plain_skeleton(self._blueprint)
        base, trained = blueprint.base_skeleton, self._trainee.shapes
        prefix = self._prefix + ("" if base is blueprint.skeleton else "base_model.model.")
        layers = set(distributed.units(plain))
        paths = [f"{prefix}{path}." for path, module in plain.named_modules() if module in layers]
        groups: dict[str, list[str]] = {path: [] for path in ["", *paths]}
        for name in filter(lambda name: name.startswith(prefix), trained):
            groups[next((path for path in paths if name.startswith(path)), "")].append(name)

        wrapper, tower = self._wrapper(plain) if self._ranks.is_main else (None, {})
        skeleton = (wrapper.skeleton if wrapper else plain).to(self._form.dtype or plain.dtype)
        skeleton.generation_config = self._generation
        files, buffers = (
            WeightFiles(skeleton, folder, self._file_bytes(skeleton)),
            dict(plain.named_buffers()),
        )

        # Under adapters that are kept apart, 4-bit weights are written as they are.
        packed = {
            name.removeprefix(prefix).replace(".base_layer", ""): layer.weight
            for name, layer in self._trainee.packed.items()
            if self._form.apart
        }
        published = wrapper.names.__getitem__ if wrapper else str
        if packed:
            names = {published(name).removesuffix(".weight") for name in packed}
            like = next(iter(packed.values()))
            skeleton.config.quantization_config = four_bit.settings(skeleton, names, skeleton.dtype, like)

        def add(tensors: Tensors) -> None:
            ready: Tensors = {}
            for name, value in without_adapters(base, tensors, merge=not self._form.apart):
                dtype = self._form.dtype or (value if name in tensors else plain).dtype
                if name in packed:
                    stored = four_bit.stored_form(published(name), packed[name])
                    ready |= {key: self._for_file(x, None) for key, x in stored.items()}
                else:
                    ready[published(name)] = self._for_file(value, None if name in buffers else dtype)
            files.add(ready)

        for group in groups.values():
            between()
            self._on_main(partial(add, self._gather(group, prefix)))

        def finish() -> None:
            files.add({name: self._for_file(whole(x), skeleton.dtype) for name, x in tower.items()})
            files.finish()

        self._on_main(finish)

    def _wrapper(self, plain: Any) -> tuple[Wrapper | None, dict[str, Any]]:
        """The wrapper that the model was loaded out of, with the tensors that were left in its files."""
        blueprint = self._blueprint
        if not (blueprint.settings.pretrained and (wrapper := find_wrapper(blueprint.config, plain))):
            return None, {}
        files, own = PretrainedFiles(blueprint.settings), set(wrapper.names.values())
        shapes = {name: x.shape for name, x in wrapper.skeleton.state_dict().items() if name not in own}
        tower = {name: files.find(wrapper.skeleton, name, shape) for name, shape in shapes.items()}
        if missing := [name for name, found in tower.items() if found is None]:
            print(
                f"Notice: the export is the language model alone, since {missing[0]} was not found",
                flush=True,
            )
            return None, {}
        return wrapper, tower

    def _file_bytes(self, skeleton: Any) -> int:
        placement = self._trainee.placement
        if not placement.is_sharded:
            return _LARGEST_FILE
        share = sum(x.nbytes for x in skeleton.parameters()) // (placement.shards * _FILES_FOR_EACH_SHARD)
        return min(max(share, _SMALLEST_FILE), _LARGEST_FILE)

    def _write_adapters(self, folder: Path, own_base: Path | None) -> None:
        trainee, settings, model = self._trainee, self._blueprint.settings, self._blueprint.hollow()
        state = model.state_dict()
        frozen = {name for name in trainee.weights if name not in trainee.trained and ".default" not in name}
        names = [
            self._prefix + name for name in state if trainee.first_names[self._prefix + name] not in frozen
        ]
        tensors = self._gather(names, self._prefix)
        config = model.active_peft_config
        config.base_model_name_or_path = str(own_base or settings.pretrained_model_name_or_path)
        config.revision = None if own_base else settings.revision
        if own_base:  # peft would change that base a second time as it loads.
            config.layer_replication = None
            config.init_lora_weights = self._blueprint.adapters_change_base or config.init_lora_weights

        def write() -> None:
            ready = {name: self._for_file(value, self._form.dtype) for name, value in tensors.items()}
            model.save_pretrained(folder, state_dict=state | ready, save_embedding_layers=False)

        self._on_main(write)

    def _write_heads(self, folder: Path) -> None:
        """Under the file and key names of Medusa's own release. The base model is the folder above."""
        if not (names := [name for name in self._trainee.shapes if name.startswith("medusa.")]):
            return
        tensors, dtype = (
            self._gather(names, "medusa."),
            self._form.dtype or self._blueprint.base_skeleton.dtype,
        )

        def write() -> None:
            folder.mkdir()
            ready = {name: self._for_file(value, dtype) for name, value in tensors.items()}
            save_file(ready, folder / "medusa_lm_head.safetensors", {"format": "pt"})
            heads = len({name.partition(".")[0] for name in ready})
            config = {"format_version": _MEDUSA_FORMAT, "medusa_num_heads": heads, "medusa_num_layers": 1}
            (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

        self._on_main(write)

    def _write_companions(self, folder: Path, own_base: Path | None) -> None:
        for place in filter(None, (folder, own_base)):
            self._tokenizer.save_pretrained(place)
            self._generation.save_pretrained(place)
            for name, content in self._processor.items():
                (place / name).write_bytes(content)
        for path in folder.rglob("*"):  # Pages that wait to be written cannot be released.
            sync(path)

    def _prove(self, folder: Path, own_base: Path | None) -> proof.Comparison:
        placement, device = self._trainee.placement, self._ranks.device

        def score(module: Any) -> torch.Tensor:
            with torch.autocast(device.type, enabled=False), without_fp8(module):
                return proof.logits_of(module.model if self._prefix else module, self._batch, device)

        def compare(trained: torch.Tensor | None) -> proof.Comparison:
            trained = self._trainee.at_rest(score) if trained is None else trained
            model = proof.load_export(folder, self._blueprint, own_base)
            rounded = placement.half_dtype if self._trainee.packed else placement.gathered_dtype
            computed = rounded or self._blueprint.base_skeleton.dtype
            return proof.compare(
                model, self._batch, trained, {self._form.dtype or computed}, computed, device
            )

        return self._on_main(partial(compare, self._trainee.at_rest(score) if placement.is_sharded else None))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """A full disk, transformers and peft fail with errors of many types."""
    try:
        yield
    except RecipeError:
        raise
    except Exception as error:
        raise RecipeError(f"{type(error).__name__}: {first_line(error)}") from error
