"""Ranks that share each row get the loss and the gradients of one plain process."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import liger_lightning
from liger_lightning.block import context
from liger_lightning.block.recompute import Recompute
from liger_lightning.ops import _shared_attention
from liger_lightning.rewrite.core.options import Options
from liger_lightning.rewrite.runtime import recompute
from liger_lightning.rewrite.sequence_parallel import share_rows
from liger_lightning.rewrite.trainers import TrainerRewrite
from liger_lightning.rewrite.verify import VerificationError
from tests.accuracy import DEVICE, distance
from tests.models import BEFORE_5, assert_same, batch, loss_and_gradients, tiny
from tests.rewrite.runtime.stand_in_card import with_room


def models(family="llama", settings=None, change=lambda model: model, **options):
    torch.manual_seed(0)
    plain = change(tiny(family, **settings or {}))
    shared = copy.deepcopy(plain)
    shared.report = liger_lightning.apply(shared, **options)
    share_rows(shared, dist.group.WORLD)
    return plain, shared


def averaged(model, inputs, autocast=None):
    """The loss is this rank's own. The gradients are the mean over the ranks, as a trainer takes it."""
    found = loss_and_gradients(model, inputs, autocast)
    for name, x in found.items():
        if name != "loss" and x is not None:
            found[name] = x.contiguous() / dist.get_world_size()
            dist.all_reduce(found[name])
    return found


def packed(rows):
    """Returns the real tokens as one row."""
    real = rows["attention_mask"].bool()
    positions = (real.cumsum(1) - 1)[real][None]
    return {name: rows[name][real][None] for name in ("input_ids", "labels")} | {"position_ids": positions}


def compare(*arguments, **options):
    plain, shared = models(*arguments, **options)
    # 29 tokens; a first share with no target; a dense batch; and fewer tokens than four ranks.
    # With two tokens the queries' true gradient is zero, and no relative error can be taken from that.
    for rows in (batch((13, 7, 9)), batch((21,), prompt=14), batch((8, 8)), batch((3,), prompt=1)):
        expected = loss_and_gradients(plain, rows)
        assert_same(averaged(shared, rows), expected)
        if len(rows["labels"]) == 3 and "rope_scaling" not in str(arguments) and arguments[:1] != ("mpt",):
            assert_same(averaged(shared, packed(rows)), expected)
    with torch.no_grad():
        torch.testing.assert_close(shared(**rows).loss, expected["loss"])
    return shared.report


def as_blocks(**options):
    ran = compare(**options).ran
    assert (ran["block"], ran["loss"]) == (2, 1)


def in_bf16():
    """On a GPU, these heads take the fast attention kernels. Unshared rounding is the yardstick."""
    plain, shared = models(settings={"head_dim": 64}, recompute="full")
    unshared = copy.deepcopy(plain)
    liger_lightning.apply(unshared)
    for rows in (batch((130, 77, 90)), batch((256,))):
        truth = loss_and_gradients(plain, rows)
        ours, theirs = (
            averaged(shared, rows, torch.bfloat16),
            loss_and_gradients(unshared, rows, torch.bfloat16),
        )
        for name, x in truth.items():
            assert distance(ours[name], x) <= 2 * distance(theirs[name], x) + 1e-3, name


def with_lora(model):
    import peft

    settings = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, settings)


def checkpointed(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def keeping_attention():
    """The rows are long by the whole batch's measure, though no share is."""
    plain, shared = models(recompute="full")
    rows, spy = batch((24,)), mock.Mock(wraps=_shared_attention.attention_forward)
    with (
        mock.patch.object(context, "LONG", 20),
        mock.patch.object(_shared_attention, "attention_forward", spy),
    ):
        assert_same(averaged(shared, rows), loss_and_gradients(plain, rows))
    assert spy.call_count == 2


def ranks_choose_other_levels():
    with with_room(1 if dist.get_rank() else 1e12):
        report = str(compare())
        # A layer may leave the block after its level was chosen.
        with mock.patch.object(recompute, "_leanest", return_value=Recompute.MLP):
            compare(block=False)
    assert ("'mlp'" in report) == bool(dist.get_rank()) and "'full'" not in report


def padding_anywhere():
    plain, shared = models("mistral", {"sliding_window": 5})
    rows = batch((13, 7, 9), side="left")
    rows["attention_mask"][0, 4:6], rows["labels"][0, 4:7] = 0, -100
    with pytest.raises(ValueError, match="Pad on the right, or pass position_ids"):
        shared(**rows)
    rows |= {"position_ids": torch.arange(13, device=DEVICE)[None], "num_items_in_batch": 50}
    assert_same(averaged(shared, rows), loss_and_gradients(plain, rows))


def nothing_to_learn():
    shared, rows = models()[1], batch()
    rows["labels"][:] = -100
    for mask in (rows["attention_mask"], torch.zeros_like(rows["attention_mask"])):
        assert not any(x.any() for x in averaged(shared, rows | {"attention_mask": mask}).values())


def no_tensor_of_whole_rows():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.numel() if type(result) is torch.Tensor else 0)
            return result

    shared = models(settings={"intermediate_size": 32, "vocab_size": 32}, recompute="full")[1]
    tokens, sizes = torch.randint(32, (1, 512), device=DEVICE), []
    shared(input_ids=tokens, labels=tokens)
    with Sizes():
        shared(input_ids=tokens, labels=tokens).loss.backward()
    assert 512 * 32 / dist.get_world_size() <= max(sizes) < 512 * 32


def refusals():
    shared, rows = models(graphs=True)[1], batch()
    with pytest.raises(ValueError, match="different batches"):
        shared(**rows | {"input_ids": rows["input_ids"].clamp_max(50 + dist.get_rank())})
    with pytest.raises(ValueError, match="the argument output_hidden_states"):
        shared(**rows, output_hidden_states=True)
    with pytest.raises(ValueError, match="predicted from a pad position"):
        shared(**rows | {"labels": rows["input_ids"]})
    with pytest.warns(UserWarning, match="run eagerly, because ranks share each row"):
        assert list(shared(**rows)) == ["loss"]
    shared.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="a hook watches them"):
        shared(**rows)


def verified():
    def first_step():
        model = models()[0]
        TrainerRewrite(model, Options(), torch.device(DEVICE))
        share_rows(model, dist.group.WORLD)
        model(**batch())

    first_step()
    with (
        mock.patch.object(_shared_attention, "_swapped", lambda x, group: x.contiguous()),
        pytest.raises(VerificationError, match="The fused loss"),
    ):
        first_step()


_FACTORS = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 16}
_LATENT = {"num_key_value_heads": 4, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 4}
_LATENT |= {"kv_lora_rank": 16, "q_lora_rank": 16, "first_k_dense_replace": 2}
CASES = {f"recompute {level}": partial(as_blocks, recompute=level) for level in ("cheap", "mlp", "offload")}
CASES |= {
    "one key head": partial(compare, "qwen3", {"num_key_value_heads": 1}),
    "three key heads": partial(
        compare, "llama", {"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 48}
    ),
    "alibi": partial(compare, "mpt", {"n_heads": 4}),
    "long rope": partial(
        compare, "llama", {"rope_scaling": {"rope_type": "longrope", "factor": 4.0, **_FACTORS}}
    ),
    "latent": partial(compare, "deepseek_v3", _LATENT, recompute="full"),
    "lora": partial(as_blocks, change=with_lora),
    "unfused": partial(compare, change=checkpointed, block=False, loss=False),
}
if not BEFORE_5:
    _EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5}
    CASES["no switch for the cache"] = partial(compare, "granitemoe", _EXPERTS)
    _LENDS = {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1, "global_head_dim": 8}
    _LENDS |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 97}
    CASES["shared keys"] = partial(compare, "gemma4_text", _LENDS, recompute="full")
    CASES["sinks"] = partial(compare, "gpt_oss", _EXPERTS, recompute="full")
for _case in (
    *(keeping_attention, ranks_choose_other_levels, padding_anywhere, nothing_to_learn),
    *(no_tensor_of_whole_rows, refusals, verified, in_bf16),
):
    CASES[_case.__name__.replace("_", " ")] = _case
