"""A short training run, and its judge: one process that trains the model, not rewritten, on all the rows."""

import contextlib
import copy
import dataclasses
import os
from collections import Counter
from functools import partial
from itertools import product
from unittest import mock

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from liger_lightning._compat.wrappers import plain_name
from liger_lightning.kernels import launch
from liger_lightning.optim import AdamW
from liger_lightning.rewrite import trainers as session
from liger_lightning.rewrite.modules import block as blocks
from liger_lightning.rewrite.modules.head import call as head_call
from liger_lightning.rewrite.runtime.graphs import runner as director
from tests.accuracy import DEVICE
from tests.models import BEFORE_5, SIZES, batch, tiny

STEPS, LAYERS, CLIP = 3, 2, 0.5
ADAMW = {"lr": 0.01, "eps": 1e-2}  # With an eps this large, the gradient's scale shows in the update.
ALL_FAMILIES = os.environ.get("LIGER_FAMILIES") == "all"
_IMAGE = 2  # No text has this token.
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIZES = {
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "gpt_oss": {"num_local_experts": 32, "num_experts_per_tok": 2, "sliding_window": 5},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]}
    | {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
    "gemma4_text": {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1, "global_head_dim": 8}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": SIZES["vocab_size"]},
    "gemma3": {
        "text_config": SIZES,
        "vision_config": _TOWER | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
        "mm_tokens_per_image": 1,
        "image_token_index": _IMAGE,
    },
}


@dataclasses.dataclass(frozen=True)
class Case:
    engine: str  # ddp, fsdp1, fsdp2, zero2 or zero3.
    family: str = "llama"
    tied: bool = False
    lora: bool = False
    head_unit: bool = False
    reshard: bool = True
    hybrid: bool = False
    checkpointing: bool | str = False  # Or "reentrant".
    find_unused: bool = False
    rewrite_first: bool = False  # Lightning's callback rewrites after the wrap, and Composer's before.
    logits: str = ""  # Used after the model's forward, "beside" its loss or "alone".
    may_refuse: bool = False
    meta: str = ""  # On "all" ranks, or on all "others" than rank 0.
    adamw: bool = False
    bf16: bool = False
    options: tuple = ()

    @property
    def name(self):
        changed = [f for f in dataclasses.fields(self)[1:] if getattr(self, f.name) != f.default]
        return " ".join([self.engine, *(f"{f.name}={getattr(self, f.name)}" for f in changed)])

    def whole_model(self):
        torch.manual_seed(0)
        model = tiny(self.family, tie_word_embeddings=self.tied, **_SIZES.get(self.family, {})).cpu()
        if self.lora:
            targets = ["q_proj", "v_proj", "down_proj", "lm_head"]
            model = peft.get_peft_model(
                model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
            )
        return model

    def model(self):
        model = self.whole_model()
        if self.meta == "all" or (self.meta and dist.get_rank()):
            with torch.device("meta"):
                return transformers.AutoModelForCausalLM.from_config(model.config)
        return model

    def optimizer(self, parameters):
        trained = [p for p in parameters if p.requires_grad]
        # The hybrid's gradients are large. At 0.1 it diverges, and its weights' last bits decide the updates.
        rate = 0.01 if self.family in ("qwen3_5_text", "gemma4_text") else 0.1
        return AdamW(trained, max_grad_norm=CLIP, **ADAMW) if self.adamw else torch.optim.SGD(trained, rate)

    def loss(self, output, inputs):
        """The mean over these rows' targets."""
        if not self.logits:
            return output.loss
        scored = inputs["labels"][:, 1:] != -100
        extra = output.logits[:, :-1][scored].square().mean(-1).sum() / scored.sum().clamp_min(1)
        return 0.1 * extra + (output.loss if self.logits == "beside" else 0)


def steps(case=None):
    """Four rows a step, two for each rank. Rank 1's are short, and in the second step have no target.

    A model with a tower gets images in the second step alone. `some_images.py` has ranks that differ in that.
    """
    torch.manual_seed(1)
    made = [{name: x.cpu() for name, x in batch((12, 9, 4, 6 - step)).items()} for step in range(STEPS)]
    made[1]["labels"][2:] = -100
    if case and case.family == "gemma3":
        made[1]["input_ids"][:, 1] = _IMAGE
        made[1]["pixel_values"] = torch.randn(4, 3, 28, 28)
        for inputs in made:
            inputs["token_type_ids"] = (inputs["input_ids"] == _IMAGE).long()
    return made


def own_rows(inputs):
    rows = {name: x.chunk(2)[dist.get_rank()] for name, x in inputs.items()}
    width = int(rows["attention_mask"].sum(1).max())
    return {name: x[:, :width].contiguous() for name, x in rows.items()}


def targets(inputs):
    return int((inputs["labels"][:, 1:] != -100).sum())


def _local(x):
    return x.ds_tensor if hasattr(x, "ds_tensor") else getattr(x, "_local_tensor", x)


def gathered(case, model):
    """Each weight, flattened. Every engine gives rank 0 the first piece and rank 1 the rest."""
    for module in model.modules():
        if isinstance(module, FSDPModule):  # An evaluation leaves the root gathered.
            module.reshard()
    own = {
        plain_name(name): _local(p).detach().flatten().cpu().clone() for name, p in model.named_parameters()
    }
    both = [None, None]
    dist.all_gather_object(both, own)
    if case.engine in ("ddp", "zero2") or case.hybrid:
        torch.testing.assert_close(*both, rtol=0, atol=0)
        return own
    return {name: torch.cat([both[0][name], both[1][name]]) for name in own}


def _one_process(case, start, dtype=torch.float32):
    model = case.whole_model().to(DEVICE)
    weights = dict(model.named_parameters())
    assert weights.keys() == start.keys(), f"names or ties changed: {weights.keys() ^ start.keys()}"
    for name, weight in weights.items():
        assert case.meta == "all" or torch.equal(weight.flatten().cpu(), start[name]), f"{name} starts wrong"
        weight.detach().copy_(start[name].view_as(weight))
    trained = [weight for weight in weights.values() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, **ADAMW) if case.adamw else case.optimizer(trained)
    for inputs in steps(case):
        inputs, working = {name: x.to(DEVICE) for name, x in inputs.items()}, copy.deepcopy(model).to(dtype)
        case.loss(working(**inputs), inputs).backward()
        for weight, worked in zip(weights.values(), working.parameters(), strict=True):
            weight.grad = None if worked.grad is None else worked.grad.float()
        if case.adamw:
            assert torch.nn.utils.clip_grad_norm_(trained, CLIP) > CLIP
        optimizer.step()
        optimizer.zero_grad()
    return {name: weight.detach().flatten().cpu() for name, weight in weights.items()}


@contextlib.contextmanager
def counted_calls():
    calls = Counter()

    def count(name, function, *args, **kwargs):
        if name == "replay":
            calls["block"] += LAYERS
        elif not (DEVICE == "cuda" and torch.cuda.is_current_stream_capturing()):
            calls[name] += name in ("verify", "_run") or torch.is_grad_enabled()
        result = function(*args, **kwargs)
        if name == "verify":  # Until here, the calls were the rewrite's probes and checks.
            calls["block"] = calls["_run"] = calls["score"] = 0
            del calls["logits"]
        return result

    with contextlib.ExitStack() as stack:
        for home, name in ((blocks, "block"), (head_call, "score"), (session, "verify"), (launch, "_run")):
            stack.enter_context(mock.patch.object(home, name, partial(count, name, getattr(home, name))))
        stack.enter_context(
            mock.patch.object(head_call, "linear", partial(count, "logits", head_call.linear))
        )
        sided = partial(count, "block", blocks.block_with_sides)
        stack.enter_context(mock.patch.object(blocks, "block_with_sides", sided))
        stack.enter_context(mock.patch.object(director, "Replay", partial(count, "replay", director.Replay)))
        yield calls


def _update_error(weight, truth, start):
    """As a share of the update. A small update may fall either side of the weight's last bit."""
    error = ((weight - truth).abs() - torch.finfo(truth.dtype).eps * truth.abs()).clamp_min(0)
    return (error.norm() / (truth - start).norm().clamp_min(1e-30)).item()


def judge(case, fit):
    """`fit(case)` trains in microbatches of one row, and returns the first weights, model and optimizer."""
    torch.backends.cuda.matmul.allow_tf32 = False
    with counted_calls() as calls:
        try:
            start, model, optimizer = fit(case)
        except RuntimeError as error:
            if case.may_refuse and "keep_logits=True" in str(error):
                return
            raise
    end, truth = gathered(case, model), _one_process(case, start)

    def worst(weights):
        return max((_update_error(weights[name], truth[name], x), name) for name, x in start.items())

    # The updates are compared, not the weights, which would hide an error behind their own size.
    allowed = 2 * worst(_one_process(case, start, torch.bfloat16))[0] if case.bf16 else 2e-4
    assert worst(end)[0] <= allowed, f"the update is off by {worst(end)}, and {allowed} is allowed"

    microbatches = 2 * STEPS
    assert calls["verify"] == 1, calls
    assert calls["_run"] > 0 or DEVICE == "cpu", calls
    assert calls["score"] == (0 if dict(case.options).get("keep_logits") else microbatches), calls
    assert case.logits or "logits" not in calls, calls
    # Logits that are kept make a padded row run on the layers' own code.
    if not dict(case.options).get("keep_logits"):
        assert calls["block"] == microbatches * LAYERS * (2 if case.checkpointing is True else 1), calls
    if case.engine.startswith("fsdp") and not case.hybrid:
        _check_halves(case, model, optimizer, sum(x.numel() for x in start.values()))


def _check_halves(case, model, optimizer, whole):
    units = [m for m in list(model.modules())[1:] if isinstance(m, FSDPModule | FullyShardedDataParallel)]
    towers = case.family == "gemma3" and case.engine == "fsdp1"
    assert len(units) == LAYERS + case.head_unit + towers, f"{len(units)} units"

    def share(tensors):
        storages = {
            x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in map(_local, tensors)
        }
        return sum(storages.values()) / (4 * whole)

    assert 0.48 < share(model.parameters()) < 0.52, f"holds {share(model.parameters())} of the weights"
    if case.adamw:
        held = (
            share(state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")) / 2
        )
        assert 0.48 < held < 0.52, f"holds {held} of the optimizer's state"


def common_cases():
    """What both trainers must get right."""
    cases = [
        Case("ddp", tied=True),
        Case("ddp", find_unused=True),
        Case("ddp", find_unused=True, logits="alone"),
        Case("ddp", logits="beside", adamw=True),
    ]
    for engine in ("fsdp1", "fsdp2"):
        sharded = partial(Case, engine)
        cases += [
            sharded(),
            sharded(tied=True, adamw=True),
            sharded(family="mpt", tied=True),
            sharded(lora=True),
            sharded(head_unit=True),
            sharded(reshard=False, options=(("recompute", "full"),)),
            sharded(checkpointing=True, tied=True),
            sharded(logits="beside", may_refuse=True),
            sharded(logits="alone", tied=True, may_refuse=True),
            sharded(logits="beside", head_unit=True, may_refuse=True),
            sharded(logits="beside", head_unit=True, reshard=False, may_refuse=True),
            sharded(logits="alone", head_unit=True, reshard=False, may_refuse=True),
            sharded(logits="beside", head_unit=True, options=(("keep_logits", True),)),
            sharded(meta="all", tied=True),
        ]
    if not BEFORE_5:  # In each step, most experts get no token from some rank, and some from none.
        pairs = [("ddp", "gemma3"), ("fsdp2", "gemma3"), ("ddp", "qwen3_moe"), ("fsdp2", "qwen3_5_text")]
        pairs += [("fsdp2", "gemma4_text")]
        every = product(("ddp", "fsdp1", "fsdp2"), _SIZES)
        cases += [Case(engine, family) for engine, family in (every if ALL_FAMILIES else pairs)]
    # FSDP1 broadcasts weights on a GPU only.
    cases += [Case(engine, meta="others", tied=True) for engine in ["fsdp2"] + ["fsdp1"] * (DEVICE == "cuda")]
    return cases


def bf16_cases():
    sharded = [partial(Case, engine, bf16=True) for engine in ("fsdp1", "fsdp2")]
    variants = ({"tied": True, "adamw": True}, {"head_unit": True}, {"checkpointing": True})
    variants += ({"head_unit": True, "reshard": False, "logits": "beside", "may_refuse": True},)
    return [Case("ddp", bf16=True), *(make(**variant) for make in sharded for variant in variants)]
