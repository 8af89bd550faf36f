"""LoRA trains the weights that a recipe means."""

import json

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file

from liger_lightning.recipe.config import fsdp
from liger_lightning.recipe.config.load import load_recipe
from liger_lightning.recipe.config.parse import Notices
from liger_lightning.recipe.config.schema import Model
from liger_lightning.recipe.errors import RecipeError
from liger_lightning.recipe.model.adapters import add_adapters
from liger_lightning.recipe.plan import make_plan
from liger_lightning.recipe.ranks import Ranks
from tests.models import BEFORE_5, tiny
from tests.recipe.support import SMOKE, TINY, column, data, pretrained, save_as_bin, save_tiny_model, weights

MLP = ["gate_proj", "up_proj", "down_proj"]
TALKS = [{"messages": [{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "High."}]}] * 2
END = 1
needs_stacked_experts = pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")


def lora(targets=("q_proj",), **settings):
    return f"model.peft_config={json.dumps({'r': 2, 'target_modules': targets} | settings)}"


@pytest.mark.parametrize(
    ("settings", "named", "nearest"),
    [
        ({"targets": ["q_proj", "v_porj"]}, "v_porj", "v_proj"),
        ({"targets": ["q_proj", "attn.o_proj"]}, "attn.o_proj", "self_attn.o_proj"),
        ({"modules_to_save": ["lm_haed"]}, "lm_haed", "lm_head"),
        ({"target_parameters": ["up_proj.wieght"]}, "up_proj.wieght", "up_proj.weight"),
        ({"rank_pattern": {"qproj": 4}}, "qproj", "q_proj"),
        ({"targets": ".*(q_proj|v_porj)"}, "v_porj", "v_proj"),
        ({"alpha_pattern": {"q_proj|v_porj": 4}}, "v_porj", "v_proj"),
        ({"exclude_modules": ["v_porj"]}, "v_porj", "v_proj"),
    ],
)
def test_a_name_that_matches_nothing_is_refused_with_the_nearest(work, settings, named, nearest):
    message = work.refusal(lora(**settings), command="check")
    assert f"`{named}` matches nothing" in message and f"nearest names are {nearest}," in message


@needs_stacked_experts
@pytest.mark.parametrize(
    ("kind", "settings", "adapted"),
    [
        ("gpt_oss", {"targets": MLP}, "0.down 0.gate_up 1.down 1.gate_up"),
        ("gpt_oss", {"targets": "all-linear"}, "0.down 0.gate_up 1.down 1.gate_up"),
        ("gpt_oss", {"targets": r".*(q_proj|mlp\.down_proj)"}, "0.down 1.down"),
        ("gpt_oss", {"targets": MLP[:2], "layers_to_transform": [1]}, "1.gate_up"),
        ("gpt_oss", {"targets": "all-linear", "exclude_modules": ".*experts.*"}, ""),
        ("gpt_oss", {"targets": "all-linear", "target_parameters": []}, ""),
        ("gpt_oss", {}, ""),
        ("gpt_oss", {"targets": ["q_proj", *MLP], "use_dora": True}, ""),
        ("qwen3_moe", {"targets": ["q_proj", *MLP], "init_lora_weights": "pissa"}, ""),
        ("qwen3_moe", {"targets": MLP, "layers_to_transform": [1]}, "1.down 1.gate_up"),
        ("qwen3_moe", {"targets": "all-linear", "exclude_modules": r".*(experts|gate).*"}, ""),
        ("qwen3_moe", {"targets": "all-linear", "exclude_modules": MLP}, "0.weight 1.weight"),
        ("qwen3_moe", {"target_parameters": ["down_proj"], "layers_to_transform": 0}, "0.down"),
        (
            "qwen3_moe",
            {"targets": MLP[2:], "layer_replication": [[0, 2], [1, 2]], "layers_to_transform": [2]},
            "2.down",
        ),
        ("mixtral", {"targets": ["q_proj", *MLP]}, "0.down 0.gate_up 1.down 1.gate_up"),
        (
            "qwen3_moe",
            {"targets": ["q_proj", *MLP], "lora_dropout": 0.1},
            "0.down 0.gate_up 1.down 1.gate_up",
        ),
    ],
)
def test_the_usual_names_reach_the_experts(work, monkeypatch, kind, settings, adapted):
    monkeypatch.setitem(TINY, "mixtral", TINY["qwen2"] | {"num_local_experts": 4})
    skeleton = work.plan(*pretrained(save_tiny_model(work.path / "base", kind)), lora(**settings)).skeleton
    found = [
        f"{name.split('.')[4]}.{module.parameter_name.removesuffix('_proj')}"
        for name, module in skeleton.named_modules()
        if hasattr(module, "parameter_name")
    ]
    assert " ".join(sorted(found)) == adapted


@needs_stacked_experts
def test_experts_are_trained_and_exported_while_the_linear_layers_keep_their_dropout(work):
    base = save_tiny_model(work.path / "base", "gpt_oss")
    settings = [*pretrained(base), lora(["q_proj", *MLP], lora_dropout=0.25)]
    assert {x.p for x in work.plan(*settings).skeleton.modules() if isinstance(x, torch.nn.Dropout)} == {0.25}
    before, after = load_file(base / "model.safetensors"), weights(work.train(*settings))
    changed = {name.split(".", 4)[-1] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"q_proj.weight", "experts.gate_up_proj", "experts.down_proj"}
    assert "experts' adapters run without it" in work.out


@needs_stacked_experts
def test_a_peft_that_takes_a_dense_layer_for_the_experts_is_refused(work, monkeypatch):
    import peft

    def misread(base, config, adapt=peft.get_peft_model):
        config.target_modules = {"q_proj"}
        return adapt(base, config)

    monkeypatch.setattr(peft, "get_peft_model", misread)
    base = save_tiny_model(work.path / "base", "qwen3_moe", mlp_only_layers=[1])
    message = work.refusal(*pretrained(base), lora(["q_proj", *MLP]), command="check")
    assert "`mlp.down_proj`" in message and "peft>=0.22" in message


@needs_stacked_experts
def test_layers_ranks_and_scales_hold_for_experts_and_in_the_exported_adapters(work):
    import peft

    base = save_tiny_model(work.path / "base", "qwen3_moe", num_hidden_layers=3, mlp_only_layers=[2])
    ranks = {"gate_proj": 3, "up_proj": 3}
    targets = lora(r".*layers\.[12]\..*(q|gate|up|down)_proj", rank_pattern=ranks, alpha_pattern={"w2": 1})
    if Version(peft.__version__) < Version("0.22"):
        assert "peft>=0.22" in work.refusal(*pretrained(base), targets, command="check")
        return
    run = work.train(*pretrained(base), targets, "max_duration=1ba")
    loaded = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base), run / "hf/adapters"
    )
    found = {
        f"{name.split('.')[4]}.{getattr(x, 'parameter_name', name.split('.')[-1])}": (
            x.r["default"],
            x.scaling["default"],
        )
        for name, x in loaded.named_modules()
        if isinstance(x, peft.tuners.lora.LoraLayer)
    }
    expected = {"1.q_proj": (2, 4), "1.gate_up_proj": (6, 8 / 3), "1.down_proj": (2, 0.5), "2.q_proj": (2, 4)}
    assert found == expected | {"2.gate_proj": (3, 8 / 3), "2.up_proj": (3, 8 / 3), "2.down_proj": (2, 4)}
    merged = transformers.AutoModelForCausalLM.from_pretrained(run / "hf")
    torch.testing.assert_close(loaded.merge_and_unload().state_dict(), merged.state_dict())


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("llama", {"layers_to_transform": [0, 7]}, "the layers are 0 to 1, so 7 matches nothing"),
        ("gemma3", {"targets": ["q_proj", "fc1"]}, "`fc1` matches only what text never trains"),
        pytest.param("gpt_oss", {"targets": MLP[1:]}, "Name both", marks=needs_stacked_experts),
        pytest.param(
            "qwen3_moe",
            {"targets": MLP, "rank_pattern": {"up_proj": 1}},
            "the same values",
            marks=needs_stacked_experts,
        ),
    ],
)
def test_targets_that_cannot_be_trained_as_asked_are_refused(work, kind, settings, words):
    base = save_tiny_model(work.path / "base", kind)
    assert words in work.refusal(*pretrained(base), lora(**settings), command="check")


def base_with(work, row, tied=False, in_embedding=False):
    """A base whose end token has `row(table)` in its head, or else in its embedding."""
    base = save_tiny_model(work.path / "base", "llama", tie_word_embeddings=tied)
    tensors = load_file(base / "model.safetensors")
    table = tensors["model.embed_tokens.weight" if tied or in_embedding else "lm_head.weight"]
    table[END] = row(table)
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    return [*pretrained(base), data(work.write("talks.jsonl", TALKS)), lora()], table


ROWS = {
    "zero": lambda table: 0,
    "a near copy": lambda table: table[500] + 1e-4 * torch.randn(32),
    "the mean": lambda table: table.mean(0),
    "its own": lambda table: table[END],
}


@pytest.mark.parametrize(("row", "tied"), [*((row, False) for row in ROWS), ("zero", True)])
def test_an_end_token_is_trained_if_the_base_never_did(work, row, tied):
    settings, before = base_with(work, ROWS[row], tied)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        work.train(*settings, "max_duration=1ba") / "hf"
    )
    changed = (model.lm_head.weight != before).any(1).nonzero().flatten().tolist()
    assert changed == ([] if row == "its own" else [END])
    assert ("never learned to end a reply with </s>" in work.out) == bool(changed)


def test_a_trained_head_is_left_alone_whatever_the_embedding_holds(work):
    settings = base_with(work, ROWS["the mean"], in_embedding=True)[0]
    work.train(*settings, "max_duration=1ba", "callbacks.hf_checkpointer=false", "algorithms.liger=false")
    assert "never learned" not in work.out


@pytest.mark.parametrize("row", ["zero", "its own"])
def test_an_end_tokens_row_is_read_from_a_bin_file_too(work, row):
    settings = base_with(work, ROWS[row])[0]
    save_as_bin(work.path / "base")
    work.train(*settings, "max_duration=1ba", "callbacks.hf_checkpointer=false")
    assert ("never learned" in work.out) == (row == "zero")


def test_a_run_with_a_trained_end_token_resumes_exports_and_lends_its_weights(work):
    settings = [*base_with(work, ROWS["zero"])[0], "scheduler=null", "save_interval=1ba"]
    settings += [f"eval_loader.dataset.hf_name={work.path / 'talks.jsonl'}"]
    straight = work.train(*settings, "max_duration=2ba")
    work.train(*settings, "max_duration=1ba", run="run")
    run = work.train(*settings, "max_duration=2ba", "autoresume=true", run="run")
    assert work.command("export", run, "--step", "2") == 0
    torch.testing.assert_close(weights(run, "hf-ba2"), weights(straight), rtol=0, atol=0)
    # Adapters that were trained without the token's rows can start a run too.
    without = work.train(*settings, "max_duration=2ba", "model.complete_peft_config=false")
    stored = torch.load(without / "checkpoints/ba2.pt")
    torch.save(stored | {"complete_peft_config": True}, without / "checkpoints/ba2.pt")
    for first in (run, without):
        load = [f"load_path={first}/checkpoints/ba2.pt", "load_weights_only=true", "max_duration=1ba"]
        second = work.train(*settings, *load)
        assert column(second, "initial_eval_loss") == pytest.approx(column(first, "eval_loss")[-1:])
        assert "never learned" in work.out


def test_a_reference_with_the_adapters_off_has_the_bases_end_token(work):
    pairs = [{"prompt": f"Pier {n}?", "chosen": " Open.", "rejected": " Ask me later."} for n in range(2)]
    settings = [
        *base_with(work, ROWS["zero"])[0],
        data(work.write("pairs.jsonl", pairs)),
        "objective.name=dpo",
    ]
    settings += ["callbacks.hf_checkpointer=false"]
    off, copy = (work.train(*settings, f"objective.reference={kind}") for kind in ("adapters_off", "copy"))
    assert "never learned" in work.out
    assert column(off, "loss") == pytest.approx(column(copy, "loss"), rel=1e-5)


@needs_stacked_experts
def test_fsdp1_gives_way_to_the_experts_unless_the_recipe_asks_for_it(work):
    base = save_tiny_model(work.path / "base", "gpt_oss")
    settings = [*pretrained(base), lora(MLP), "trainer=composer", "device_train_microbatch_size=1"]
    on_gpus = Ranks(0, 2, 2, torch.device("cuda"))

    def version(*overrides):
        recipe = load_recipe(SMOKE, [*settings, "fsdp_config={}", *overrides], notices := Notices())
        fsdp.settle(recipe, on_gpus, notices)
        assert recipe.fsdp_config.version == 1
        return make_plan(
            recipe, SMOKE.parent, Ranks(0, 2, 2, torch.device("cpu")), notices
        ).placement.fsdp.version

    assert version() == 2
    with pytest.raises(RecipeError, match="version: 2"):
        version("fsdp_config.version=1")


@pytest.mark.parametrize("excluded", [None, ".*layers.1.*"])
def test_all_linear_leaves_out_what_peft_refuses(excluded):
    base = tiny("mamba2", num_heads=8, state_size=4)
    config = {"r": 2, "target_modules": "all-linear", "exclude_modules": excluded}
    model = add_adapters(base, Model(peft_config=config))
    adapted = [name.split("layers.")[1] for name, x in model.named_modules() if hasattr(x, "lora_A")]
    assert adapted == ["0.mixer.in_proj", "1.mixer.in_proj"][: 1 if excluded else 2]
