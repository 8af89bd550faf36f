"""The cases for Composer."""

from functools import partial

import composer
import pytest
import torch
from composer.metrics import LanguageCrossEntropy
from composer.models import HuggingFaceModel
from composer.utils import FSDP2Config

from liger_lightning import distributed
from liger_lightning.composer import Liger
from tests.accuracy import DEVICE
from tests.distributed.case import (
    Case,
    bf16_cases,
    common_cases,
    counted_calls,
    gathered,
    judge,
    own_rows,
    steps,
    targets,
)


class Finetuner(HuggingFaceModel):
    def loss(self, outputs, batch):
        return self.case.loss(outputs, batch)


class ScoresItsLogits(HuggingFaceModel):
    """As llm-foundry's wrapper of its MPT: the model never sees the labels."""

    def forward(self, batch):
        return self.model(input_ids=batch["input_ids"], attention_mask=batch.get("attention_mask"))

    def loss(self, outputs, batch):
        logits, labels = outputs.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
        total = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        return total / (labels != -100).sum().clamp_min(1)


class FindsUnused(composer.Algorithm):
    find_unused_parameters = True

    def match(self, event, state):
        return False

    def apply(self, event, state, logger):
        raise NotImplementedError


def parallelism(case):
    if case.engine == "ddp":
        return None
    if case.engine == "fsdp2":
        mesh = distributed.device_mesh(torch.device(DEVICE), 2)
        return {"fsdp": FSDP2Config(mesh, case.reshard, activation_checkpointing=bool(case.checkpointing))}
    return {
        "fsdp": {
            "sharding_strategy": "FULL_SHARD" if case.reshard else "SHARD_GRAD_OP",
            "activation_checkpointing": bool(case.checkpointing),
            "activation_checkpointing_reentrant": case.checkpointing == "reentrant",
            "sync_module_states": case.meta == "others",
        }
    }


def fit(case, wrapper=Finetuner):
    return train(case, wrapper=wrapper)[:3]


def train(case, metrics=None, wrapper=Finetuner):
    model = wrapper(case.model(), should_save_peft_only=False, use_logits=True, metrics=metrics)
    model.case = case
    if case.head_unit:
        model.model.lm_head._fsdp_wrap = True
    data = composer.DataSpec(
        [own_rows(inputs) for inputs in steps(case)],
        get_num_tokens_in_batch=lambda x: {"total": x["labels"].numel(), "loss_generating": targets(x)},
    )
    optimizer, config = case.optimizer(model.parameters()), parallelism(case)
    trainer = composer.Trainer(
        model=model,
        optimizers=optimizer,
        algorithms=[Liger(**dict(case.options)), *[FindsUnused()] * case.find_unused],
        train_dataloader=data,
        eval_dataloader=metrics
        and composer.Evaluator(label="eval", dataloader=data, device_eval_microbatch_size=2),
        max_duration="1ep",
        device_train_microbatch_size=1,
        accumulate_train_batch_on_tokens=True,
        parallelism_config=config,
        device=composer.devices.DeviceGPU(allow_tf32=False) if DEVICE == "cuda" else "cpu",
        precision="amp_bf16" if case.bf16 else "fp32",
        progress_bar=False,
        run_name="sharded",
        seed=0,
    )
    torch.backends.cuda.matmul.allow_tf32 = False  # Composer's FSDP2 wrap turns it on again.
    try:
        if case.engine == "fsdp2":
            distributed.fix_gloo_reduce_avg(model, config["fsdp"].device_mesh)
        start = gathered(case, model.model)
        trainer.fit()
    finally:
        trainer.close()
    return start, model.model, optimizer, trainer.state


def metrics_need_no_logits(engine):
    """After the forward, the head's weight is a shard again."""
    case = Case(engine, head_unit=True)
    with counted_calls() as calls:
        _, model, _, state = train(case, [LanguageCrossEntropy()])
    assert "logits" not in calls
    plain, weights = case.whole_model(), gathered(case, model)
    torch.nn.utils.vector_to_parameters(torch.cat(list(weights.values())), plain.parameters())
    total = sum(plain(**inputs).loss.item() * targets(inputs) for inputs in steps())
    measured = state.eval_metrics["eval"]["LanguageCrossEntropy"].compute().item()
    assert measured == pytest.approx(total / sum(map(targets, steps())), rel=1e-5)


def auto_microbatch_is_refused():
    """Composer allows `auto` on a GPU alone, so the state is made to say it."""

    class Auto(composer.Algorithm):
        def match(self, event, state):
            state.auto_microbatching = True

        apply = FindsUnused.apply

    with pytest.raises(ValueError, match="Set it to a number"):
        composer.Trainer(
            model=Finetuner(Case("fsdp1").model()),
            algorithms=[Auto(), Liger()],
            parallelism_config={"fsdp": {}},
            run_name="refused",
        )


_OWN = [Case("fsdp1", checkpointing="reentrant"), *(bf16_cases() if DEVICE == "cuda" else ())]
CASES = {case.name: partial(judge, case, fit) for case in (*common_cases(), *_OWN)}
CASES["fsdp1 auto microbatch"] = auto_microbatch_is_refused
CASES |= {f"{engine} metrics": partial(metrics_need_no_logits, engine) for engine in ("fsdp1", "fsdp2")}
for _case in (Case("ddp", find_unused=True), Case("fsdp1", head_unit=True), Case("fsdp2", tied=True)):
    CASES[f"{_case.name} own loss"] = partial(judge, _case, partial(fit, wrapper=ScoresItsLogits))
