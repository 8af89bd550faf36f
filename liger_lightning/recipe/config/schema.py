"""Defines every key of a recipe: llm-foundry's, and ours on top.

docs/recipes.md is the manual for this file.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from .data import Loader, Tokenizer
from .images import Images
from .parse import Section, Within
from .values import DECODER_ONLY, Beta, Count, Duration, Limit, NonNegative, Off, Positive, Reasons, Seed

_NO_ICL = "In-context evaluations do not run here: remove the key, and evaluate the run's hf/ folder."
_NO_REWRITE = "Remove it: `algorithms: {liger: {}}` supplies fused norms that keep the model's maths."
INIT_DEVICE = "rank 0 alone builds a model that is to be sharded, and every rank builds any other"
_ATTENTION = "the attention kernel is chosen for each batch"


@dataclass(kw_only=True)
class Model(Section):
    name: Literal["hf_causal_lm", "mpt_causal_lm"] = "hf_causal_lm"
    pretrained_model_name_or_path: str | None = None
    pretrained_lora_id_or_path: str | None = None
    pretrained: bool | None = None
    config_overrides: dict[str, object] = field(default_factory=dict)
    peft_config: dict[str, Any] | None = None
    complete_peft_config: bool = True
    master_weights_dtype: Literal["float32", "fp32", "bfloat16", "bf16"] = "float32"
    load_in_4bit: bool = False
    allow_embedding_resizing: bool = False
    trust_remote_code: bool = False
    use_auth_token: bool | str | None = None
    revision: str | None = None
    attn_implementation: str | None = None

    new_tokens = frozenset[int]()  # No key: the ids that planning found to be new to the model.
    # No keys: whether planning found images in the rows, and whether their tower is then trained.
    sees_images = trains_tower = False

    IDLE: ClassVar[Reasons] = {
        "init_device": INIT_DEVICE,
        "use_flash_attention_2": _ATTENTION,
        "attention_patch_type": _ATTENTION,
        "loss_fn": "`algorithms.liger` decides whether the loss is fused",
        "use_train_metrics": "a recipe records loss, not accuracy",
    }
    LACKING: ClassVar[Reasons] = {
        "name: hf_t5": DECODER_ONLY,
        "name: hf_prefix_lm": "Prefix language models do not train here: use `hf_causal_lm`.",
        "load_in_8bit": "Use `load_in_4bit`, or `master_weights_dtype: bfloat16`, with a `peft_config`.",
        "additional_train_metrics": "Use the `Liger` Algorithm in a Composer script of your own.",
        "z_loss": "Remove it, or use `liger_lightning.ops.linear_cross_entropy` in a script of your own.",
    }

    @property
    def in_bf16(self) -> bool:
        return self.master_weights_dtype in ("bfloat16", "bf16")


@dataclass(kw_only=True)
class ParamGroup(Section):
    param_str_match: str
    lr: Positive | None = None
    betas: list[Beta] | None = None
    eps: Positive | None = None
    weight_decay: NonNegative | None = None


@dataclass(kw_only=True)
class Optimizer(Section):
    name: Literal["decoupled_adamw", "adamw", "decoupled_lionw", "adafactor", "muon"] = "decoupled_adamw"
    lr: Positive
    betas: list[Beta] | None = None
    eps: Positive | None = None
    weight_decay: NonNegative = 0.0
    state_bits: Literal[8] | None = None
    in_backward: bool | None = None
    param_groups: list[ParamGroup] | None = None
    disable_grad: list[str] | str | None = None

    @property
    def frozen_patterns(self) -> tuple[str, ...]:
        return (self.disable_grad,) if isinstance(self.disable_grad, str) else tuple(self.disable_grad or ())


@dataclass(kw_only=True)
class Scheduler(Section):
    name: Literal[
        "constant",
        "constant_with_warmup",
        "linear_decay_with_warmup",
        "cosine_with_warmup",
        "warmup_stable_decay",
    ]
    t_warmup: Duration | None = None
    t_max: Duration | None = None
    alpha_f: NonNegative | None = None
    t_decay: Duration | None = None
    decay_type: Literal["linear", "cosine", "1-sqrt"] | None = None


@dataclass(kw_only=True)
class Clipping(Section):
    clipping_type: Literal["norm"] = "norm"
    clipping_threshold: Positive

    LACKING: ClassVar[Reasons] = dict.fromkeys(
        ["clipping_type: value", "clipping_type: adaptive"], "Use `clipping_type: norm`."
    )


@dataclass(kw_only=True)
class Neftune(Section):
    alpha: Positive = 5.0


@dataclass(kw_only=True)
class Algorithms(Section):
    liger: dict[str, Any] | bool = False
    gradient_clipping: Clipping | Off = False
    neftune: Neftune | Off = False

    LACKING: ClassVar[Reasons] = dict.fromkeys(["low_precision_layernorm", "fused_layernorm"], _NO_REWRITE)


@dataclass(kw_only=True)
class Switch(Section):
    """This is a callback that takes no settings."""


@dataclass(kw_only=True)
class SpeedMonitor(Section):
    window_size: Count | None = None
    gpu_flops_available: Positive | None = None
    time_unit: Literal["seconds", "minutes", "hours", "days"] | None = None


@dataclass(kw_only=True)
class RuntimeEstimator(Section):
    time_unit: Literal["seconds", "minutes", "hours", "days"] | None = None

    IDLE: ClassVar[Reasons] = {"skip_batches": "the estimate follows the latest steps"}


@dataclass(kw_only=True)
class Guard(Section):
    max_skipped_steps: Annotated[int, Within("a whole number from 0", 0)] | None = None
    stall_timeout: Positive | None = None
    pretrained: bool | None = None


@dataclass(kw_only=True)
class HfCheckpointer(Section):
    precision: Literal["float32", "bfloat16", "float16"] | None = None
    adapters: Literal["merged", "apart"] | None = None
    save_folder: str | None = None
    save_interval: Duration | None = None
    overwrite: bool = False

    LACKING: ClassVar[Reasons] = {"mlflow_registered_model_name": "Register run_dir/hf after the run."}


@dataclass(kw_only=True)
class EarlyStopper(Section):
    monitor: str = "loss"
    dataloader_label: Literal["eval", "train"] = "eval"
    comp: Literal["less", "lt", "greater", "gt"] | None = None
    min_delta: NonNegative = 0.0
    patience: Duration = 1

    @property
    def term(self) -> str:
        """Returns the metric's name in metrics.jsonl, where llm-foundry's two metrics are `loss`."""
        return "loss" if self.monitor in ("LanguageCrossEntropy", "LanguagePerplexity") else self.monitor


@dataclass(kw_only=True)
class Generate(Section):
    prompts: list[str | list[dict[str, object]]] | str
    interval: Duration
    batch_size: Count | None = None
    # These go to transformers' `generate`.
    max_new_tokens: Count | None = None
    max_length: Count | None = None
    min_new_tokens: Count | None = None
    do_sample: bool | None = None
    temperature: Positive | None = None
    top_k: Annotated[int, Within("a whole number from 0", 0)] | None = None
    top_p: Annotated[float, Within("a number from 0 to 1", 0, 1)] | None = None
    repetition_penalty: Positive | None = None
    num_beams: Count | None = None
    use_cache: bool | None = None


@dataclass(kw_only=True)
class Callbacks(Section):
    speed_monitor: SpeedMonitor | Off = field(default_factory=SpeedMonitor)
    memory_monitor: Switch | Off = field(default_factory=Switch)
    training_guard: Guard | Off = field(default_factory=Guard)
    runtime_estimator: RuntimeEstimator | Off = False
    lr_monitor: Switch | Off = False
    hf_checkpointer: HfCheckpointer | Off = field(default_factory=HfCheckpointer)
    early_stopper: EarlyStopper | Off = False
    generate_callback: Generate | Off = False

    IDLE: ClassVar[Reasons] = {"scheduled_gc": "Python's collector is left as it is"}
    LACKING: ClassVar[Reasons] = {
        "optimizer_monitor": "Remove it: every step's gradient norm is in metrics.jsonl.",
        "async_eval": _NO_ICL,
    }


@dataclass(kw_only=True)
class TensorBoard(Section):
    log_dir: str | None = None

    IDLE: ClassVar[Reasons] = {"flush_interval": "the trainer's logger decides when to flush"}


@dataclass(kw_only=True)
class Wandb(Section):
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: list[str] | None = None
    init_kwargs: dict[str, object] = field(default_factory=dict)

    LACKING: ClassVar[Reasons] = {"log_artifacts": "Upload run_dir/hf after the run."}


@dataclass(kw_only=True)
class Mlflow(Section):
    experiment_name: str = "liger-lightning"
    run_name: str | None = None
    tracking_uri: str | None = None
    tags: dict[str, object] | None = None


@dataclass(kw_only=True)
class Loggers(Section):
    tensorboard: TensorBoard | Off = False
    wandb: Wandb | Off = False
    mlflow: Mlflow | Off = False


@dataclass(kw_only=True)
class Fsdp(Section):
    version: Literal[1, 2] | None = None
    sharding_strategy: Literal["AUTO", "FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD"] = (
        "FULL_SHARD"
    )
    memory_gib: float | None = None
    mixed_precision: Literal["FULL", "DEFAULT", "PURE"] = "DEFAULT"
    activation_checkpointing: bool = False
    activation_checkpointing_reentrant: bool = False
    activation_cpu_offload: bool = False
    cpu_offload: bool = False
    state_dict_type: Literal["full", "sharded"] = "full"
    limit_all_gathers: bool = True
    forward_prefetch: bool = False
    backward_prefetch: Literal["NONE", "BACKWARD_PRE", "BACKWARD_POST"] = "BACKWARD_POST"
    use_orig_params: bool = True

    may_change_version = False  # No key: whether the recipe left `version` to us, and suits both.

    IDLE: ClassVar[Reasons] = {
        "verbose": "the run prints its own plan",
        "sync_module_states": "every rank starts from rank 0's weights",
    }


@dataclass(kw_only=True)
class Recipe(Section):
    format_version: Literal[1] = 1
    trainer: Literal["composer", "lightning"] = "composer"
    run_name: str | int | None = None
    run_dir: str | None = None
    seed: Seed = 17
    max_seq_len: Count | None = None

    model: Model
    tokenizer: Tokenizer = field(default_factory=Tokenizer)
    train_loader: Loader
    eval_loader: Loader | None = None
    objective: dict[str, Any] | None = None  # Its keys belong to the class that it names.
    images: Images | None = None

    optimizer: Optimizer
    scheduler: Scheduler = field(default_factory=lambda: Scheduler(name="constant"))
    algorithms: Algorithms = field(default_factory=Algorithms)
    max_duration: Duration
    global_train_batch_size: Count
    device_train_microbatch_size: Count | Literal["auto"] = "auto"
    precision: Literal["amp_bf16", "amp_fp16", "amp_fp8", "fp32"] = "amp_bf16"
    fsdp_config: Fsdp | None = None
    seq_parallel_world_size: Count = 1
    dist_timeout: Positive = 600.0

    eval_interval: Duration = "1ep"
    eval_first: bool = False
    eval_subset_num_batches: Limit = -1
    device_eval_batch_size: Count | None = None

    progress_bar: bool = True
    log_to_console: bool = False
    console_log_interval: Duration = "1ba"
    callbacks: Callbacks = field(default_factory=Callbacks)
    loggers: Loggers = field(default_factory=Loggers)

    save_folder: str | None = None
    save_interval: Duration | None = None
    save_num_checkpoints_to_keep: Limit = -1
    save_overwrite: bool = False
    autoresume: bool = False
    load_path: str | None = None
    load_weights_only: bool = False
    load_trusted: bool = False

    IDLE: ClassVar[Reasons] = {
        **dict.fromkeys(
            ["expandable_segments", "max_split_size_mb"], "set PYTORCH_CUDA_ALLOC_CONF in the environment"
        ),
        **dict.fromkeys(["icl_seq_len", "icl_subset_num_batches"], "there are no in-context evaluations"),
        **dict.fromkeys(["save_filename", "save_latest_filename"], "checkpoints are named ba<step>.pt"),
        "cuda_load_lazy": "set CUDA_MODULE_LOADING in the environment",
        "python_log_level": "the recipe prints its own progress",
        "log_config": "the resolved recipe is in run_dir/recipe.yaml",
        "accumulate_train_batch_on_tokens": "the loss is always the mean over a step's supervised tokens",
    }
    LACKING: ClassVar[Reasons] = {
        **dict.fromkeys(["icl_tasks", "icl_tasks_str", "eval_gauntlet", "eval_gauntlet_str"], _NO_ICL),
        "eval_loaders": "Give one `eval_loader`; its `dataset.mix` can hold several sets.",
        "tp_config": "Tensor parallelism does not run here: remove the key.",
        "compile_config": "Remove it: `algorithms: {liger: {}}` fuses the model with no compile step.",
        "profiler": "Use the `Liger` Algorithm in a Composer script of your own.",
        "save_weights_only": "Remove it: run_dir/hf holds the weights alone.",
        "load_ignore_keys": "Use `load_weights_only: true`.",
        "load_strict_model_weights: false": "Every weight must be in the checkpoint: remove the key.",
    }
    FOREIGN: ClassVar[Reasons] = {
        "base_model": "model.pretrained_model_name_or_path=NAME",
        "datasets": "train_loader.dataset.hf_name=train.jsonl",
        "learning_rate": "optimizer.lr=2e-5",
        "output_dir": "run_dir=runs/mine",
        "max_steps": "max_duration=500ba",
        **dict.fromkeys(["num_epochs", "num_train_epochs"], "max_duration=3ep"),
        **dict.fromkeys(
            ["micro_batch_size", "per_device_train_batch_size"], "device_train_microbatch_size=4"
        ),
        "gradient_accumulation_steps": "global_train_batch_size=32 (microbatch x accumulation steps x GPUs)",
        "gradient_checkpointing": "algorithms.liger.recompute=full",
    }

    @property
    def base_precision(self) -> str:
        """Returns the precision of all that does not run in FP8."""
        return "amp_bf16" if self.precision == "amp_fp8" else self.precision

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_loader or self.train_loader.dataset.eval_fraction)

    @property
    def starts_from_weights(self) -> bool:
        return bool(self.load_path and self.load_weights_only)
