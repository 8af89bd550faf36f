"""`check` with `seq_parallel_world_size`. tests/distributed/shared_recipes.py trains with it."""

import re

import pytest
import torch

from liger_lightning.recipe.ranks import Ranks
from tests.recipe.support import SHORT, SMOKE, data

SHARED = "seq_parallel_world_size=2"


def pose_as(ranks, monkeypatch):
    monkeypatch.setattr(Ranks, "from_environment", lambda: Ranks(0, ranks, ranks, torch.device("cpu")))


@pytest.mark.parametrize(
    ("ranks", "settings", "message"),
    [
        (1, [SHARED], "does not divide the number of ranks, which is 1"),
        (3, ["seq_parallel_world_size=3"], "attention heads do not divide among them"),
        (2, [SHARED, "objective.name=medusa"], "next-token training only"),
        (2, [SHARED, "algorithms.liger=false"], "Turn them on: algorithms.liger={}"),
        (2, [SHARED, "algorithms.liger.unpad=false"], "Use algorithms.liger.unpad=true"),
        (2, [SHARED, "fsdp_config.version=1"], "does not go with FSDP1"),
        (2, [SHARED, "model.config_overrides.attention_dropout=0.1"], "does not run on our attention"),
    ],
)
def test_refusals(work, monkeypatch, ranks, settings, message):
    pose_as(ranks, monkeypatch)
    refusal = work.refusal(*settings, command="check")
    assert "`seq_parallel_world_size: " in refusal and message in refusal


def test_a_rank_holds_the_activations_of_its_share(work, monkeypatch):
    pose_as(2, monkeypatch)
    rows = work.write("rows.jsonl", [{"input_ids": [5] * 20_000}] * 2)
    sizes = {"max_position_embeddings": 20_000, "num_hidden_layers": 8, "intermediate_size": 8192}
    settings = [*SHORT, data(rows), "max_seq_len=20000", "device_train_microbatch_size=1"]
    settings += [f"model.config_overrides.{name}={size}" for name, size in sizes.items()]

    def activations(*more):
        assert work.command("check", SMOKE, *settings, *more) == 0, work.err
        return float(re.search(r"activations ([\d.]+)", work.out)[1])

    whole = activations()
    assert whole > 4 and activations(SHARED) == pytest.approx(whole / 2, abs=0.1)
    assert "2 ranks share the tokens of each microbatch" in work.out and "pool of CUDA graphs" not in work.out
