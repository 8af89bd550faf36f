"""The cases for Lightning."""

from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy

import liger_lightning
from liger_lightning import distributed
from liger_lightning.lightning import Liger, fsdp_strategy
from tests.accuracy import DEVICE
from tests.distributed.case import Case, bf16_cases, common_cases, gathered, judge, own_rows, steps, targets


class Finetuner(pl.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.model = case, case.model()
        if case.rewrite_first:
            liger_lightning.apply(self.model)

    def forward(self, inputs):
        return self.model(**inputs)

    def on_train_start(self):
        self.start = gathered(self.case, self.model)

    def training_step(self, batch, index):
        inputs, weight = batch
        if self.case.engine.startswith("zero"):  # Lightning and DeepSpeed each divide by the microbatches.
            weight = weight * self.trainer.accumulate_grad_batches
        return self.case.loss(self(inputs), inputs) * weight

    def configure_optimizers(self):
        self.optimizer = self.case.optimizer(self.parameters())
        return self.optimizer

    def cpu(self):
        """The teardown would move each of FSDP1's views to a storage of its own."""
        return self


class ShardedByItsUser(Finetuner):
    def configure_model(self):
        mesh = distributed.device_mesh(torch.device(DEVICE), 2)
        policy = MixedPrecisionPolicy(torch.bfloat16 if self.case.bf16 else None, torch.float32)
        for unit in (*self.model.model.layers, self.model.lm_head, self.model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=self.case.reshard, mp_policy=policy)
        distributed.fix_gloo_reduce_avg(self.model, mesh)


class FSDPOnAnyDevice(pl.strategies.FSDPStrategy):
    """Lightning refuses a CPU to its own class alone."""


def strategy_for(case, module):
    kind = "HYBRID_SHARD" if case.hybrid else "FULL_SHARD" if case.reshard else "SHARD_GRAD_OP"
    if case.engine == "ddp":
        return pl.strategies.DDPStrategy(**{"find_unused_parameters": True} if case.find_unused else {})
    if case.engine.startswith("zero"):
        return pl.strategies.DeepSpeedStrategy(stage=int(case.engine[-1]), logging_batch_size_per_gpu=1)
    if case.head_unit and case.engine == "fsdp2":
        return pl.strategies.ModelParallelStrategy(2, 1)
    if case.head_unit:
        units = {*module.model.model.layers, module.model.lm_head}
        return FSDPOnAnyDevice(auto_wrap_policy=CustomPolicy(units.__contains__), sharding_strategy=kind)
    return fsdp_strategy(
        module,
        version=int(case.engine[-1]),
        sharding_strategy=kind,
        activation_checkpointing=case.checkpointing,
    )


def microbatches(case):
    for inputs in steps(case):
        for row in range(2):
            rows = {name: x[row : row + 1] for name, x in own_rows(inputs).items()}
            # Lightning averages over two microbatches and two ranks.
            yield rows, 4 * targets(rows) / targets(inputs)


def trainer_for(strategy, *callbacks, **settings):
    defaults = {"max_epochs": 1, "accumulate_grad_batches": 2, "enable_checkpointing": False}
    return pl.Trainer(
        accelerator=DEVICE,
        devices=1,
        num_nodes=2,
        strategy=strategy,
        plugins=[LightningEnvironment()],
        callbacks=list(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        **defaults | settings,
    )


def loader(case=None):
    return torch.utils.data.DataLoader(list(microbatches(case)), batch_size=None)


def fit(case):
    module = (ShardedByItsUser if case.head_unit and case.engine == "fsdp2" else Finetuner)(case)
    precision = "bf16-mixed" if case.bf16 else "32-true"
    trainer = trainer_for(strategy_for(case, module), Liger(**dict(case.options)), precision=precision)
    trainer.fit(module, loader(case))
    return module.start, module.model, module.optimizer


class WithAScale(Finetuner):
    """Has a weight outside the Hugging Face model, and builds that model late."""

    def __init__(self, case):
        super().__init__(case)
        self.model, self.scale = None, torch.nn.Parameter(torch.ones(2))

    def configure_model(self):
        self.model = self.model or self.case.model()

    def training_step(self, batch, index):
        return super().training_step(batch, index) + self.scale.sum() * self.global_rank

    def validation_step(self, batch, index):
        return self(batch[0]).loss


def validated_saved_and_resumed(engine, kind):
    case, path = Case(engine, tied=True, adamw=True), Path(f"{engine}-{kind}.ckpt").absolute()

    def run(epochs, resume=None):
        module = WithAScale(case)
        strategy = fsdp_strategy(module, version=int(engine[-1]), state_dict_type=kind)
        trainer = trainer_for(strategy, Liger(), max_epochs=epochs, limit_val_batches=1)
        if epochs == 1:
            trainer.validate(module, loader(), verbose=False)
        trainer.fit(module, loader(), loader(), ckpt_path=resume)
        if epochs == 1:
            trainer.save_checkpoint(path)
        return gathered(case, module)

    run(1)
    straight = run(2)
    torch.testing.assert_close(run(2, path), straight, rtol=1e-5, atol=1e-6)
    # Only rank 1 gives it a gradient, and rank 0 holds its first half.
    assert straight["scale"][0] == straight["scale"][1] < 0.99


_OWN = [Case(engine, rewrite_first=True, tied=True) for engine in ("ddp", "fsdp1", "fsdp2")]
# Before torch 2.8, gloo cannot average between FSDP2's replicas, and says so.
_OWN += [Case(engine, hybrid=True) for engine in ["fsdp1"] + ["fsdp2"] * (torch.__version__ >= "2.8")]
CASES = {case.name: partial(judge, case, fit) for case in (*common_cases(), *_OWN, *bf16_cases())}
CASES["fsdp2 resumed"] = partial(validated_saved_and_resumed, "fsdp2", "sharded")
if DEVICE == "cuda":  # On a CPU, FSDP1's state dict crashes.
    CASES["fsdp1 resumed"] = partial(validated_saved_and_resumed, "fsdp1", "full")
