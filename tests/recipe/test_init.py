"""`init` writes a recipe that passes `check`, and that suits the rows and the card."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
import yaml

from liger_lightning import Report
from liger_lightning.recipe import memory
from liger_lightning.recipe.memory import advice
from tests.recipe.model.test_adapter_start import peft_export
from tests.recipe.support import column, tokenizer

PAIRS = [{"question": f"What is {n} + 1?", "answer": f"{n + 1}"} for n in range(20)]


def init(work, model, rows, *overrides, output="mine.yaml"):
    data = work.write("rows.jsonl", rows).name
    assert work.command("init", model, data, "--output", output, *overrides) == 0, work.err
    assert Path(output).read_text() in work.out
    assert work.command("check", output) == 0, work.err
    return yaml.safe_load(Path(output).read_text())


def test_the_recipe_trains_and_is_never_overwritten(work, llama):
    recipe = init(work, llama, PAIRS)
    assert recipe["train_loader"]["dataset"] == {
        "hf_name": "rows.jsonl",
        "chat_template": True,
        "eval_fraction": 0.1,
    }
    assert "peft_config" not in recipe["model"] and "0 truncated" in work.out
    lines = (text := Path("mine.yaml").read_text()).splitlines()
    for key in ("max_seq_len", "model", "chat_template", "eval_fraction", "lr", "t_warmup"):
        (place,) = (n for n, line in enumerate(lines) if line.strip().startswith(f"{key}:"))
        assert lines[place - 1].strip().startswith("#"), key
    assert work.command("train", "mine.yaml", "trainer=lightning") == 0, work.err
    assert column(Path("runs/mine"), "eval_loss")[-1] < column(Path("runs/mine"), "initial_eval_loss")[0]
    assert work.command("init", llama, "rows.jsonl", "--output", "mine.yaml") == 1
    assert "exists" in work.err and Path("mine.yaml").read_text() == text


@pytest.mark.parametrize(
    ("row", "objective", "templated"),
    [
        (
            {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]},
            None,
            True,
        ),
        ({"text": "word " * 3000}, None, False),
        ({"prompt": "Hi", "chosen": "Yes", "rejected": "No"}, {"name": "dpo"}, True),
        ({"prompt": "Hi", "completion": "Yes", "label": True}, {"name": "kto"}, True),
    ],
    ids=["messages", "text", "dpo", "kto"],
)
def test_each_layout_is_recognised(work, llama, row, objective, templated):
    recipe = init(work, llama, [row])
    dataset = recipe["train_loader"]["dataset"]
    assert (recipe.get("objective"), dataset["chat_template"]) == (objective, templated)
    assert recipe["max_seq_len"] == (2048 if "text" in row else 64) and "eval_fraction" not in dataset


def test_typed_keys_name_unknown_columns_and_no_secret_is_written(work, llama, monkeypatch):
    work.write("rows.jsonl", rows := [{"Ask ${it}": "Hi", "say": "Yes"}])
    assert work.command("init", llama, "rows.jsonl") == 1
    assert "line 1" in work.err and "columns.prompt=NAME" in work.err and not Path("recipe.yaml").exists()
    keys = ["train_loader.dataset.columns={prompt: 'Ask \\${it}', response: say}", "optimizer.lr=3e-3"]
    (work.path / "elsewhere").mkdir()
    recipe = init(
        work, llama, rows, *keys, f"model.use_auth_token=hf_{'a' * 34}", output="elsewhere/mine.yaml"
    )
    assert recipe["optimizer"]["lr"] == 3e-3 and "use_auth_token" not in recipe["model"]
    monkeypatch.chdir("elsewhere")
    assert work.command("check", "mine.yaml") == 0, work.err


def test_adapters_are_continued_with_their_own_settings(work, llama):
    recipe = init(work, peft_export(llama, work.path / "adapters"), PAIRS)
    assert recipe["model"].keys() == {"pretrained_model_name_or_path"} and recipe["optimizer"]["lr"] == 2e-4


def test_typed_sections_get_choices_that_suit_them(work, llama):
    longer = work.write("test.jsonl", [{"question": "x y " * 40, "answer": "z"}])
    keys = [f"eval_loader.dataset.hf_name={longer}", "scheduler.name=constant", "run_dir=out"]
    recipe = init(work, llama, PAIRS, *keys)
    assert recipe["eval_loader"]["dataset"]["chat_template"] and recipe["scheduler"] == {"name": "constant"}
    assert "test.jsonl: 1 rows, 0 truncated, 0 dropped" in work.out
    assert "runs/" not in Path("mine.yaml").read_text()


def test_checkpoints_follow_the_typed_length_of_the_run(work, llama):
    recipe = init(work, llama, PAIRS, "max_duration=200ep")
    assert (recipe["save_interval"], recipe["save_num_checkpoints_to_keep"]) == ("500ba", 1)
    recipe = init(work, llama, PAIRS, "max_duration=200ep", "save_interval=50ep", output="all.yaml")
    assert "save_num_checkpoints_to_keep" not in recipe


def test_no_recipe_is_written_for_a_reward_that_check_would_refuse(work, llama):
    keys = ["objective.name=grpo", "objective.rewards=[liger_lightning.rewards:absent]"]
    assert work.command("init", llama, work.write("rows.jsonl", PAIRS), *keys) == 1
    assert "cannot be imported" in work.err and not Path("recipe.yaml").exists()


def use_card(monkeypatch, gib):
    for module in (memory, advice):
        monkeypatch.setattr(module, "card_size", lambda _: int(gib * 2**30))


def test_long_rows_are_offloaded_before_they_are_cut(work, monkeypatch):
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 8, "num_attention_heads": 2}
    transformers.LlamaConfig(vocab_size=512, max_position_embeddings=8192, **shape).save_pretrained("model")
    tokenizer().save_pretrained("model")
    use_card(monkeypatch, 0.25)
    rows = [{"prompt": "Hi", "response": "x" * 8000}]
    recipe = init(work, "model", rows, "model.peft_config=null")
    assert recipe["algorithms"]["liger"] == {"recompute": "offload"}
    assert recipe["device_train_microbatch_size"] == 1
    assert "0 truncated" in work.out and "does not fit" not in work.out
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**20))
    recipe = init(work, "model", rows, "model.peft_config=null", output="small-host.yaml")
    assert recipe["algorithms"]["liger"] == {"recompute": "full"} and recipe["max_seq_len"] < 8000


def test_a_refusal_names_offloading_with_which_the_model_fits(work, monkeypatch):
    """Its 16 layers take 0.13 GiB in 4 bits, and eight times that in fp32."""
    pytest.importorskip("bitsandbytes")
    shape = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 16,
        "num_attention_heads": 8,
    }
    transformers.LlamaConfig(vocab_size=512, **shape).save_pretrained("model")
    tokenizer().save_pretrained("model")
    use_card(monkeypatch, 0.14)
    monkeypatch.setattr(memory, "rewrite_report", lambda _: Report({"unpad": 1, "loss": 1, "block": 16}))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**29, available=2**29))
    keys = ["model.peft_config={r: 1, target_modules: [q_proj]}"]
    assert work.command("init", "model", work.write("rows.jsonl", PAIRS), *keys) == 1
    assert "add fsdp_config.cpu_offload=true" in work.err
    recipe = init(work, "model", PAIRS, *keys, "fsdp_config.cpu_offload=true")
    assert recipe["model"]["load_in_4bit"] and recipe["fsdp_config"] == {"cpu_offload": True}


def test_a_smaller_card_gets_a_leaner_method(work, monkeypatch):
    """The model has 34 million weights: 0.13 GiB in fp32, and four times that to train them all."""
    pytest.importorskip("bitsandbytes")
    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 2, "num_attention_heads": 8}
    transformers.LlamaConfig(vocab_size=512, **shape).save_pretrained("model")
    tokenizer().save_pretrained("model")
    methods = []
    for gib in (8, 0.4, 0.12):
        use_card(monkeypatch, gib)
        model = init(work, "model", PAIRS, output=f"{gib}.yaml")["model"]
        methods.append(("peft_config" in model, "load_in_4bit" in model))
        assert "does not fit" not in work.out
    assert methods == [(False, False), (True, False), (True, True)]
    use_card(monkeypatch, 0.001)
    assert work.command("init", "model", "rows.jsonl") == 1 and "does not fit" in work.err
