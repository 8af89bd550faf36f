"""The cases for even ranks. Those for scripts run the docs' own examples, against one process under SGD."""

import importlib.util
import re
from functools import partial
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from liger_lightning.distributed import BalancedBatchSampler
from liger_lightning.lightning import Liger
from tests.accuracy import distance
from tests.distributed import recipes
from tests.distributed.case import Case
from tests.models import VOCABULARY
from tests.recipe.support import column

# The last step has three rows: two on rank 0, and one on rank 1.
LENGTHS = [14, 3, 13, 4, 12, 5, 6, 9, 3, 11, 7]
_PADDING = {"input_ids": 0, "attention_mask": 0, "labels": -100}


def rows():
    draw = torch.Generator().manual_seed(0)
    made = [torch.randint(VOCABULARY, (length,), generator=draw) for length in LENGTHS]
    return [
        {"input_ids": x, "attention_mask": x * 0 + 1, "labels": x.where(torch.arange(len(x)) > n % 3, -100)}
        for n, x in enumerate(made)
    ]


def collate(examples):
    return {name: pad_sequence([x[name] for x in examples], True, pad) for name, pad in _PADDING.items()}


def data_names(model):
    """Returns what the docs' examples take for granted, beside a trainer's names."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    names = {"DataLoader": DataLoader, "dataset": rows(), "collate": collate}
    return names | {"model": model, "optimizer": optimizer}


def run_example(page, names, change=("", "")):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    (code,) = [x for x in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if "BalancedBatchSampler" in x]
    assert change[0] in code
    names = data_names(Case("ddp").model()) | names
    exec(code.replace(*change), names)
    return names


def assert_as_one_process(model, epochs):
    plain, dataset = Case("ddp").model(), rows()
    start, optimizer = parameters_to_vector(plain.parameters()), torch.optim.SGD(plain.parameters(), 0.1)
    sampler = BalancedBatchSampler(LENGTHS, 8, rank=0, world_size=1)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for step in sampler:
            plain(**collate([dataset[row] for row in step])).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    ours, theirs = (parameters_to_vector(x.parameters()) - start for x in (model, plain))
    assert distance(ours, theirs) < 2e-4, distance(ours, theirs)


def lightning_names():
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    ranks = {"accelerator": "cpu", "devices": 1, "num_nodes": 2, "plugins": [LightningEnvironment()]}
    trainer = partial(pl.Trainer, strategy="ddp", max_epochs=2, **quiet, **ranks)
    return {"Trainer": trainer, "LightningModule": pl.LightningModule, "Liger": Liger}


def under_lightning():
    assert_as_one_process(run_example("lightning.md", lightning_names())["model"], 2)


def lightning_refuses_to_shard_it_again():
    with pytest.raises(TypeError, match="use_distributed_sampler=False"):
        run_example("lightning.md", lightning_names(), (", use_distributed_sampler=False", ""))


def a_length_from_before_the_group_is_refused():
    early, unused = BalancedBatchSampler(LENGTHS, 4), BalancedBatchSampler(LENGTHS, 4)
    with mock.patch.dict("os.environ", WORLD_SIZE="1"), mock.patch.object(dist, "is_initialized", bool):
        assert len(early) == 3
    assert len(unused) == 2
    with pytest.raises(RuntimeError, match="used before this process group of 2"):
        next(iter(early))


def composer_names(**settings):
    trainer = partial(composer.Trainer, device="cpu", progress_bar=False, run_name="balanced", **settings)
    return {"Trainer": trainer, "Liger": ComposerLiger, "DataSpec": composer.DataSpec} | {
        "HuggingFaceModel": partial(composer.models.HuggingFaceModel, use_logits=True)
    }


def under_composer():
    """It stops within the second epoch and resumes. Then it evaluates on the same loader."""
    saving = {"save_folder": "balanced", "save_interval": "3ba"}
    with mock.patch("composer.core.state.get_composer_env_dict", dict):  # It takes seconds.
        run_example("composer.md", composer_names(**saving), ('"2ep"', '"3ba"'))["trainer"].close()
    metrics = [composer.metrics.LanguageCrossEntropy()]
    wrapper = partial(composer.models.HuggingFaceModel, use_logits=True, eval_metrics=metrics)
    dist.barrier()
    resuming = composer_names(load_path="balanced/ep1-ba3-rank0.pt")
    names = run_example("composer.md", resuming | {"HuggingFaceModel": wrapper})
    trainer, model = names["trainer"], names["model"]
    evaluator = composer.Evaluator(label="eval", dataloader=names["loader"], device_eval_microbatch_size=4)
    trainer.eval(evaluator)
    measured = trainer.state.eval_metrics["eval"]["LanguageCrossEntropy"].compute().item()
    trainer.close()
    assert_as_one_process(model, 2)
    assert measured == pytest.approx(model(**collate(rows())).loss.item(), rel=1e-5)


def composer_refuses_what_would_hang():
    size = "device_train_microbatch_size=4"
    with pytest.raises(ValueError, match="some ranks 1 rows and others 2"):
        sharded = composer_names(parallelism_config={"fsdp": {}})
        run_example("composer.md", sharded, (size, size.replace("4", "1")))
    with pytest.raises(ValueError, match="device_train_microbatch_size to a number"):
        run_example("composer.md", composer_names(), (size, size.replace("4", "None")))


def in_a_recipe(trainer):
    """In turn, rank 1 would get the first step's three long rows. The second step has only three rows."""
    name, sizes = f"dealt {trainer}", ["global_train_batch_size=8", "device_train_microbatch_size=3"]
    recipes.straight(name, trainer, 2, *sizes, "device_eval_batch_size=1")
    assert 1 <= column(Path(name.replace(" ", "-")) / "two", "throughput/imbalance")[0] < 1.1


_CASES = [under_lightning, lightning_refuses_to_shard_it_again, a_length_from_before_the_group_is_refused]
if importlib.util.find_spec("composer"):
    import composer

    from liger_lightning.composer import Liger as ComposerLiger

    _CASES += [under_composer, composer_refuses_what_would_hang]
CASES = {case.__name__: case for case in _CASES}
CASES |= {f"recipe {trainer}": partial(in_a_recipe, trainer) for trainer in recipes.TRAINERS}
