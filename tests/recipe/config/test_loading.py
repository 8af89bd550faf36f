import time

import pytest
import torch

from liger_lightning.recipe import memory
from liger_lightning.recipe.config.load import load_recipe
from liger_lightning.recipe.config.parse import Notices
from liger_lightning.recipe.config.redaction import redact
from liger_lightning.recipe.config.shipped import SHIPPED
from liger_lightning.recipe.ranks import Ranks
from tests.models import BEFORE_5
from tests.recipe.support import (
    ONE_TRAINER,
    SAMPLE,
    SMOKE,
    TOKENIZER,
    column,
    data,
    pretrained,
    read_jsonl,
    save_tiny_model,
    shared,
)

OLD_STYLE = """
global_seed: "3"
width: 64
eval_first: "true"
variables: {rate: 1.0e-3, spare: 1}
max_seq_len: ${width}
seed: ${global_seed}
model: {pretrained_model_name_or_path: some/model, loss_fn: torch_crossentropy}
rows: &rows {hf_name: a.jsonl, shuffle: false}
train_loader: {dataset: {<<: *rows, shuffle: true}, num_workers: 8, pin_memory: true}
eval_loader: {dataset: *rows}
optimizer: {lr: "${rate}"}
max_duration: 1ep
global_train_batch_size: 8
fsdp_config: {verbose: false}
"""


def test_variables_anchors_overrides_and_old_spellings(work):
    notices, path = (
        Notices(),
        work.write("old.yaml", b"\xef\xbb\xbf" + OLD_STYLE.replace("\n", "\r\n").encode()),
    )
    recipe = load_recipe(path, ["width=32", "variables.rate=5e-4", "optimizer.betas=[0.8,0.9]"], notices)
    assert (recipe.seed, recipe.train_loader.dataset.max_seq_len) == (3, 32)
    assert recipe.eval_first is True
    assert (recipe.optimizer.lr, recipe.optimizer.betas) == (5e-4, [0.8, 0.9])
    assert (recipe.train_loader.dataset.shuffle, recipe.eval_loader.dataset.shuffle) == (True, False)
    assert [line.split(": ")[0] for line in notices.lines()] == [
        "variables.spare",
        "model.loss_fn",
        "train_loader.num_workers, train_loader.pin_memory",
        "fsdp_config.verbose",
        "optimizer.weight_decay",
    ]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("cprecision=amp_bf16", "Did you mean `precision`?"),
        ("learning_rate=1e-4", "unknown key `learning_rate`. Here it is written like optimizer.lr="),
        ("train_loader.dataset.packing_ration=auto", "`train_loader.dataset.packing_ratio`?"),
        ("fsdp_config.sharding_stratgy=FULL_SHARD", "`fsdp_config.sharding_strategy`?"),
        ("algorithms.liger.recompte=full", "`algorithms.liger.recompute`?"),
        ("algorithms.liger.recompute=some", "recompute"),
        ("model.config_overrides.hiden_size=8", "`model.config_overrides.hidden_size`?"),
        ("model.peft_config.lora_alfa=8", "`model.peft_config.lora_alpha`?"),
        ("model.peft_config.peft_type=IA3", "Use LORA"),
        ("model.peft_config.target_modules=[nothing]", "all-linear"),
        ("variables.nothing=1", "unknown key `variables.nothing`"),
        (
            "callbacks.speed_monitor.gpu_flops_available=true",
            "gpu_flops_available` is `true`. Set it to a number",
        ),
        ("global_train_batch_size=0", "a whole number from 1"),
        ("device_train_microbatch_size=1.5", "a whole number from 1 or `auto`"),
        ("optimizer.name=sgd", "`decoupled_lionw`"),
        ("optimizer.lr=.nan", "a number above 0"),
        ("optimizer.lr=null", "`optimizer.lr` is missing"),
        ("optimizer.betas=[0.9]", "two numbers"),
        ("scheduler.name=constant", "takes no `scheduler.t_warmup`"),
        ("max_duration=100sp", "steps (100ba), epochs"),
        ("max_duration=0ba", "max_duration"),
        ("seed=${nowhere}", "nowhere"),
        ("seed=${seed}", "itself"),
        ("seed", "not key=value"),
        ("seed=[1", "override of `seed`"),
        ("icl_tasks=tasks.yaml", "In-context evaluations"),
        ("train_loader.dataset.remote=s3://bucket", "MDS streams"),
        ("model.name=hf_t5", "Encoder-decoder"),
        ("algorithms.gradient_clipping.clipping_type=value", "clipping_type: norm"),
        ("fsdp_config.activation_cpu_offload=true", "activation_checkpointing: true"),
        ("save_folder=s3://bucket/run", "object store"),
        ("load_path=missing.pt", "no file missing.pt"),
        ("autoresume=true", "run_name"),
        ("format_version=2", "format_version"),
        ("model.config_overrides.vocab_size=300", "300 embeddings"),
        ("model.config_overrides.max_position_embeddings=16", "16 positions"),
        ("tokenizer.name=.", "tokenizer.name"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_no_run_folder(work, override, expected):
    message = work.refusal(override)
    assert expected in message and "\n" not in message
    assert not (work.path / "runs").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: 1\n b: 2\n", "line 2"),
        ("seed:\xa01\nprecision: fp32\n", "line 1 has a no-break space"),
        ("seed: 1\nseed: 2\n", "duplicate key seed"),
        ("", "holds no `key: value`"),
        ("- a\n", "holds no `key: value`"),
        ("#" * (1 << 20) + "\n", "1 MiB"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "limit"),
        ("a0: xx\n" + "".join(f"a{n + 1}: ${{a{n}}}${{a{n}}}\n" for n in range(40)), "limit"),
    ],
    ids=["indent", "pasted", "duplicate", "empty", "list", "long", "aliases", "references"],
)
def test_a_broken_or_huge_recipe_is_refused_quickly(work, text, expected):
    start = time.process_time()
    assert expected in work.refusal(recipe=work.write("bad.yaml", text), short=False)
    assert time.process_time() - start < 3


@pytest.mark.parametrize(
    "setting",
    [
        "precision=amp_fp16",
        "optimizer.name=adafactor",
        "fsdp_config.version=1",
        "fsdp_config.use_orig_params=false",
        "fsdp_config.forward_prefetch=true",
        "fsdp_config.memory_gib=0",
    ],
)
def test_what_sharding_cannot_honour_is_refused_by_name(work, monkeypatch, setting):
    monkeypatch.setattr(Ranks, "from_environment", lambda: Ranks(0, 2, 2, torch.device("cpu")))
    sharded = [
        "fsdp_config.sharding_strategy=FULL_SHARD",
        "device_train_microbatch_size=1",
        "optimizer.betas=null",
    ]
    assert f"`{setting.split('=')[0]}" in work.refusal(*sharded, setting)


@pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")
def test_adapters_on_experts_are_refused_under_fsdp1(work, monkeypatch):
    monkeypatch.setattr(Ranks, "from_environment", lambda: Ranks(0, 2, 2, torch.device("cpu")))
    monkeypatch.setattr("liger_lightning.recipe.config.fsdp._runs_version_1", lambda ranks: True)
    model = pretrained(save_tiny_model(work.path / "model", "qwen3_moe"))
    adapters = "model.peft_config={target_modules: [], target_parameters: [experts.down_proj]}"
    assert "version: 2" in work.refusal(*model, adapters, "fsdp_config.version=1", command="check")


def test_check_divides_the_state_between_shards(work, monkeypatch):
    monkeypatch.setattr(Ranks, "from_environment", lambda: Ranks(0, 8, 4, torch.device("cpu")))
    held = {}
    for strategy in ("NO_SHARD", "HYBRID_SHARD", "FULL_SHARD"):
        plan = work.plan(f"fsdp_config.sharding_strategy={strategy}")
        held[strategy] = memory.estimate(plan, 1, None).optimizer
    assert held["NO_SHARD"] == 4 * held["HYBRID_SHARD"] == 8 * held["FULL_SHARD"]


def test_secrets_reach_neither_the_run_folder_nor_the_output(work, trainer, llama, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "made-up-secret")
    settings = [
        "model.use_auth_token=${oc.env:MY_TOKEN}",
        "tokenizer.kwargs={token: made-up-secret, pad_token: <s>}",
    ]
    run = work.train(*pretrained(llama), *settings, f"trainer={trainer}", "save_interval=1ba")
    assert "made-up-secret" not in work.out + work.err
    assert all(b"made-up-secret" not in path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert "pad_token: <s>" in (run / "recipe.yaml").read_text()
    assert "made-up-secret" not in work.refusal(*settings, "seed=${oc.env:MY_TOKEN}")


def test_passwords_and_keys_in_logger_settings_are_left_out():
    settings = {
        "tracking_uri": "db://me:hunter2@host/runs?sig=hunter2",
        "init_kwargs": {"api_key": "hunter2"},
    }
    assert redact(settings) == {"tracking_uri": "db://host/runs", "init_kwargs": {}}


def test_special_tokens_are_no_secrets():
    kept = {
        "image_token": "<image>",
        "boi_token": "BEGIN_IMAGE",
        "extra_special_tokens": {"row_token": "ROW"},
    }
    secret = {"token": "made-up", "use_auth_token": "made-up", "hf_token": "made-up"}
    assert redact({"tokenizer": {"kwargs": kept | secret}}) == {"tokenizer": {"kwargs": kept}}
    assert redact({"loggers": {"tracking_token": "made-up"}}) == {"loggers": {}}


@pytest.mark.parametrize("spelling", ["2024_01_15", "1e3", "007", "1.10", "12:30", "no", "0x1F"])
def test_values_that_are_text_keep_their_spelling(work, spelling):
    own = f"variables: {{name: {spelling}}}\nrun_dir: runs/at-${{variables.name}}\n"
    overrides = [f"run_name={spelling}", "seed=1_000", "train_loader.dataset.columns.text=${variables.name}"]
    overrides += [f"train_loader.dataset.hf_kwargs={{name: {spelling}, num_proc: 2}}"]
    overrides += [f"loggers.wandb.tags=[{spelling}]"]
    recipe = load_recipe(work.write("own.yaml", SMOKE.read_text() + own), overrides, Notices())
    dataset = recipe.train_loader.dataset
    assert (recipe.run_name, recipe.run_dir, recipe.seed) == (spelling, f"runs/at-{spelling}", 1000)
    assert (dataset.columns.text, recipe.loggers.wandb.tags) == (spelling, [spelling])
    assert dataset.hf_kwargs == {"name": spelling, "num_proc": 2}


def test_a_run_whose_name_was_once_read_as_a_number_is_found_again(work):
    overrides = ["run_name=2024_01_15", "autoresume=true"]
    assert load_recipe(SMOKE, overrides, Notices()).run_name == "2024_01_15"
    work.write("runs/20240115/recipe.yaml", "")
    assert load_recipe(SMOKE, overrides, notices := Notices()).run_name == "20240115"
    assert "runs/20240115" in notices.lines()[0]


def test_check_prints_the_plan_and_reads_no_weights(work, llama):
    (work.path / "bare").mkdir()
    work.write("bare/config.json", (llama / "config.json").read_text())
    rows = [{"prompt": "q", "response": "x" * n} for n in (2, 4, 30)] + [{"prompt": "q", "response": ""}]
    settings = [
        *pretrained("bare"),
        data(work.write("rows.jsonl", rows)),
        "max_seq_len=10",
        "trainer=lightning",
    ]
    assert work.command("check", SMOKE, *settings, "eval_loader=null") == 0
    for expected in (
        "3 examples, 22 tokens, 16 supervised",
        "4 rows, 1 truncated, 1 dropped (1 with no response, 0 with no target within max_seq_len)",
        "Steps: 3 (1 an epoch)",
        "Padding: 26.7%",
        "<s>q[[xx</s>]]",
        "Memory for each GPU",
        "norm",
    ):
        assert expected in work.out
    assert not (work.path / "runs").exists()


# tests/recipe/images/test_tutorial.py trains images.yaml as it is.
@pytest.mark.parametrize("name", sorted({path.name for path in SHIPPED.glob("*.yaml")} - {"images.yaml"}))
def test_each_shipped_recipe_trains_when_shrunk(work, trainer, name):
    kinds = {"mpt": "mpt", "qwen2": "qwen2", "qwen3": "qwen3_moe", "gpt-oss": "gpt_oss", "gemma-4": "gemma4"}
    kinds = {"qwen3.5": "qwen3_5"} | kinds
    kind = next((kind for start, kind in kinds.items() if name.startswith(start)), "llama")
    if BEFORE_5 and kind in ("qwen3_moe", "gpt_oss", "gemma4", "qwen3_5"):
        pytest.skip("needs transformers 5")
    if (kind in ("qwen3_moe", "gpt_oss", "gemma4", "qwen3_5") or "qlora" in name) and trainer != ONE_TRAINER:
        pytest.skip("the other trainer runs it")
    if "qlora" in name:
        pytest.importorskip("bitsandbytes")
    run = work.train(
        "model.config_overrides=null",
        f"model.pretrained_model_name_or_path={save_tiny_model(work.path / 'model', kind)}",
        f"tokenizer.name={TOKENIZER}",
        "max_seq_len=96",
        "global_train_batch_size=2",
        "max_duration=2ba",
        f"trainer={trainer}",
        *[f"objective.teacher={work.path / 'model'}"] * (name == "distill.yaml"),
        recipe=name,
        short=False,
    )
    assert column(run, "step") == [1, 2]
    if name == "grpo.yaml":  # A model with random weights gets no sum right.
        assert len(column(run, "reward")) == 2 and column(run, "eval_reward")
    else:
        assert column(run, "eval_loss") < column(run, "initial_eval_loss")
    assert read_jsonl(run / "rewrite.json")[0]["fused"]["loss"] == 1


def small(work, kind):
    folder = save_tiny_model(work.path / "model", kind)
    settings = [f"model.pretrained_model_name_or_path={folder}", f"tokenizer.name={folder}", data(SAMPLE)]
    return [*settings, "global_train_batch_size=2", "max_duration=2ba", "max_seq_len=64"]


@pytest.mark.parametrize("name", ["mpt-7b_dolly_sft", "dbrx-lora-ft"])
def test_foundry_recipes_train_on_a_small_model_and_data(work, trainer, name):
    settings = [*small(work, "mpt"), f"eval_loader.dataset.hf_name={SAMPLE}", "variables.max_seq_len=64"]
    run = work.train(
        *settings, f"trainer={trainer}", recipe=shared(f"foundry-yamls/{name}.yaml"), short=False
    )
    assert column(run, "step") == [1, 2] and len(column(run, "eval_loss")) == 1


@pytest.mark.parametrize(
    ("name", "overrides", "named"),
    [
        ("t5-small_dolly_sft", [], "Encoder-decoder"),
        ("llama-3-8b_domain_adapt", [], "MDS streams"),
        ("1b_local_data_sft", [], "object store"),
        ("1b_local_data_sft", ["load_path=null"], "no_bias: false"),
    ],
)
def test_foundry_recipes_that_we_lack_are_refused_by_name(work, name, overrides, named):
    recipe = shared(f"foundry-yamls/{name}.yaml")
    assert named in work.refusal("trainer=lightning", *overrides, recipe=recipe, short=False)


def test_foundrys_gpt2_recipe_trains_with_its_own_preprocessing(work, trainer):
    rows = [{"query": f"Pick {n}", "choices": ["a", "b"], "gold": n % 2} for n in range(17)]
    work.write("finetune_example/train.jsonl", rows)
    function = (
        "def multiple_choice(row): return {'prompt': row['query'], 'response': row['choices'][row['gold']]}"
    )
    work.write("finetune_example/preprocessing.py", function)
    settings = [*small(work, "gpt2")[:2], f"trainer={trainer}"]
    run = work.train(*settings, recipe=shared("foundry-yamls/gpt2-arc-easy--cpu.yaml"), short=False)
    assert column(run, "step") == [1, 2]
    assert "leaves out 1 rows" in work.out
