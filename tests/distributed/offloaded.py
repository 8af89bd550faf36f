"""Under DDP, each rank offloads its own copy of the frozen weights, and the run is one process's."""

from functools import partial
from pathlib import Path

from tests.distributed.recipes import LORA, TRAINERS, assert_same_run, prepare, run, run_alone


def beside_ddp(trainer):
    folder = Path(f"offloaded-{trainer}").absolute()
    settings = [*prepare(folder, "llama"), LORA]
    offloaded = "fsdp_config={cpu_offload: true, sharding_strategy: NO_SHARD, memory_gib: 1e-6}"
    ours = run(folder / "two", *settings, offloaded, f"trainer={trainer}")
    assert_same_run(folder, ours, run_alone(folder / "one", *settings, "algorithms.liger=false"), 1e-4)


CASES = {f"under {trainer}": partial(beside_ddp, trainer) for trainer in TRAINERS}
