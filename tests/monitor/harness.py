"""One way to run a fit under either real trainer, so that each test is written once."""

import importlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

VOCABULARY = 32


def monitors(trainer):
    return importlib.import_module(f"liger_lightning.{trainer}")


def callback_class(trainer):
    return importlib.import_module("lightning.pytorch" if trainer == "lightning" else trainer).Callback


class Bigram(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.mix = nn.Linear(width, width)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, input_ids, labels, **_):
        logits = self.head(self.mix(self.embed(input_ids)))[:, :-1].float()
        total = nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")
        return total / (labels[:, 1:] != -100).sum().clamp(min=1)


def tiny_llama(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes | changes))


def plain_loss(model, batch):
    output = model(**batch)
    return getattr(output, "loss", output)


def batch(rows=2, length=8, **extra):
    ids = torch.randint(1, VOCABULARY, (rows, length))
    return {"input_ids": ids, "labels": ids.clone(), **extra}


def padded_batch(real=10, slots=16, prompt=3, rows=1):
    """The pad token is the end token, 0, and so the last real token is one too."""
    mask = (torch.arange(slots) < real).long().repeat(rows, 1)
    ids = torch.randint(1, VOCABULARY, (rows, slots))
    ids[:, real - 1 :] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[:, :prompt] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def weights(model):
    return torch.cat([getattr(p, "_local_tensor", p).detach().flatten().cpu() for p in model.parameters()])


class _Batches(IterableDataset):
    def __init__(self, batches, length, on_fetch):
        self.batches, self.length, self.on_fetch = batches, length, on_fetch

    def __len__(self):
        return self.length

    def __iter__(self):
        for item in self.batches:
            self.on_fetch(len(item["input_ids"]))
            yield dict(item)


def _nothing(*_):
    pass


@dataclass
class Fit:
    """`batches` are one rank's whole batches, one an optimizer step. `logged` maps a step to its metrics."""

    model: nn.Module
    batches: Sequence[dict]
    callbacks: list
    loss: Callable = plain_loss
    optimizer: Callable = lambda parameters: torch.optim.AdamW(parameters, lr=1e-2)
    schedule: Callable | None = None
    accumulate: int = 1
    epochs: int = 1
    max_steps: int | None = None
    claimed_steps: int | None = None
    clip: float | None = None
    fp16_scale: float | None = None
    device: str = "cpu"
    ranks: int = 1
    shard: bool = False
    evaluate: Callable | None = None
    save_to: object = None
    resume: bool = False
    progress_bar: bool = False
    on_fetch: Callable = _nothing
    on_save: Callable = _nothing
    on_step_end: Callable = _nothing
    logged: dict = field(default_factory=lambda: defaultdict(dict))

    def run(self, trainer):
        {"lightning": _lightning, "composer": _composer}[trainer](self)
        return self

    def series(self, name):
        return [row[name] for _, row in sorted(self.logged.items()) if name in row]

    def loader(self, pieces=1):
        batches = [{k: v.chunk(pieces)[i] for k, v in b.items()} for b in self.batches for i in range(pieces)]
        length = (self.claimed_steps or len(self.batches)) * pieces
        return DataLoader(_Batches(batches, length, self.on_fetch), batch_size=None)

    def evaluation_loader(self):
        return DataLoader(
            _Batches([batch(rows=1)], 1, _nothing), batch_size=1, collate_fn=lambda items: items[0]
        )

    def build_optimizer(self):
        self.built_optimizer = self.optimizer(self.model.parameters())
        schedules = (
            [torch.optim.lr_scheduler.LambdaLR(self.built_optimizer, self.schedule)] if self.schedule else []
        )
        return self.built_optimizer, schedules


def _lightning(fit):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = fit.model

        def configure_model(self):
            if fit.shard:
                torch.distributed.fsdp.fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch, index):
            terms = fit.loss(self.model, batch)
            return {"loss": sum(terms.values()), **terms} if isinstance(terms, dict) else terms

        def validation_step(self, batch, index):
            fit.evaluate()

        def on_train_batch_end(self, outputs, batch, index):
            if (index + 1) % fit.accumulate == 0:
                fit.on_step_end()

        def configure_optimizers(self):
            optimizer, schedules = fit.build_optimizer()
            return [optimizer], [{"scheduler": schedule, "interval": "step"} for schedule in schedules]

        def on_save_checkpoint(self, checkpoint):
            fit.on_save()

    class Recorder(pl.loggers.Logger):
        name, version, log_hyperparams = "recorder", 0, _nothing

        def log_metrics(self, metrics, step):
            fit.logged[step + 1].update(metrics)

    savers, plugins, strategy = [], [], "auto"
    if fit.save_to:
        savers = [
            pl.callbacks.ModelCheckpoint(
                fit.save_to, "last", every_n_train_steps=2, enable_version_counter=False
            )
        ]
    if fit.fp16_scale:
        scaler = torch.amp.GradScaler(fit.device, init_scale=fit.fp16_scale)
        plugins = [pl.plugins.MixedPrecision("16-mixed", fit.device, scaler)]
    if fit.ranks > 1:
        strategy = pl.strategies.ModelParallelStrategy(fit.ranks, 1) if fit.shard else "ddp"
    fit.trainer = pl.Trainer(
        accelerator=fit.device,
        devices=fit.ranks,
        strategy=strategy,
        plugins=plugins,
        callbacks=[*fit.callbacks, *savers],
        logger=Recorder(),
        log_every_n_steps=1,
        max_epochs=fit.epochs,
        max_steps=fit.max_steps or -1,
        accumulate_grad_batches=fit.accumulate,
        gradient_clip_val=fit.clip,
        num_sanity_val_steps=0,
        limit_val_batches=1 if fit.evaluate else 0,
        use_distributed_sampler=False,
        enable_checkpointing=bool(savers),
        enable_progress_bar=fit.progress_bar,
        enable_model_summary=False,
    )
    resume_from = fit.save_to / "last.ckpt" if fit.resume else None
    fit.trainer.fit(Module(), fit.loader(fit.accumulate), fit.evaluation_loader(), ckpt_path=resume_from)


def _composer(fit):
    import composer
    from composer.algorithms import GradientClipping
    from torchmetrics import MeanMetric

    class Module(composer.ComposerModel):
        def __init__(self):
            super().__init__()
            self.model = fit.model

        def forward(self, batch):
            return fit.loss(self.model, batch)

        def loss(self, outputs, batch):
            return {"total": sum(outputs.values()), **outputs} if isinstance(outputs, dict) else outputs

        def eval_forward(self, batch, outputs=None):
            fit.evaluate()

        def get_metrics(self, is_train=False):
            return {} if is_train else {"MeanMetric": MeanMetric()}

        def update_metric(self, batch, outputs, metric):
            metric.update(1.0)

    class Recorder(composer.loggers.LoggerDestination):
        def log_metrics(self, metrics, step=None):
            fit.logged[step].update(metrics)

        def batch_end(self, state, logger):
            fit.on_step_end()

        def state_dict(self):
            fit.on_save()
            return {}

    optimizer, schedules = fit.build_optimizer()
    saving = (
        {"save_folder": str(fit.save_to), "save_interval": "2ba", "save_overwrite": True}
        if fit.save_to
        else {}
    )
    fit.trainer = composer.Trainer(
        model=Module(),
        device="gpu" if fit.device == "cuda" else "cpu",
        precision="amp_fp16" if fit.fp16_scale else "fp32",
        train_dataloader=fit.loader(),
        eval_dataloader=fit.evaluation_loader() if fit.evaluate else None,
        device_train_microbatch_size=len(fit.batches[0]["input_ids"]) // fit.accumulate,
        optimizers=optimizer,
        schedulers=schedules,
        step_schedulers_every_batch=True if schedules else None,
        algorithms=[GradientClipping("norm", fit.clip)] if fit.clip else [],
        callbacks=fit.callbacks,
        loggers=[Recorder()],
        max_duration=f"{fit.max_steps}ba" if fit.max_steps else f"{fit.epochs}ep",
        load_path=str(fit.save_to / "latest-rank0.pt") if fit.resume else None,
        progress_bar=fit.progress_bar,
        run_name="monitored",
        parallelism_config={"fsdp": composer.utils.FSDP2Config()} if fit.shard else None,
        **saving,
    )
    if fit.fp16_scale:
        fit.trainer.state.scaler._init_scale = fit.fp16_scale
    try:
        fit.trainer.fit()
    finally:
        fit.trainer.close()
