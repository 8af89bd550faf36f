"""An export holds all that its base did, with the tokenizer and config that the run trained with."""

import contextlib
import json
import re
import shutil
from functools import partial

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from liger_lightning.recipe.config.data import Tokenizer
from liger_lightning.recipe.config.schema import Model
from liger_lightning.recipe.errors import RecipeError
from liger_lightning.recipe.model import hub, models
from tests.models import BEFORE_5
from tests.recipe.export.hub import serving
from tests.recipe.export.support import assert_scores_as_trained, lora, train
from tests.recipe.support import TINY, data, pretrained, save_as_bin, save_tiny_model, tokenizer

IN_BF16 = "callbacks.hf_checkpointer.precision=bfloat16"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def all_weights(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(
    ("setting", "number", "is_bin"),
    [(lora(), 2, False), ("model.config_overrides.num_hidden_layers=1", 1, False), (lora(), 2, True)],
    ids=["adapters", "a layer fewer", "from a .bin"],
)
def test_tensors_that_have_no_module_are_carried_over(work, llama, setting, number, is_bin):
    base = shutil.copytree(llama, work.path / "base")
    own, fc, norm = all_weights(base), torch.randn(32, 64).bfloat16(), torch.randn(32)
    extras = {"mtp.fc.weight": fc, "model.layers.2.enorm.weight": norm}
    save_file(own | extras, base / "model.safetensors", {"format": "pt"})
    if is_bin:
        save_as_bin(base)
    run = train(work, base, setting)
    assert_scores_as_trained(run)
    exported = all_weights(run / "hf")
    assert torch.equal(exported.pop("mtp.fc.weight"), fc)
    assert torch.equal(exported.pop(f"model.layers.{number}.enorm.weight"), norm)
    assert exported.keys() == {name for name in own if f".layers.{number}." not in name}


@pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")
@pytest.mark.parametrize("master", ["bfloat16", "float32"])
def test_what_the_base_kept_in_fp32_stays_so(work, master):
    """transformers itself knows of the routing bias, but not of the norm."""
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    shape = TINY["qwen2"] | experts | {"first_k_dense_replace": 0, "vocab_size": 512, "head_dim": 16}
    config = transformers.AutoConfig.for_model("glm4_moe", **shape)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained("base")
    tokenizer().save_pretrained(base := work.path / "base")
    stored = all_weights(base)
    wide = {
        x: 7 + torch.rand(stored[x].shape) / 20 for x in stored if x.endswith(("bias", "model.norm.weight"))
    }
    save_file(stored | wide, base / "model.safetensors", {"format": "pt"})
    exported = all_weights(train(work, base, lora(), IN_BF16, f"model.master_weights_dtype={master}") / "hf")
    assert len(wide) == 3 and exported.keys() == stored.keys()
    torch.testing.assert_close({name: exported.pop(name) for name in wide}, wide, rtol=0, atol=0)
    assert {x.dtype for name, x in exported.items() if "proj" in name} == {torch.bfloat16}


def test_a_tower_keeps_the_keys_that_it_was_published_with(work):
    base = save_tiny_model(work.path / "base", "gemma3")
    tower = re.compile(r"vision_tower\.(vision_model\.)?")
    stored = {tower.sub("vision_tower.vision_model.", name): x for name, x in all_weights(base).items()}
    save_file(stored, base / "model.safetensors", {"format": "pt"})
    run = train(work, base)
    assert_scores_as_trained(run)
    exported = all_weights(run / "hf")
    assert exported.keys() == stored.keys()
    assert all(torch.equal(exported[name], stored[name]) for name in filter(tower.match, stored))


def test_a_later_export_has_the_template_tokenizer_and_config_that_were_trained_with(work, llama):
    base, words = shutil.copytree(llama, work.path / "base"), tokenizer()
    words.chat_template = TEMPLATE
    words.save_pretrained(base)
    turns = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "Four."}]
    rows = data(work.write("rows.jsonl", [{"messages": turns}] * 8))
    run = work.train(*pretrained(base), f"tokenizer.name={base}", rows, lora(), "save_interval=3ba")
    words.chat_template = TEMPLATE.replace(":", " says ")
    words.add_tokens("<new>")
    words.save_pretrained(base)
    edit(base / "config.json", rms_norm_eps=0.5)
    work.write(run / "snapshot/customers.csv", "private")
    overrides = {"later": [], "login": ["tokenizer.kwargs.token=abcdefgh123"]}
    overrides["padded"] = ["tokenizer.kwargs.padding_side=left"]
    for folder, typed in overrides.items():
        assert work.command("export", run, "--output", folder, *typed) == 0, work.err
        later = transformers.AutoTokenizer.from_pretrained(folder)
        assert later.chat_template == TEMPLATE and later.get_vocab() == tokenizer().get_vocab()
        assert (later.padding_side == "left") == (folder == "padded")
        assert transformers.AutoConfig.from_pretrained(folder).rms_norm_eps == 1e-6
        assert not (work.path / folder / "customers.csv").exists()


@pytest.fixture
def serve(work, monkeypatch):
    """Stands in for the Hub, with no waits between tries."""
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(work.path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with contextlib.ExitStack() as stack:

        def start(*arguments, **keywords):
            address = stack.enter_context(serving(*arguments, **keywords))
            monkeypatch.setattr(hub, "hf_hub_download", partial(hub.hf_hub_download, endpoint=address))
            return Model(pretrained_model_name_or_path="someone/model", use_auth_token=False)

        yield start


@pytest.mark.parametrize("failures", [0, 2, 1000])
def test_an_outage_is_tried_again_and_is_never_taken_for_a_missing_file(work, serve, failures):
    name = "preprocessor_config.json"
    served = work.write(f"served/{name}", '{"patch_size": 14}')
    model = serve(served.parent, {name: failures}, is_mirror=not failures)
    assert models.find_file(model, "processor_config.json") is None
    if failures < 1000:
        assert models.find_file(model, name).read_text() == served.read_text()
    else:
        with pytest.raises(RecipeError, match=f"{name} of someone/model could not be fetched.*503"):
            models.find_file(model, name)


@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"])
def test_no_tokenizer_is_loaded_without_a_file_that_the_hub_failed_to_serve(serve, llama, monkeypatch, name):
    model = serve(llama, {name: 1000})
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer())
    with pytest.raises(RecipeError, match=f"{name} of another/tokenizer could not be fetched"):
        models.load_tokenizer(Tokenizer(name="another/tokenizer"), model)
    with pytest.raises(RecipeError, match="could not be fetched"):
        models.find_tokenizer("someone/model", model)


def test_a_finished_run_that_is_started_again_keeps_what_its_user_added(work):
    run = work.train("autoresume=true", run="run")
    added, card = work.write("run/hf/model.gguf", "mine"), work.write("run/hf/README.md", "My card")
    work.train("autoresume=true", run="run")
    assert (added.read_text(), card.read_text()) == ("mine", "My card")
    work.train("autoresume=true", "max_duration=4ba", run="run")
    assert (added.read_text(), (run / "hf/README.md.kept").read_text()) == ("mine", "My card")
    assert "4 of 4" in card.read_text()
