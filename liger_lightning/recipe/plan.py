"""Works out everything about a run that can be known, and go wrong, before a weight is read."""

import copy
import dataclasses
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from .._compat.extras import install_command
from ..distributed import tower_weights
from ..monitor.flops import flop_costs
from ..ops._fp8 import require_card
from ..rewrite.core.options import Options
from .batching import Batching
from .config import fsdp
from .config.load import locate
from .config.optimizer_rules import check_optimizer_setting
from .config.parse import Notices
from .config.schedule import Schedule
from .config.schema import Recipe
from .config.sequence_parallel import check_sequence_parallel
from .data.feed import Feed
from .data.images.processor import RowProcessor
from .data.prepare import FeedBuilder
from .data.resuming import READING_VERSION
from .data.token_clock import NoTokenClock, TokenClock
from .errors import RecipeError, require, unknown_key
from .export.card import shown_name
from .export.companions import generation_config
from .export.export_format import ExportFormat, choose_format
from .model import models
from .model.adapter_rules import check_adapters, check_four_bit
from .model.adapter_start import read_adapters, settle_adapters
from .model.adapter_targets import complete_targets, keep_adapters
from .model.adapters import add_adapters
from .model.models import LanguageModel
from .model.placement import Placement
from .model.processors import load_processor, takes_images
from .model.quantisation import layers_to_pack
from .model.spec import ModelSpec
from .model.vocabulary import plan_new_tokens
from .model.weight_groups import check_patterns, freeze
from .objectives.base import Objective, RunContext
from .objectives.grpo.objective import Grpo
from .objectives.registry import read_objective
from .prefixes import what_keeps_rows_apart
from .prompts import encode_prompts
from .ranks import Ranks
from .storage.run_folder import RunFolder


@dataclasses.dataclass
class Plan:
    """Holds a run's plan. The commands and the run loop hand each part the section that it needs."""

    recipe: Recipe
    model: ModelSpec
    tokenizer: PreTrainedTokenizerBase
    objective: Objective
    placement: Placement
    batching: Batching
    schedule: Schedule
    liger: dict[str, Any] | None
    export: ExportFormat | None

    @property
    def ranks(self) -> Ranks:
        return self.placement.ranks

    @property
    def config(self) -> PretrainedConfig:
        return self.model.config

    @property
    def skeleton(self) -> LanguageModel:
        return self.model.skeleton

    @property
    def train(self) -> Feed:
        return self.batching.train

    @property
    def eval(self) -> Feed | None:
        return self.batching.eval

    @property
    def samples_replies(self) -> bool:
        return isinstance(self.objective, Grpo)

    @cached_property
    def meta_trainee(self) -> torch.nn.Module:
        freeze(held := self.objective.hold(self.model.on_meta()), self.model.disable_grad)
        return held

    def facts(self, step: int, evaluation_loss: float | None) -> dict[str, object]:
        """Returns what a model card says of the run."""
        recipe, adapters = self.recipe, self.recipe.model.peft_config
        continued = recipe.model.pretrained_lora_id_or_path
        held_out, sign = ("held-out reward", -1) if self.samples_replies else ("held-out loss", 1)
        facts = {
            "with the adapters of": continued and shown_name(continued),
            "then the weights of": recipe.load_path and shown_name(recipe.load_path),
            "data": [shown_name(str(source.hf_name)) for source in recipe.train_loader.dataset.sources],
            "frozen weights": "in 4 bits" if self.model.packed else None,
            "objective": self.objective.keys.name,
            "trained": "every weight" if adapters is None and self.objective.keeps_activations else adapters,
            "except those that match": list(self.model.disable_grad) or None,
            "steps": f"{step} of {self.schedule.steps}, with {recipe.global_train_batch_size} rows each",
            "optimizer": f"{recipe.optimizer.name}, at a rate of up to {recipe.optimizer.lr:g}",
            held_out: evaluation_loss and round(sign * evaluation_loss, 4),
        }
        return {name: value for name, value in facts.items() if value is not None}

    def context(self, steps_done: int = 0) -> RunContext:
        shows_progress = self.recipe.progress_bar
        return RunContext(
            self.placement, self.batching, self.schedule, self.liger, shows_progress, self._ends, steps_done
        )

    def _ends(self) -> list[int]:
        ends = generation_config(self.model, self.tokenizer, self.train).eos_token_id
        return ends if isinstance(ends, list) else [ends]


def check_setting(recipe: Recipe, ranks: Ranks, notices: Notices) -> None:
    """Checks what the recipe asks of this machine and its packages."""
    other = "lightning" if recipe.trainer == "composer" else "composer"
    install = f"{install_command(recipe.trainer)}, or set trainer={other}"
    require(recipe.trainer, f"`trainer: {recipe.trainer}`", install)
    for name, settings in vars(recipe.loggers).items():
        if settings:
            require(name, f"`loggers.{name}`", f"pip install {name}")
    settle_adapters(recipe, notices)
    check_sequence_parallel(recipe, ranks)
    check_optimizer_setting(recipe, ranks.count, fsdp.shard_count(recipe.fsdp_config, ranks) > 1)
    fsdp.settle(recipe, ranks, notices)
    if recipe.precision == "amp_fp16" and recipe.model.in_bf16:
        raise RecipeError("`precision: amp_fp16` needs float32 master weights. Use `precision: amp_bf16`.")
    if fsdp.asks_for_fp8(recipe):
        try:
            require_card(ranks.device)
        except RuntimeError as error:
            raise RecipeError(str(error)) from None


def make_plan(
    recipe: Recipe, folder: Path, ranks: Ranks, notices: Notices, reading: int = READING_VERSION
) -> Plan:
    """Returns the plan. `reading` is the version of the rules for rows, which a resumed run keeps."""
    liger = liger_options(recipe, notices)
    objective = _settled_objective(recipe, folder, notices)
    config = models.load_config(recipe.model, notices)
    models.settle_attention(recipe.model, config, notices)
    base = models.build_model(recipe.model, copy.deepcopy(config), torch.device("meta"))
    tokenizer = models.load_tokenizer(recipe.tokenizer, recipe.model)
    processor = _processor_or_refusal(recipe, config, tokenizer, objective)

    @cache
    def feeds() -> tuple[Feed, Feed | None]:
        read, feed_class = objective.rows(tokenizer)
        fetches = bool(recipe.images and recipe.images.fetch_urls)
        builder = FeedBuilder(
            read, feed_class, tokenizer, recipe.seed, folder, notices, ranks, reading, processor, fetches
        )
        return builder.feeds(recipe.train_loader, recipe.eval_loader)

    if callable(processor) and feeds()[0].processor:  # The rows decide what is loaded, and what is trained.
        recipe.model.sees_images = True
        recipe.model.trains_tower = bool(recipe.images and recipe.images.train_tower)
        base = models.build_model(recipe.model, copy.deepcopy(config), torch.device("meta"))
    grown = plan_new_tokens(base, recipe.model, recipe.tokenizer, tokenizer, notices)
    embeddings = base.get_input_embeddings().num_embeddings
    keep_adapters(recipe, ranks.on_main(lambda: _starting_checkpoint(recipe)), ranks)
    complete_targets(base, recipe.model, notices)
    with torch.device("meta"):
        skeleton = add_adapters(base, recipe.model)
    placement = Placement(ranks, recipe.fsdp_config, recipe.base_precision)
    if recipe.model.peft_config is not None:
        check_adapters(skeleton, recipe.model.peft_config, liger is not None, placement, notices)
    weights_from = Path(str(recipe.load_path)) if recipe.starts_from_weights else None
    model = ModelSpec(recipe.model, config, skeleton, recipe.seed, weights_from, recipe.load_trusted, grown)
    model.adapters = read_adapters(recipe.model, skeleton)
    model.disable_grad = recipe.optimizer.frozen_patterns
    model.packed = layers_to_pack(model.base_skeleton, recipe.model, config)
    if recipe.objective and getattr(config, "output_router_logits", False):
        notices.add("output_router_logits", "no effect: an `objective` leaves the router's loss out")
    if recipe.optimizer.param_groups or recipe.optimizer.frozen_patterns:
        check_patterns(objective.hold(model.on_meta()), recipe.optimizer)
    objective.plan_models(model, tokenizer, recipe.base_precision, notices)
    check_four_bit(model, objective.frozen_model, placement, notices)
    recipe.objective = recipe.objective and objective.given()  # With its defaults, as it is stored.
    train, evaluation = feeds()
    _check_images(recipe, skeleton, train, placement, notices)
    sampling = objective.keys if isinstance(objective, Grpo) else None
    for feed in filter(None, (train, evaluation)):
        _check_fit(feed, config, embeddings)
        if sampling and 0 < (limit := position_limit(config)[1]) < feed.longest - 1 + sampling.max_new_tokens:
            raise RecipeError(
                f"a prompt has {feed.longest - 1:,} tokens and a reply up to {sampling.max_new_tokens:,}, "
                f"but the model has {limit:,} positions. Lower `objective.max_new_tokens` or `max_seq_len`."
            )
        objective.check_tokens(feed)
        if (other := objective.frozen_model) and 0 < (
            limit := position_limit(other.config)[1]
        ) < feed.longest:
            raise RecipeError(f"`objective.teacher` has {limit:,} positions. Lower `max_seq_len` to that.")
    size = recipe.global_train_batch_size
    schedule = Schedule(
        recipe.max_duration,
        recipe.scheduler,
        recipe.optimizer.lr,
        train.steps_per_epoch(size) * (sampling.iterations if sampling else 1),
        NoTokenClock() if sampling else TokenClock(train, size),
    )
    if not schedule.steps_per_epoch:
        raise RecipeError(
            f"`train_loader.drop_last` drops all {len(train)} rows: they do not fill one batch. "
            "Set it to false, or lower `global_train_batch_size`."
        )
    schedule.check()
    if schedule.ends_in_warmup:
        notices.add("scheduler.t_warmup", f"the run's {schedule.steps} steps end before the rate peaks")
    if placement.checkpoints_activations and not base.supports_gradient_checkpointing:
        raise RecipeError("this model cannot honour `fsdp_config.activation_checkpointing`. Set it to false.")
    batching = objective.batching_class(
        ranks,
        train,
        evaluation,
        size,
        recipe.device_eval_batch_size,
        recipe.eval_subset_num_batches,
        flop_costs(skeleton),
        ranks.per_row > 1 or _skips_padding(liger),
        what_keeps_rows_apart(recipe, liger, skeleton, objective, train),
    )
    export, stopper = recipe.callbacks.hf_checkpointer, recipe.callbacks.early_stopper
    if stopper and stopper.term not in ("loss", *objective.terms):
        names = (
            ("loss", *objective.terms) if recipe.objective else ("LanguageCrossEntropy", "LanguagePerplexity")
        )
        raise RecipeError(
            f"`callbacks.early_stopper.monitor: {stopper.monitor}` is not measured. Use {' or '.join(names)}."
        )
    if generate := recipe.callbacks.generate_callback:
        encode_prompts(generate, tokenizer, position_limit(config)[1])
    form = choose_format(export, model, notices) if export else None
    return Plan(recipe, model, tokenizer, objective, placement, batching, schedule, liger, form)


def _processor_or_refusal(
    recipe: Recipe, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, objective: Objective
) -> Callable[[], RowProcessor] | str:
    """Returns what loads the model's processor, or else why the recipe takes no images, with the fix."""
    text_alone = "or train on the rows' text alone by naming its `columns`"
    if not takes_images(config):
        return f"`{config.model_type}` takes only text. Use a vision-language model, {text_alone}."
    if not objective.takes_images:
        others = "Use dpo, orpo, simpo, cpo or no objective"
        return f"`objective.name: {objective.keys.name}` takes only text. {others}, {text_alone}."
    if recipe.seq_parallel_world_size > 1:
        return "ranks cannot share the tokens of an image. Remove `seq_parallel_world_size`."
    return partial(load_processor, recipe, config, tokenizer)


def _check_images(
    recipe: Recipe, skeleton: LanguageModel, train: Feed, placement: Placement, notices: Notices
) -> None:
    if (
        recipe.model.sees_images
        and placement.is_sharded
        and (sharding := placement.fsdp)
        and sharding.version == 1
    ):
        if not sharding.may_change_version:
            raise RecipeError(
                "FSDP1 cannot run a step in which only some ranks have images. Set `fsdp_config.version: 2`."
            )
        sharding.version = 2
    if recipe.images and recipe.images.train_tower:
        if not train.images:
            raise RecipeError("`images.train_tower` is set, and no training row has images. Remove it.")
        if not any(weight.requires_grad for weight in tower_weights(skeleton)):
            raise RecipeError(
                "`images.train_tower` is set, and `model.peft_config` reaches nothing in the tower. Name its "
                "layers in `target_modules` or `modules_to_save`, or set `target_modules: all-linear`."
            )
    elif recipe.model.sees_images:
        notices.add("images.train_tower", "not set, so the vision tower and its projector are frozen")
    elif recipe.images:
        notices.add("images", "no effect: no row has images")


def _starting_checkpoint(recipe: Recipe) -> Path | str | None:
    return (RunFolder(recipe).checkpoints.latest() if recipe.autoresume else None) or recipe.load_path


def _settled_objective(recipe: Recipe, folder: Path, notices: Notices) -> Objective:
    objective = read_objective(recipe.objective, notices)
    objective.settle(recipe.model, partial(locate, folder=folder))
    objective.check_recipe(recipe, folder, notices)
    for key in ("train_loader", "eval_loader"):
        if loader := getattr(recipe, key):
            objective.check_dataset(loader.dataset, f"{key}.dataset")
    return objective


def liger_options(recipe: Recipe, notices: Notices) -> dict[str, Any] | None:
    given, in_fp8 = recipe.algorithms.liger, recipe.precision == "amp_fp8"
    if given is False:
        if in_fp8:
            raise RecipeError("`precision: amp_fp8` runs in fused blocks. Turn them on: algorithms.liger={}")
        notices.add("algorithms.liger", "not set, so nothing is fused; turn it on with algorithms.liger={}")
        return None
    options = {} if given is True else given
    if in_fp8:
        options = {"fp8": True} | options
        if options["fp8"] is False:
            raise RecipeError("`algorithms.liger.fp8: false` contradicts `precision: amp_fp8`. Remove one.")
    known = [field.name for field in dataclasses.fields(Options)]
    for key in options.keys() - known:
        raise unknown_key(f"algorithms.liger.{key}", known)
    try:
        Options(**options)
    except ValueError as error:
        raise RecipeError(f"`algorithms.liger`: {error}") from None
    return options


def _skips_padding(liger: dict[str, Any] | None) -> bool:
    options = Options(**liger) if liger is not None else Options(unpad=False)
    return options.unpad == "always" or bool(options.unpad and not options.keep_logits)


def position_limit(config: PretrainedConfig) -> tuple[str, int]:
    """Returns the setting that limits a sequence's length, and its value; 0 for no limit."""
    key = "max_seq_len" if config.model_type == "mpt" else "max_position_embeddings"
    return key, max(getattr(config.get_text_config(), key, None) or 0, 0)


def _check_fit(feed: Feed, config: PretrainedConfig, vocabulary: int) -> None:
    counts = max((tokenised.counts for tokenised in feed.sets), key=lambda counts: counts.largest_id)
    if counts.largest_id >= vocabulary:
        raise RecipeError(
            f"{counts.largest_id_at}: the row has the token id {counts.largest_id:,}, but the model has "
            f"{vocabulary:,} embeddings. Use the model's own tokenizer, or for new tokens set "
            "`model.allow_embedding_resizing: true`."
        )
    key, limit = position_limit(config)
    longest = feed.row_lengths.max() if config.model_type == "mpt" and feed.packed else feed.longest
    if limit and limit < longest:
        raise RecipeError(
            f"a row has {longest:,} tokens, but the model has {limit:,} positions. "
            f"Lower `max_seq_len`, or raise `model.config_overrides.{key}`."
        )
