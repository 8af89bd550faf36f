"""A recipe with `fsdp_config.cpu_offload` gives the run, the checkpoints and the export of one without."""

import re

import pytest
import torch
import transformers

from liger_lightning import Report
from liger_lightning.distributed import streaming
from liger_lightning.recipe import memory
from liger_lightning.recipe.model import models
from liger_lightning.recipe.model.trainee import build_trainee
from liger_lightning.recipe.ranks import Ranks
from liger_lightning.rewrite.runtime import offload
from tests.recipe.export.support import APART, lora, train
from tests.recipe.objectives import plain_grpo, plain_loop
from tests.recipe.support import (
    ONE_TRAINER,
    SHORT,
    SMOKE,
    TINY,
    TOKENIZER,
    column,
    data,
    pretrained,
    read_jsonl,
    save_tiny_model,
    weights,
)
from tests.recipe.test_memory import full_rows
from tests.recipe.trained_run.test_evaluate import assert_as_logged, evaluate

ON, LORA = "fsdp_config.cpu_offload=true", lora(target_modules="all-linear")
ALL = "fsdp_config={cpu_offload: true, memory_gib: 1e-6}"  # No layer fits.
PLACES = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
FUSED = Report({"unpad": 1, "loss": 1, "block": 8})


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("deep"), "llama", num_hidden_layers=4)


@pytest.fixture
def turns(monkeypatch):
    """It gains an entry whenever a streamed layer's weights are used."""
    found, begin = [], streaming._HostWeights.begin_turn
    monkeypatch.setattr(streaming._HostWeights, "begin_turn", lambda x: found.append(1) or begin(x))
    return found


def assert_same_run(ours, theirs):
    for name in ("initial_eval_loss", "loss", "grad_norm", "eval_loss"):
        assert column(ours, name) == pytest.approx(column(theirs, name), rel=1e-6), name
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=1e-6)


@PLACES
def test_qlora_samples_exports_and_evaluates_as_without(work, deep, turns, where):
    pytest.importorskip("bitsandbytes")
    settings = [LORA, "model.load_in_4bit=true", f"trainer={ONE_TRAINER}", "algorithms.liger.graphs=false"]
    settings += ["callbacks.generate_callback={prompts: [Count], interval: 1ba, max_new_tokens: 3}"]
    plain = train(work, deep, *settings)
    assert not turns
    with pytest.warns(UserWarning, match="streamed from the host"):
        run = train(work, deep, *settings, ALL)
    assert turns and "the frozen weights of 4 of 4 layers wait" in work.out
    assert "whole model" not in work.out and "leave the block" not in work.out
    assert_same_run(run, plain)
    assert read_jsonl(run / "samples.jsonl") == read_jsonl(plain / "samples.jsonl")
    for folder in (plain, run):
        assert work.command("export", folder, APART) == 0, work.err
    torch.testing.assert_close(weights(run, "hf-ba2/base"), weights(plain, "hf-ba2/base"), rtol=0, atol=0)
    turns.clear()
    assert_as_logged(evaluate(work, run / "hf-ba2", "--answers", "0"), run)
    assert turns


@PLACES
def test_a_resumed_run_reads_frozen_layers_from_its_checkpoint(work, deep, where):
    """The first run trains every weight, so the layers that the second freezes are no longer the files'."""
    start = train(work, deep, "callbacks.hf_checkpointer=false") / "checkpoints/ba2.pt"
    settings = ["optimizer.disable_grad='layers.[013]'", f"load_path={start}", "load_weights_only=true"]
    settings += ["autoresume=true", "eval_interval=1ba", "algorithms.liger.graphs=false"]
    plain = train(work, deep, *settings)
    stopped = train(work, deep, *settings, ALL, "max_duration=1ba", "save_interval=1ba")
    assert "built in host memory, since its weights come from `load_path`" in work.out
    train(work, deep, *settings, ALL, f"run_dir={stopped}")
    assert "Resuming after step 1" in work.out and "3 of 3 layers" in work.out
    assert_same_run(stopped, plain)


@PLACES
def test_what_is_written_while_a_layer_is_on_the_card_lasts(work, deep, where):
    plan = work.plan(*pretrained(deep), "optimizer.disable_grad=layers", ALL)
    placed, name = build_trainee(plan.model, plan.objective.hold, plan.placement), "mlp.down_proj.weight"
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(deep), torch.arange(6)[None]
    placed.module(tokens.to(where))
    for number in (3, 2):
        placed.fill(path := f"model.layers.{number}.{name}", model.get_parameter(path).data.mul_(50))
        hidden = torch.ones(1, 1, 32)
        angles = model.model.rotary_emb(hidden, tokens[:, :1])
        found = placed.module.model.layers[number](
            hidden.to(where), position_embeddings=[x.to(where) for x in angles]
        )
        expected = model.model.layers[number](hidden, position_embeddings=angles)
        torch.testing.assert_close(found, expected, check_device=False)
    torch.testing.assert_close(placed.module(tokens.to(where)).logits.cpu(), model(tokens).logits)


@PLACES
def test_a_reference_and_sampled_replies(work, tmp_path, turns, where):
    rows = work.write("rows.jsonl", plain_grpo.ROWS)
    settings = plain_grpo.settings(
        plain_grpo.save_model(tmp_path / "model"), rows, beta=0.1, reference="copy"
    )
    settings += [LORA, "max_duration=2ba", "callbacks.hf_checkpointer=false"]
    with pytest.warns(UserWarning, match="streamed from the host"):
        run = work.train(*settings, ALL)
    assert turns and re.search(r"weights of (\d) of \1 layers", work.out)
    plain = work.train(*settings)
    for name in ("reward", "grad_norm"):
        assert column(run, name) == pytest.approx(column(plain, name), rel=1e-4)


def test_a_tower_that_is_larger_than_the_language_model_stays(work, tmp_path):
    tower = TINY["gemma3"]["vision_config"] | {"hidden_size": 64, "num_hidden_layers": 5}
    folder = save_tiny_model(tmp_path / "model", "gemma3", vision_config=tower)
    assert work.command("check", SMOKE, *SHORT, *pretrained(folder), LORA, ALL) == 0, work.err
    assert "2 of 2 layers wait" in work.out


def test_only_a_teacher_is_frozen(work, llama, deep, turns):
    settings = [*plain_loop.SETTINGS, *pretrained(llama), data(work.write("rows.jsonl", plain_loop.TEXT))]
    settings += [f"objective={{name: distill, teacher: {deep}}}", "callbacks.hf_checkpointer=false"]
    run = work.train(*settings, ON)
    assert turns and "4 of 4 layers" in work.out
    assert column(run, "loss") == column(work.train(*settings), "loss")


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_the_model_is_never_whole_on_the_card(work, tmp_path, trainer, packed):
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
    }
    folder = save_tiny_model(tmp_path / "large", "llama", **sizes)
    settings = [*pretrained(folder), LORA, f"model.load_in_4bit={packed}", f"trainer={trainer}", ALL]
    settings += ["precision=amp_bf16", "model.master_weights_dtype=bfloat16", "max_seq_len=32"]
    settings += ["global_train_batch_size=1", "algorithms.liger.recompute=full"]
    layers = 24 * 2**22 * (0.5 if packed else 2)
    plan = work.plan(*settings)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    placed = build_trainee(plan.model, plan.objective.hold, plan.placement)
    assert torch.cuda.max_memory_allocated() - before < layers / 2
    del placed
    run = work.train(*settings, "callbacks.hf_checkpointer=false", "callbacks.memory_monitor={}")
    assert max(column(run, "memory/weights_mem")) * 1e9 < layers / 4


@pytest.fixture
def large(work, monkeypatch):
    """It has 8 layers of 32 MiB."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 8}
    transformers.LlamaConfig(vocab_size=512, **sizes).save_pretrained("model")
    monkeypatch.setattr(memory, "rewrite_report", lambda plan: FUSED)
    return [
        *(*pretrained("model"), f"tokenizer.name={TOKENIZER}", "callbacks.hf_checkpointer=false", lora()),
        *(full_rows(work, [64]), "precision=amp_bf16", "model.master_weights_dtype=bfloat16"),
        *("global_train_batch_size=1", "algorithms.liger.recompute=full"),
    ]


def test_as_many_layers_stay_as_fit(work, large):
    whole, layer = memory.estimate(work.plan(*large), 1, FUSED).peak, 2**25
    for short_by, count in ((-1, 0), (1, 5), (1.5 * layer, 6), (7 * layer, 8)):
        plan = work.plan(*large, ON, f"fsdp_config.memory_gib={(whole - short_by) / memory.GIB}")
        found = memory.estimate(plan, 1, FUSED)
        assert (found.host_weights, whole - found.peak) == (count * layer, max(count - 2, 0) * layer)
        assert (memory.replayed_peak(plan, 1, FUSED) is None) == bool(count)


def test_room_is_left_for_the_export(work, large):
    """Merging takes a layer, and three of its largest matrices in fp32: 80 MiB, more than a step adds."""
    large += [ON, f"fsdp_config.memory_gib={memory.estimate(work.plan(*large), 1, FUSED).peak / memory.GIB}"]
    assert work.plan(*large).placement.offloaded_share == 0
    assert work.plan(*large, "callbacks.hf_checkpointer={}").placement.offloaded_share == 7 / 8


def test_check_advises_it_unless_the_host_lacks_room(work, large, monkeypatch):
    room = memory.estimate(work.plan(*large), 1, FUSED).peak - 2**25
    monkeypatch.setattr(memory.advice, "_rooms", lambda plan: {"the card": room})
    assert work.command("check", SMOKE, *SHORT, *large) == 0, work.err
    assert f"with: {ON}\n" in work.out
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(memory.advice, "_USUAL_HOST", 0.09)
    assert memory.advice.advise(work.plan(*large), FUSED)[0].endswith("with: model.load_in_4bit=true")


@PLACES
def test_a_host_without_room_is_refused_before_anything_loads(work, deep, monkeypatch, where):
    monkeypatch.setattr(offload, "host_room", lambda: 1000)
    monkeypatch.setattr(models, "_from_pretrained", None)
    monkeypatch.setattr("liger_lightning.recipe.model.trainee.place_unread", None)
    assert "GiB of host memory, and 0.0 GiB is free" in work.refusal(*pretrained(deep), LORA, ALL)


def test_what_cannot_be_offloaded_is_refused(work, deep, monkeypatch):
    assert "no layer has any" in work.refusal(ON, command="check")
    assert "does not go with FP8" in work.refusal(ON, LORA, "precision=amp_fp8", command="check")
    monkeypatch.setattr(offload, "host_room", lambda: 150_000)  # The layers fit, but not the embeddings too.
    assert "since its weights are random" in work.refusal(
        *pretrained(deep), "model.pretrained=false", LORA, ON
    )
    monkeypatch.setattr(Ranks, "from_environment", lambda: Ranks(0, 2, 2, torch.device("cpu")))
    assert "sharding_strategy: NO_SHARD" in work.refusal(ON, LORA, command="check")
