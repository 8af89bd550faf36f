"""Says where a run's models live, and the precision that they compute in."""

from dataclasses import dataclass

import torch

from ...distributed import Precision, ShardingPlan
from ..config.fsdp import shard_count
from ..config.schema import Fsdp
from ..ranks import Ranks


@dataclass(frozen=True)
class Placement:
    ranks: Ranks
    fsdp: Fsdp | None
    precision: str
    sharding: ShardingPlan | None = None  # It is chosen once the microbatch is known.
    offloaded_share: float | None = None  # So is this share of the layers, under `cpu_offload`.

    @property
    def shards(self) -> int:
        return self.sharding.shards if self.sharding else shard_count(self.fsdp, self.ranks)

    @property
    def is_sharded(self) -> bool:
        return self.shards > 1

    @property
    def saves_shards(self) -> bool:
        return bool(self.is_sharded and self.fsdp and self.fsdp.state_dict_type == "sharded")

    @property
    def gathered_dtype(self) -> torch.dtype | None:
        """Returns what FSDP rounds weights to as it gathers them, if anything."""
        rounds = self.is_sharded and self.fsdp and self.fsdp.mixed_precision != "FULL"
        return torch.bfloat16 if rounds and self.precision == "amp_bf16" else None

    @property
    def fsdp_precision(self) -> Precision:
        gathered, is_pure = self.gathered_dtype, self.fsdp and self.fsdp.mixed_precision == "PURE"
        return Precision(gathered, gathered and (gathered if is_pure else torch.float32))

    @property
    def half_dtype(self) -> torch.dtype | None:
        return {"amp_bf16": torch.bfloat16, "amp_fp16": torch.float16}.get(self.precision)

    @property
    def checkpoints_activations(self) -> bool:
        return bool(self.fsdp and self.fsdp.activation_checkpointing)

    @property
    def offloads_activations(self) -> bool:
        return bool(self.fsdp and self.fsdp.activation_cpu_offload)

    @property
    def offloads_weights(self) -> bool:
        return bool(self.fsdp and self.fsdp.cpu_offload)

    def autocast(self) -> torch.autocast:
        """Returns a context in the recipe's precision, for forward passes that no trainer runs."""
        return torch.autocast(self.ranks.device.type, self.half_dtype, enabled=self.half_dtype is not None)
