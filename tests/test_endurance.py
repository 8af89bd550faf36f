"""A long run on batches of ever-changing shapes."""

import psutil
import pytest
import torch

from benchmarks.workloads import LLAMA_1B, Workload
from liger_lightning.optim import AdamW

STEPS, SETTLED, MIB = 2000, 200, 2**20


def ragged_batches(workload, vocabulary):
    """The largest and the smallest come first, so that any later growth is a leak or fragmentation.

    torch gathers 16 rows or fewer with another kernel, and loading that takes 66 MiB of the host's, once.
    """
    draw = torch.Generator().manual_seed(0)
    lengths = [workload.length - 1] + [workload.length] * (workload.rows - 1)
    yield workload.batch(lengths, vocabulary, draw)  # The first step runs without graphs.
    yield workload.batch(lengths, vocabulary, draw)
    lengths = [4]
    for _ in range(STEPS - 2):
        yield workload.batch(lengths, vocabulary, draw)
        rows = int(torch.randint(1, workload.rows + 1, (), generator=draw))
        lengths = torch.randint(4, workload.length + 1, (rows,), generator=draw).tolist()


@pytest.mark.gpu
def test_memory_stays_flat_and_nothing_compiles(monkeypatch):
    pl = pytest.importorskip("lightning.pytorch")
    from liger_lightning.kernels import launch
    from liger_lightning.lightning import Liger, MemoryMonitor, ThroughputMonitor, TrainingGuard

    builds, run, readings = set(), launch._run, []
    monkeypatch.setattr(launch, "_run", lambda *arguments: builds.add(run(*arguments).hash))
    narrow = LLAMA_1B | {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    workload = Workload("ragged", narrow | {"num_key_value_heads": 2}, 8, 1024, "mixed", True, pad_to=1)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = workload.build(torch.device("cuda"), layers=2)

        def training_step(self, batch, index):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return AdamW(self.parameters(), 1e-4, max_grad_norm=1.0)

        def on_train_batch_end(self, *_):
            live = torch.cuda.memory_stats()["requested_bytes.all.current"]
            host = psutil.Process().memory_info().rss
            readings.append((live / MIB, torch.cuda.memory_reserved() / MIB, host / MIB, len(builds)))

    liger = Liger(strict=True, graphs=True)
    trainer = pl.Trainer(
        devices=1,
        precision="bf16-mixed",
        max_steps=STEPS,
        callbacks=[liger, ThroughputMonitor(), MemoryMonitor(), TrainingGuard()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    torch.cuda.empty_cache()
    trainer.fit(Module(), ragged_batches(workload, LLAMA_1B["vocab_size"]))
    live, reserved, host, kernels = zip(*readings[SETTLED:], strict=True)
    print(f"MiB live, reserved and on the host, and kernels: {readings[SETTLED]} to {readings[-1]}")
    assert len(readings) == STEPS and kernels[0] == kernels[-1] > 0 and liger.report.ran["graphs"] == 2
    assert max(live) - live[0] < 1  # The batch itself is still there.
    assert max(reserved) < 1.05 * reserved[0]
    assert max(host) - host[0] < 32
