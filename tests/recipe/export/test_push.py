"""`export --push`, against a stand-in for the Hub on loopback."""

import json

import pytest

from tests.recipe.export.hub import accepting
from tests.recipe.export.support import APART, assert_scores_as_trained, lora, train
from tests.recipe.support import pretrained

TOKEN = f"hf_{'t' * 34}"


@pytest.fixture
def hub(monkeypatch):
    with accepting(repositories := {}, TOKEN) as address:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield repositories


def test_the_upload_is_private_whole_and_holds_no_path_or_secret(work, llama, hub):
    run = train(work, llama, lora(base_model_name_or_path=str(llama)))
    assert work.command("export", run / "hf/adapters", "--push", "model") == 1 and APART in work.err
    checkpoints = (run / "checkpoints").rename(work.path / "checkpoints")
    work.write(run / "hf/customers.csv", "private")
    with (run / "hf/README.md").open("a") as card:
        card.write(f"My own words, and {TOKEN}.\n")
    settings = json.loads((path := run / "hf/tokenizer_config.json").read_text())
    path.write_text(
        json.dumps(settings | {"use_auth_token": "earlier-secret", "vocab_file": f"{llama}/vocab"})
    )

    assert work.command("export", run, "--push", "model") == 0, work.err
    files = hub["me/model"]["files"]
    assert hub["me/model"]["private"] and "customers.csv" not in files and "customers.csv" in work.out
    assert b"My own words" in files["README.md"] and "adapters/adapter_config.json" in files
    for name, content in files.items():
        for text in (str(llama.parent), TOKEN, "earlier-secret"):
            assert text.encode() not in content, name
        work.write(run / "downloaded" / name, content)
    assert_scores_as_trained(run, "downloaded")

    # Adapters take the merged model's place, and what the user put in the repository stays.
    files |= {"LICENSE": b"mine", "special_tokens_map.json": b'{"eos_token": "<other>"}'}
    checkpoints.rename(run / "checkpoints")
    assert work.command("export", run, APART, "--push", "me/model") == 0, work.err
    assert {"LICENSE", "adapter_model.safetensors"} <= files.keys()
    assert not {"config.json", "model.safetensors", "adapters/adapter_config.json"} & files.keys()
    # That class needs the base that the upload no longer names.
    assert b"AutoPeft" in (run / "hf-ba2/README.md").read_bytes() and b"AutoPeft" not in files["README.md"]
    # transformers 4 writes such a file itself.
    assert b"<other>" not in files.get("special_tokens_map.json", b"")
    assert json.loads((run / "hf-ba2/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        llama
    )


def test_nothing_becomes_public_unless_that_is_asked_for(work, llama, hub, monkeypatch):
    run = work.train(*pretrained(llama), "max_duration=1ba")
    hub["me/open"] = {"private": False, "files": {}}
    assert work.command("export", run, "--push", "me/open") == 1 and "--public" in work.err
    assert not hub["me/open"]["files"]
    for name in ("me/open", "me/new"):
        assert work.command("export", run / "hf", "--push", name, "--public") == 0, work.err
        assert not hub[name]["private"] and "model.safetensors" in hub[name]["files"]
    assert work.command("export", run, "--public") == 1 and "--push" in work.err
    assert work.command("export", run, "--push", "a/b/c") == 1 and "USER/NAME" in work.err
    monkeypatch.setenv("HF_TOKEN", "another")
    assert work.command("export", run, "--push", "me/other") == 1 and "hf auth login" in work.err
    assert hub.keys() == {"me/open", "me/new"}
