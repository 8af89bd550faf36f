"""The cases for 8-bit state, parameter groups and frozen weights in sharded recipes."""

from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.accuracy import distance
from tests.distributed.recipes import TRAINERS, prepare, run, run_alone
from tests.recipe.support import weights

GROUPS = ["optimizer.param_groups=[{param_str_match: norm, lr: 0.01}]", "optimizer.disable_grad=0.mlp"]


def eight_bits(name):
    """The state passes from one process to FSDP1's shards, to FSDP2's file, and back to one process."""
    folder = Path(name).absolute()
    settings = [*prepare(folder, "llama"), *GROUPS, "save_interval=1ba", "max_duration=5ba"]
    expected = weights(run_alone(folder / "full", *settings))
    settings += ["optimizer.state_bits=8", f"trainer={TRAINERS[-1]}"]
    ours, unfinished = folder / "ours", [*settings, "callbacks.hf_checkpointer=false"]
    run_alone(ours, *unfinished, "max_duration=1ba")
    run(ours, *unfinished, "max_duration=2ba", "fsdp_config={version: 1, state_dict_type: sharded}")
    run(ours, *unfinished, "max_duration=4ba", "fsdp_config.version=2")
    third = f"load_path={ours}/checkpoints/ba3.pt"
    again = run(folder / "again", *unfinished, "max_duration=4ba", "fsdp_config.version=2", third)
    fourth = [torch.load(x / "checkpoints/ba4.pt", "cpu") for x in (ours, again)]
    for key in ("weights", "optimizer") if not torch.cuda.is_available() else ():
        torch.testing.assert_close(fourth[0][key], fourth[1][key], rtol=0, atol=0)
    found, start = weights(run_alone(ours, *settings)), load_file(folder / "model/model.safetensors")
    for key in start:
        if "0.mlp" in key:
            assert torch.equal(found[key], start[key])
        else:
            assert 0 < distance(found[key] - start[key], expected[key] - start[key]) < 0.04, key


CASES = {"8-bit": partial(eight_bits, "8-bit")}
