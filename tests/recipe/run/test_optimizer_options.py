"""Parameter groups, frozen weights, Muon, 8-bit state and updates in the backward pass, in recipes."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from liger_lightning.recipe.config.load import load_recipe
from liger_lightning.recipe.config.parse import Notices
from liger_lightning.recipe.config.schema import Optimizer, ParamGroup
from liger_lightning.recipe.errors import RecipeError
from liger_lightning.recipe.model.weight_groups import hidden_matrices
from liger_lightning.recipe.plan import check_setting
from liger_lightning.recipe.ranks import Ranks
from liger_lightning.recipe.run.optimizers import build_optimizer, set_rate
from tests.accuracy import distance
from tests.models import BEFORE_5, tiny
from tests.recipe.support import IN_ORDER, SHORT, SMOKE, column, data, pretrained, weights

GROUPS = (
    "optimizer.param_groups=[{param_str_match: 'layers\\.1.*norm', lr: 0.01, weight_decay: 0.5}, "
    "{param_str_match: norm|mlp, lr: 0.003}]"
)
FROZEN = "optimizer.disable_grad=[embed, 'layers\\.0']"
ONE_PASS = ["algorithms.gradient_clipping=false", "device_train_microbatch_size=auto"]
SMALL = "global_train_batch_size=2"
has_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")


def updates(found, start):
    return torch.cat([(found[name] - start[name]).flatten() for name in start])


def test_groups_and_frozen_weights_follow_torch_in_float64(work, trainer, llama):
    ids = torch.randint(2, 500, (3, 2, 9))
    rows = data(work.write("rows.jsonl", [{"input_ids": row} for row in ids.flatten(0, 1).tolist()]))
    settings = [*pretrained(llama), rows, *IN_ORDER, "global_train_batch_size=2", f"trainer={trainer}"]
    settings += [
        "optimizer={name: adamw, lr: 0.001, betas: [0.9, 0.95], eps: 0.001, weight_decay: 0}",
        GROUPS,
    ]
    settings += ["scheduler.name=linear_decay_with_warmup", "algorithms.gradient_clipping=false"]
    run = work.train(*settings, FROZEN, "callbacks.lr_monitor={}")

    model = transformers.AutoModelForCausalLM.from_pretrained(llama).double()
    layer, start = model.model.layers[1], load_file(llama / "model.safetensors")
    groups = [
        {"params": [*layer.self_attn.parameters(), model.lm_head.weight]},
        {"params": [*layer.mlp.parameters(), model.model.norm.weight], "lr": 0.003},
        {"params": [layer.input_layernorm.weight, layer.post_attention_layernorm.weight], "lr": 0.01},
    ]
    groups[2]["weight_decay"] = 0.5
    optimizer = torch.optim.AdamW(groups, 0.001, (0.9, 0.95), 0.001, 0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / 3)
    for batch in ids:
        model(batch, labels=batch).loss.backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    found, expected = weights(run), model.state_dict()
    for name in start:
        if "embed" in name or "layers.0" in name:
            assert torch.equal(found[name], start[name]), name
        else:
            assert distance(found[name] - start[name], expected[name] - start[name]) < 2e-3, name
    assert not (run / "findings.jsonl").read_text().count("gradient")


@pytest.mark.parametrize(
    "setting",
    [
        "optimizer.state_bits=8",
        "optimizer.name=adafactor",
        pytest.param("optimizer.name=muon", marks=has_muon),
    ],
)
def test_they_resume_and_export_bit_for_bit(work, llama, setting):
    settings = [*pretrained(llama), setting, GROUPS, FROZEN, "model.master_weights_dtype=bf16", SMALL]
    straight = work.train(*settings, "save_interval=1ba")
    resumed = work.train(*settings, f"load_path={straight}/checkpoints/ba2.pt")
    assert work.command("export", straight, "--output", "again") == 0, work.err
    for found in (weights(resumed), weights(work.path, "again")):
        torch.testing.assert_close(found, weights(straight), rtol=0, atol=0)


def test_a_checkpoint_is_whole_and_goes_on_under_other_settings(work, llama):
    """The second run has other random weights, thaws what was frozen, regroups, and packs the state."""
    first = work.train(*pretrained(llama), FROZEN, GROUPS, SMALL, "save_interval=1ba", "scheduler=null")
    path, random = first / "checkpoints/ba2.pt", [*pretrained(llama), "model.pretrained=false", SMALL]
    second = work.train(*random, f"load_path={path}", "optimizer.state_bits=8", "save_interval=1ba")
    assert column(second, "loss") == pytest.approx(column(first, "loss")[2:], rel=1e-6)
    stored = torch.load(second / "checkpoints/ba3.pt")
    steps = {name: stored["optimizer"][n]["step"] for n, name in enumerate(stored["weights"])}
    assert steps == {name: 1 if "embed" in name or "layers.0" in name else 3 for name in steps}
    stored["optimizer"][0]["format_version"] += 1
    torch.save(stored, "later.pt")
    assert "format version 2. Upgrade" in work.refusal(*random, "load_path=later.pt")


def test_frozen_adapters_are_exported_and_the_base_is_still_checked(work, llama):
    lora = ["model.peft_config={r: 2, target_modules: [q_proj]}", "optimizer.disable_grad=lora_A", SMALL]
    run = work.train(*pretrained(llama), *lora, "save_interval=1ba")
    first, last = (torch.load(run / f"checkpoints/ba{step}.pt") for step in (1, 3))
    assert {"lora_A" in name for name in last["weights"]} == {True, False}
    for name, value in last["weights"].items():
        assert torch.equal(value, first["weights"][name]) == ("lora_A" in name)
    assert len(load_file(run / "hf/adapters/adapter_model.safetensors")) == len(last["weights"])
    other = [*pretrained(llama), "model.pretrained=false", *lora, f"load_path={run}/checkpoints/ba1.pt"]
    assert "other frozen weights" in work.refusal(*other)


def test_in_backward_gives_the_ordinary_run(work, trainer, llama):
    settings = [
        *pretrained(llama),
        "max_duration=2ba",
        *ONE_PASS,
        "optimizer.state_bits=8",
        GROUPS,
        f"trainer={trainer}",
        SMALL,
    ]
    early = work.train(*settings, "optimizer.in_backward=true")
    ordinary = work.train(*settings, "device_train_microbatch_size=2")
    torch.testing.assert_close(weights(early), weights(ordinary), rtol=0, atol=0)
    assert column(early, "grad_norm") == pytest.approx(column(ordinary, "grad_norm"), rel=1e-5)
    assert (early / "findings.jsonl").read_text() == (ordinary / "findings.jsonl").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["optimizer.disable_grad=[norm, nrom]"], "`nrom` matches no trained weight. Names are like model."),
        (["optimizer.disable_grad=weight"], "no weight to train"),
        (["optimizer.disable_grad='*.bias'"], "no regular expression"),
        (["optimizer.param_groups=[{param_str_match: nrom}]"], "`nrom` matches no trained weight"),
        ([GROUPS, "optimizer.disable_grad=norm"], "is frozen by `disable_grad`"),
        (["optimizer.param_groups=[{param_str_match: norm, betas: [0.9]}]"], "param_groups.0.betas"),
        (["optimizer.name=decoupled_lionw", "optimizer.state_bits=8"], "takes no `optimizer.state_bits`"),
        (["optimizer.state_bits=4"], "Set it to `8`"),
        (["optimizer.in_backward=true"], "algorithms.gradient_clipping=false"),
        (["optimizer.in_backward=true", *ONE_PASS, "precision=amp_fp16"], "precision=amp_bf16"),
        (["optimizer.in_backward=true", *ONE_PASS, "device_train_microbatch_size=1"], "cannot accumulate"),
    ],
)
def test_refusals(work, settings, message):
    assert message in work.refusal(*settings, command="check")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["optimizer.in_backward=true", *ONE_PASS], "other ranks"),
        (["optimizer.name=muon", "fsdp_config={}"], "whole matrices"),
        (["optimizer.name=muon"], "torch 2.9"),
    ],
)
def test_refusals_on_two_ranks_of_an_old_torch(work, monkeypatch, settings, message):
    monkeypatch.delattr(torch.optim, "Muon", raising=False)
    recipe = load_recipe(SMOKE, [*SHORT, *settings], Notices())
    with pytest.raises(RecipeError, match=message):
        check_setting(recipe, Ranks(0, 2, 2, torch.device("cpu")), Notices())


@has_muon
def test_a_group_of_muons_matrices_takes_no_betas(work):
    group = "optimizer.param_groups=[{param_str_match: q_proj, betas: [0.8, 0.9]}]"
    assert "takes no `betas`" in work.refusal("optimizer.name=muon", group, command="check")
    only_matrices = "optimizer.disable_grad=[embed, norm, head]", "optimizer.eps=1e-6"
    assert "takes no `betas`" in work.refusal("optimizer.name=muon", *only_matrices, command="check")
    mixed = work.plan("optimizer.name=muon", group.replace("q_proj", "layers"))
    assert mixed.recipe.optimizer.param_groups[0].betas == [0.8, 0.9]


@pytest.mark.parametrize("name", ["decoupled_adamw", "decoupled_lionw", "adafactor"])
def test_each_group_steps_and_decays_by_its_own_settings(name):
    """At half of the schedule's peak, a constant gradient moves each weight by half of its group's rate."""
    model = torch.nn.LayerNorm(4)
    torch.nn.init.ones_(model.bias)
    group = ParamGroup(param_str_match="bias", lr=0.4, weight_decay=0.2)
    optimizer = build_optimizer(Optimizer(name=name, lr=0.1, param_groups=[group]), False, model)
    model.weight.grad, model.bias.grad = torch.ones(4), torch.ones(4)
    set_rate(optimizer, 0.05)
    optimizer.step()
    lost = 0.2 * (0.2 if name == "adafactor" else 0.5)
    assert (model.weight[0].item(), model.bias[0].item()) == pytest.approx((0.95, 1 - lost - 0.2))


@has_muon
@pytest.mark.skipif(BEFORE_5, reason="needs stacked experts")
def test_muon_orthogonalises_each_matrix_and_leaves_the_rest_to_adamw():
    model = tiny("gpt_oss", num_local_experts=2, num_experts_per_tok=1).cpu()
    names = {name.split(".", 3)[-1] for name, x in model.named_parameters() if x in hidden_matrices(model)}
    attention = {f"self_attn.{x}_proj.weight" for x in "qkvo"}
    assert names == attention | {"mlp.router.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
    matrices, twins = hidden_matrices(model), {}
    for weight in model.parameters():
        twins[weight] = [x.clone() for x in (weight.detach() if weight.ndim == 3 else [weight.detach()])]
    first, second = ([x for key in twins if (key in matrices) == kind for x in twins[key]] for kind in (1, 0))
    optimizers = [
        build_optimizer(Optimizer(name="muon", lr=0.01, weight_decay=0.1), False, model),
        torch.optim.Muon(first, 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(second, 0.01, (0.9, 0.95), weight_decay=0.1),
    ]
    for _ in range(2):
        for weight, parts in twins.items():
            weight.grad = torch.randn_like(weight)
            for part, grad in zip(parts, weight.grad.view(-1, *parts[0].shape), strict=True):
                part.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for weight, parts in twins.items():
        torch.testing.assert_close(weight.detach(), torch.stack(parts).view_as(weight))


@has_muon
def test_muon_keeps_updates_far_under_a_bf16_weights_spacing():
    moved, grad = [], torch.eye(32)
    for dtype in (torch.bfloat16, torch.float32):
        model, steps = tiny(num_hidden_layers=1).to("cpu", dtype), []
        weight = torch.nn.init.ones_(model.model.layers[0].self_attn.q_proj.weight)
        optimizer = build_optimizer(Optimizer(name="muon", lr=3e-4), False, model, steps.__len__)
        for step in range(100):
            weight.grad = grad.to(dtype)
            optimizer.step(), steps.append(step)
        moved.append(1 - weight.diagonal().double().mean().item())
    assert moved[1] / 100 < 2**-9 / 4 and moved[0] == pytest.approx(moved[1], rel=0.2)
