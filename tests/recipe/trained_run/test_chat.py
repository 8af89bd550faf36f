"""`chat`, with its prompts against those that training was given."""

import io
import shutil

import pytest
import torch

from liger_lightning.recipe.trained_run import chat as command
from tests.recipe.export.support import APART, load, lora, train
from tests.recipe.support import data, pretrained, save_tiny_model, tokenizer

TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture
def chat(work, monkeypatch):
    """Pipes text to the command, and returns the prompts that the model was given."""
    generate, prompts = command.generate_replies, []

    def recording(model, batch, *others):
        prompts.extend(batch)
        return generate(model, batch, *others)

    def run(text, *arguments):
        prompts.clear()
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline=""))
        assert work.command("chat", "--max-new-tokens", "6", *arguments) == 0, work.err
        return prompts[:]

    monkeypatch.setattr(command, "generate_replies", recording)
    return run


@pytest.mark.parametrize(
    ("row", "templated"),
    [
        ({"prompt": "Hi", "response": "Hello"}, False),
        ({"prompt": "Hi", "response": "Hello"}, True),
        ({"instruction": "Hi", "output": "Hello"}, False),
        ({"messages": TURNS}, False),
    ],
    ids=["plain", "template", "alpaca", "messages"],
)
def test_a_prompt_has_the_tokens_that_training_had(work, llama, chat, row, templated):
    settings = [*pretrained(llama), data(work.write("rows.jsonl", [row])), "max_duration=1ba"]
    settings.append(f"train_loader.dataset.chat_template={templated}")
    ((ids, targets),) = work.plan(*settings).train.examples(0)
    assert chat("\ufeffHi\r\n", work.train(*settings)) == [ids[: targets.argmax()].tolist()]


def test_replies_are_those_of_plain_peft_from_an_export_or_a_checkpoint(work, llama, chat):
    run = train(work, llama, lora(target_modules="all-linear"), APART)
    ids, replies = torch.tensor([tokenizer().encode("Count 3:")]), []
    for model in (load(run / "hf"), load(llama)):
        written = model.generate(input_ids=ids, max_new_tokens=6)[0, ids.shape[1] :]
        replies.append(tokenizer().decode(written, skip_special_tokens=True).lstrip() + "\n")
    assert replies[0] != replies[1]
    for choice in ([run], [run, "--step", "2"], [run / "hf"]):
        chat("Count 3:\n", *choice)
        assert work.out == replies[0]


def test_lines_are_one_conversation_until_an_empty_one(work, llama, chat):
    first, second, third = map(tokenizer().decode, chat("one\ntwo\n\nthree", llama, "--system", "Be brief."))
    assert second.startswith(first) and "two" in second
    assert third == first.replace("one", "three") and "Be brief." in third
    assert "cut off after 6 tokens" in work.err
    assert tokenizer().decode(*chat("three", llama, "--system", "")) == third.replace("Be brief.", "")


def test_sampled_replies_differ_between_chats_unless_a_seed_is_given(work, llama, chat):
    def replies(*keys):
        chat("one\n\ntwo\n\nthree", llama, "--temperature", "1", *keys)
        return work.out

    assert replies() != replies()
    assert replies("seed=1") == replies("seed=1") != replies("seed=2")


def test_a_merged_export_needs_neither_its_base_nor_its_data(work, llama, chat, monkeypatch):
    run = train(work, base := shutil.copytree(llama, work.path / "base"), lora())
    shutil.rmtree(base)
    (work.path / "rows.jsonl").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(work.path / "another user"))
    assert len(chat("Hi\n", run)) == 1 and "not at hand" in work.err
    assert chat("Hi\n", run, "train_loader.dataset.chat_template=false") == [tokenizer().encode("Hi")]
    assert work.command("chat", run, "--step", "2") == 1
    assert "add model.pretrained_model_name_or_path=PATH" in work.err


def test_a_long_conversation_forgets_its_start(work, chat, monkeypatch):
    model = save_tiny_model(work.path / "base", "gpt2", n_positions=64)
    prompts = chat("Hi\n" * 6, model)
    assert len(prompts) == 6 and max(map(len, prompts)) <= 64 - 6 and "forgotten" in work.err
    monkeypatch.setattr("sys.stdin", io.StringIO("x y " * 64))
    assert work.command("chat", model) == 1 and "64 positions" in work.err


def test_a_reply_is_printed_as_it_comes_and_cannot_drive_the_terminal(capsys):
    printer, printed = command._Printer(tokenizer()), []
    for token in tokenizer().encode("a é雪\x1b[2J\nb", add_special_tokens=False):
        printer.add(token)
        printed.append(capsys.readouterr().out)
    assert printed[0] == "a" and "".join(printed) == "a é雪\\x1b[2J\nb"
