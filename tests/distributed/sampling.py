"""The cases for `generate` on ranks that have different prompts, and finish at different times."""

import copy
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

import liger_lightning
from liger_lightning import distributed
from tests.accuracy import DEVICE
from tests.distributed.case import Case, steps
from tests.generation.support import assert_from, padded, prompts_of, seeded
from tests.models import VOCABULARY


def _wrapped(case, model):
    if case.engine == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    if case.engine == "fsdp1":
        return FullyShardedDataParallel(model, use_orig_params=True, device_id=0)
    distributed.shard(model, sharding_strategy="FULL_SHARD")
    return model


def samples_between_updates(case):
    rank, reference = dist.get_rank(), case.whole_model().to(DEVICE)
    model = copy.deepcopy(reference)
    if not case.lora:  # Without the rewrite, each length of prompt runs apart.
        liger_lightning.apply(model)
    model = _wrapped(case, model)
    optimizers = [case.optimizer(x.parameters()) for x in (model, reference)]
    prompts = prompts_of(*((6, 2, 4), (3,))[rank], seed=rank)
    sample = partial(liger_lightning.generate, model, max_new_tokens=5, num_return_sequences=2)
    for step in range(2):
        # One rank's replies end at their first token.
        ends = range(VOCABULARY) if rank == step else []
        result = sample(*padded(prompts), eos_token_id=ends, generator=seeded(rank))
        assert result.mask.shape == (2 * len(prompts), 1 if rank == step else 5) and result.mask.all()
        assert_from(reference, prompts, result)
        inputs = {name: x[:2].to(DEVICE) for name, x in steps()[0].items()}
        for trained, optimizer in zip((model, reference), optimizers, strict=True):
            trained(**inputs).loss.backward()
            if trained is model:  # What this gathers must not outlive the update.
                ids, mask = padded(prompts)
                assert len(sample(ids[:rank], mask[:rank]).tokens) == 2 * rank
            optimizer.step()
            optimizer.zero_grad()


CASES = {
    case.name: partial(samples_between_updates, case)
    for case in (Case("ddp"), Case("fsdp1"), Case("fsdp2", tied=True), Case("fsdp2", lora=True))
}
