"""A stored recipe reads back as the same recipe, without its secrets."""

import dataclasses
import json
import random
import string
import sys
import time

import pytest

from liger_lightning.recipe.config import redaction
from liger_lightning.recipe.config.load import load_recipe
from liger_lightning.recipe.config.parse import Notices
from liger_lightning.recipe.config.shipped import SHIPPED
from liger_lightning.recipe.config.stored import stored_text
from liger_lightning.recipe.errors import RecipeError
from liger_lightning.recipe.run.loggers import without_recorded_secrets
from tests.recipe.support import SMOKE, pretrained, tokenizer

SECRET = "made-up-4f9a1c"
HUB_SHAPED = "hf_" + string.ascii_letters[:34]
FRAGMENTS = [
    *(
        "${",
        "${HOME}",
        "${oc.env:HOME}",
        "}",
        "$",
        "\\",
        "\\\\",
        "???",
        "'",
        '"',
        "#",
        ": ",
        "- ",
        "*a",
        "&a",
        "!",
    ),
    *(
        " ",
        "\n",
        "\r",
        "\t",
        "\x85",
        "\xa0",
        "\u2028",
        "\ufeff",
        "\x1b",
        "é",
        "🦜",
        "{{ x }}",
        "%",
        "=",
        "<<",
    ),
    *(
        "1e3",
        "1",
        "_",
        ".",
        "e",
        "-",
        "007",
        "0x1F",
        "1:30",
        "no",
        "null",
        "~",
        "2024-01-15",
        ".inf",
        HUB_SHAPED,
    ),
]


@pytest.fixture(autouse=True)
def no_earlier_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_seen", set())


def load(path, *overrides):
    return load_recipe(path, overrides, Notices())


def read_back(recipe, folder):
    (folder / "recipe.yaml").write_text(stored_text(recipe), encoding="utf-8")
    return load(folder / "recipe.yaml")


@pytest.mark.parametrize("seed", range(10))
def test_any_text_and_number_reads_back_the_same(tmp_path, seed):
    draw = random.Random(seed)

    def text():
        return "".join(draw.choices(FRAGMENTS, k=draw.choice([1, 1, 2, 3, 8, 40])))

    def value(depth):
        if depth and draw.random() < 0.3:
            items = [value(depth - 1) for _ in range(draw.randrange(4))]
            return draw.choice([items, {f"k{n}": item for n, item in enumerate(items)}])
        number = draw.choice([1, -7, 10**12, 1.0, 1e-5, 3e22, draw.random()])
        return draw.choice([text(), text(), text(), number, True, None])

    recipe = load(SMOKE, "callbacks.generate_callback={interval: 1ba, prompts: [x]}")
    recipe.run_name = text()
    recipe.callbacks.generate_callback.prompts = [text() for _ in range(40)]
    recipe.train_loader.dataset.chat_template_kwargs = {text(): value(3) for _ in range(30)}
    # JSON tells 1 from 1.0 and from true, which `==` does not.
    before, after = (
        json.dumps(dataclasses.asdict(x), indent=1) for x in (recipe, read_back(recipe, tmp_path))
    )
    assert after == before


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.name)
def test_a_shipped_recipe_reads_back_the_same(tmp_path, path):
    assert read_back(load(path), tmp_path) == load(path)


@pytest.mark.parametrize(
    "settings",
    [
        ["train_loader.dataset.hf_kwargs={storage_options: {key: SECRET, secret: SECRET}}"],
        ["train_loader.dataset.hf_kwargs={storage_options: {token: {anything: [SECRET]}}}"],
        ["train_loader.dataset.hf_kwargs={headers: {X-Api-Key: SECRET, Cookie: a=SECRET}}"],
        ["train_loader.dataset.hf_kwargs={auth: [me, SECRET], sasToken: SECRET}"],
        ["train_loader.dataset.hf_kwargs={data_files: ['https://a.invalid/x?v=1&X-Amz-Signature=SECRET']}"],
        ["tokenizer.kwargs={proxies: {https: 'http://me:p@ss/SECRET@a.invalid:80'}}"],
        ["loggers.mlflow={tracking_uri: 'https://SECRET@a.invalid', tags: {service_token: SECRET}}"],
        ["loggers.wandb.init_kwargs={config: {password: 73194620}, notes: 'it is 73194620'}"],
        ["loggers.wandb.group=by-${model.use_auth_token}", "model.use_auth_token=SECRET"],
        [
            "loggers.wandb.tags=['${mine}']",
            "mine=SECRET",
            "loggers.wandb.init_kwargs.authorization=Bearer ${mine}",
        ],
        ["tokenizer.kwargs.vendor_key=SECRET", "train_loader.dataset.hf_kwargs.encryption_key=SECRET"],
        ["loggers.wandb.name=${oc.env:WANDB_API_KEY}"],
        ["loggers.wandb.init_kwargs.notes=see ${oc.env:CHAT_TOKEN}"],
    ],
)
def test_a_secret_is_not_stored(tmp_path, monkeypatch, settings):
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    monkeypatch.setenv("CHAT_TOKEN", SECRET)
    monkeypatch.setattr("liger_lightning.recipe.config.redaction._seen", set())
    recipe = load(SMOKE, *(setting.replace("SECRET", SECRET) for setting in settings))
    assert SECRET in repr(recipe) or "73194620" in repr(recipe)
    assert SECRET not in stored_text(recipe) and "73194620" not in stored_text(recipe)
    read_back(recipe, tmp_path)


def test_what_only_looks_like_a_secret_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("PWD", str(tmp_path))
    own = SMOKE.read_text() + "variables: {end_token: END_OF_TURN}\n"
    (tmp_path / "own.yaml").write_text(own)
    recipe = load(
        tmp_path / "own.yaml",
        f"train_loader.dataset.hf_name=/data/{HUB_SHAPED}/finetuning.jsonl",
        f"run_name={HUB_SHAPED}",
        "tokenizer.kwargs={eos_token: '${variables.end_token}', add_eos_token: true}",
        "train_loader.dataset.chat_template_kwargs={sort_key: question, home: 'see ssh://git@a.invalid?key=1'}",
        "model.config_overrides.num_experts_per_token=2",
        "model.use_auth_token=finetuning",
        "tokenizer.kwargs.cache=${oc.env:PWD}",
    )
    assert read_back(recipe, tmp_path) == dataclasses.replace(
        recipe, model=dataclasses.replace(recipe.model, use_auth_token=None)
    )


def test_an_address_is_stored_without_its_login(tmp_path):
    recipe = load(SMOKE, "loggers.mlflow.tracking_uri='db://me:hunter2@a.invalid:80/runs?sig=hunter2&ssl=1'")
    assert read_back(recipe, tmp_path).loggers.mlflow.tracking_uri == "db://a.invalid:80/runs?ssl=1"


def test_loggers_get_secrets_only_to_log_in_with(monkeypatch):
    overrides = [
        f"loggers.mlflow={{tracking_uri: 'db://me:{SECRET}@a.invalid', tags: {{api_key: {SECRET}, n: 1}}}}",
        f"loggers.wandb.init_kwargs={{settings: {{api_key: {SECRET}}}, config: {{token: {SECRET}, n: 1}}}}",
    ]
    monkeypatch.setattr(sys, "argv", ["liger-lightning", *overrides])
    loggers = without_recorded_secrets(load(SMOKE, *overrides).loggers)
    assert loggers.wandb.init_kwargs == {"settings": {"api_key": SECRET}, "config": {"n": 1}}
    assert loggers.mlflow.tags == {"n": 1} and SECRET in loggers.mlflow.tracking_uri
    assert SECRET not in " ".join(sys.argv)


def test_a_tokenizers_logins_reach_no_file_and_no_vocabulary(work, llama):
    kwargs = (
        f"{{use_auth_token: {SECRET}, hf_token: {SECRET}, proxies: {{x: 'http://me:{SECRET}@a.invalid'}}}}"
    )
    settings = [*pretrained(llama), f"tokenizer.kwargs={kwargs}", f"tokenizer.kwargs.api_key={SECRET}"]
    work.train(*settings, "save_interval=3ba")
    files = [path for path in work.path.rglob("*") if path.is_file()]  # The token cache is among them.
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    assert SECRET not in work.out + work.err


def test_a_run_with_more_new_tokens_than_a_recipe_may_list_reads_back(work, llama):
    words = tokenizer()
    words.add_tokens([f"<word{n}>" for n in range(6000)])
    words.save_pretrained("words")
    settings = [*pretrained(llama), "tokenizer.name=words", "model.allow_embedding_resizing=true"]
    recipe = work.plan(*settings, "model.peft_config={r: 2, trainable_token_indices: [7]}").recipe
    again = work.plan(recipe=work.write("stored.yaml", stored_text(recipe))).recipe
    assert again.model == recipe.model
    assert sum(map(len, again.model.peft_config["trainable_token_indices"].values())) == 12_001


def doubling(first, later):
    return (
        first + "\n" + "".join(later.replace("M", str(n + 1)).replace("N", str(n)) + "\n" for n in range(40))
    )


@pytest.mark.parametrize(
    "text",
    [
        doubling("é-0: xx", "é-M: ${é-N}${é-N}"),
        doubling("a0: [xx]", "aM: ['${aN[0]}${aN[0]}']"),
        doubling("a0: [xx]", "aM: ['${aN}', '${aN}']"),
        doubling("a0: xx", "kN: aN\naM: ${${kN}}${${kN}}"),
        doubling("a0: xx", "aM: ${oc.select:aN,x}${oc.select:aN,x}"),
        doubling("a0: {v: xx}", "bN: ${aN}\naM: {v: '${bN.v}${bN.v}'}"),
        "a: " + "x" * 500_000 + "\nb: " + "${a}" * 3000,
        "a: x\nb: " + "${a}" * 200_000,
        "a: [" + "1," * 5000 + "]\nb: [" + "'${a}'," * 3000 + "]",
    ],
    ids=["dashes", "indices", "lists", "nested", "resolver", "indirect", "long", "many", "wide"],
)
def test_every_kind_of_reference_counts_towards_the_limit(tmp_path, text):
    (tmp_path / "big.yaml").write_text(text, encoding="utf-8")
    start = time.process_time()
    with pytest.raises(RecipeError, match="2 MiB"):
        load(tmp_path / "big.yaml")
    assert time.process_time() - start < 5


def test_aliases_in_an_override_count_too():
    lists = ", ".join(f"&a{n + 1} [*a{n}, *a{n}]" for n in range(40))
    with pytest.raises(RecipeError, match="10,000 values"):
        load(SMOKE, f"tokenizer.kwargs.x=[&a0 [x], {lists}]")


def test_a_variable_may_have_a_dash_in_its_name(tmp_path):
    (tmp_path / "own.yaml").write_text(SMOKE.read_text() + "my-seed: 5\nseed: ${my-seed}\n")
    assert load(tmp_path / "own.yaml").seed == 5
