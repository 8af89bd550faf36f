import gc
import math
import weakref

import pytest
import torch
import transformers

from liger_lightning.recipe import train as train_module
from liger_lightning.recipe.model.forward import add_neftune
from liger_lightning.recipe.run.training_run import TrainingRun
from liger_lightning.rewrite.core.patch import patch_of
from liger_lightning.rewrite.runtime.graphs import runner as director
from tests.models import MPT_IN_FLOAT64
from tests.recipe.support import (
    IN_ORDER,
    SAMPLE,
    UNEVEN,
    column,
    data,
    pretrained,
    read_jsonl,
    reference,
    save_tiny_model,
    weights,
)
from tests.rewrite.taped import TapedPool

LORA = "model.peft_config={r: 4, target_modules: all-linear}"


@pytest.mark.parametrize(("microbatch", "liger"), [(1, "{}"), (2, "null"), (3, "{}"), (4, "{}")])
def test_steps_equal_a_float64_loop_whatever_the_microbatch(work, trainer, llama, microbatch, liger):
    run = work.train(
        *pretrained(llama),
        *IN_ORDER,
        data(work.write("uneven.jsonl", UNEVEN)),
        f"trainer={trainer}",
        f"algorithms.liger={liger}",
        "global_train_batch_size=4",
        f"device_train_microbatch_size={microbatch}",
    )
    losses, norms, model = reference(llama, [UNEVEN[:4], UNEVEN[4:8], UNEVEN[8:]], lr=1e-3)
    assert column(run, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    for name, value in weights(run).items():
        assert (value - model.state_dict()[name]).abs().mean() < 1e-6, name


def test_the_run_folder_holds_what_is_promised(work, trainer):
    run = work.train(f"trainer={trainer}", "callbacks.lr_monitor={}", "log_to_console=true", short=False)
    rows = read_jsonl(run / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 25))
    assert [row["step"] for row in rows if "eval_loss" in row] == [8, 16, 24]
    assert rows[0]["initial_eval_loss"] > rows[7]["eval_loss"] > rows[23]["eval_loss"]
    for row in rows:
        assert row["format_version"] == 1
        assert {"throughput/tokens_per_sec", "memory/weights_mem", "guard/skipped_steps"} <= row.keys()
        assert [value for name, value in row.items() if name.startswith("lr-")] == [row["learning_rate"]]
    (rewrite,) = read_jsonl(run / "rewrite.json")
    assert (rewrite["backend"], rewrite["fused"]["loss"], rewrite["fused"]["norm"]) == ("torch", 1, 5)
    assert (run / "findings.jsonl").exists()
    assert "step 24/24: loss" in work.out

    again = work.train("max_duration=3ep", recipe=run / "recipe.yaml", short=False)
    assert column(again, "loss") == column(run, "loss")
    assert work.command("report", run, again, "--output", work.path / "page.html") == 0
    assert "<html" in (work.path / "page.html").read_text()


def test_held_out_loss_is_the_mean_over_supervised_tokens(work, trainer, llama):
    held_out = f"eval_loader.dataset.hf_name={work.write('held.jsonl', UNEVEN)}"
    settings = [
        *pretrained(llama),
        f"trainer={trainer}",
        held_out,
        "device_eval_batch_size=2",
        "max_duration=1ba",
    ]
    for subset, rows in ((-1, UNEVEN), (2, UNEVEN[:4])):
        run = work.train(*settings, f"eval_subset_num_batches={subset}")
        assert column(run, "initial_eval_loss") == pytest.approx(reference(llama, [rows], 0)[0], rel=1e-5)
        assert column(run, "eval_loss") == pytest.approx(reference(run / "hf", [rows], 0)[0], rel=1e-5)


def test_both_trainers_give_the_same_losses_with_dropout_noise_and_packing(work):
    pytest.importorskip("composer")
    settings = [
        "model.config_overrides.attention_dropout=0.2",
        "algorithms.neftune={alpha: 5}",
        "train_loader.dataset.packing_ratio=auto",
        "device_train_microbatch_size=3",
        "max_duration=2ep",
    ]
    composer, lightning = (work.train(*settings, f"trainer={name}") for name in ("composer", "lightning"))
    for name in ("loss", "grad_norm", "learning_rate"):
        assert column(composer, name) == pytest.approx(column(lightning, name), rel=1e-4)


@pytest.mark.parametrize("liger", ["{}", "{unpad: false}", "null"])
@pytest.mark.parametrize("kind", ["llama", MPT_IN_FLOAT64, "gpt2"])
def test_packed_examples_train_as_they_would_alone(work, kind, liger):
    folder = save_tiny_model(work.path / kind, kind)
    run = work.train(
        *pretrained(folder),
        *IN_ORDER,
        data(work.write("uneven.jsonl", UNEVEN)),
        f"algorithms.liger={liger}",
        "train_loader.dataset.packing_ratio=auto",
        "device_train_microbatch_size=2",
        "max_duration=2ep",
    )
    assert "packed into 3 rows" in work.out
    losses, norms, _ = reference(folder, [UNEVEN] * 2, lr=1e-3)
    assert column(run, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-4)


def test_activation_checkpointing_reruns_layers_and_changes_nothing(work, monkeypatch):
    plain, calls = work.train(LORA), []
    checkpoint = transformers.modeling_utils.checkpoint
    monkeypatch.setattr(
        transformers.modeling_utils, "checkpoint", lambda *a, **k: calls.append(1) or checkpoint(*a, **k)
    )
    run = work.train(LORA, "fsdp_config.activation_checkpointing=true")
    assert "nothing to shard" in work.out
    assert len(calls) >= 2 * 3
    assert column(run, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=1e-4)


@pytest.mark.parametrize("name", ["adamw", "decoupled_lionw", "adafactor"])
def test_each_optimizer_learns_and_clips(work, trainer, name):
    settings = [f"trainer={trainer}", f"optimizer.name={name}", "optimizer.lr=2e-3", "max_duration=6ba"]
    run = work.train(*settings, "algorithms.gradient_clipping.clipping_threshold=0.1")
    assert column(run, "loss")[-1] < column(run, "loss")[0] - 0.3
    assert min(column(run, "grad_norm")) > 0.1  # The norm before clipping.


def test_neftune_noise_has_the_papers_bound_and_only_in_training(llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    embed, ids = model.get_input_embeddings(), torch.arange(500)[None]
    clean = embed(ids)
    add_neftune(model, alpha=5, length=50)
    assert torch.equal(embed.eval()(ids), clean)
    assert (embed.train()(ids) - clean).abs().max().item() == pytest.approx(5 / math.sqrt(50 * 32), rel=1e-2)


def test_neftune_reaches_the_loss(work):
    assert column(work.train("algorithms.neftune={}"), "loss")[0] != column(work.train(), "loss")[0]


def test_a_non_finite_step_stops_the_run_with_a_message_and_a_finding(work, trainer, llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    model.model.norm.weight.data[0] = math.inf
    model.save_pretrained(work.path / "broken")
    settings = [
        *pretrained(work.path / "broken"),
        f"trainer={trainer}",
        "algorithms.liger=null",
        "run_dir=run",
    ]
    assert "step 1" in work.refusal(*settings).lower()
    assert read_jsonl(work.path / "run/findings.jsonl")[0]["step"] == 1
    assert not (work.path / "run/hf").exists()


def test_a_pretrained_model_is_still_fused_after_an_evaluation(work, trainer, llama, monkeypatch):
    unfused = []
    monkeypatch.setattr(
        TrainingRun, "end", lambda run: unfused.append(patch_of(run.model.model.norm) is None)
    )
    work.train(*pretrained(llama), f"trainer={trainer}", f"eval_loader.dataset.hf_name={SAMPLE}")
    assert unfused == [False]
    assert work.out.count("back end") == 1


def test_a_finished_run_lets_go_of_its_model(work, trainer, monkeypatch):
    build, built = train_module.build_trainee, []

    def watch(*arguments):
        trainee = build(*arguments)
        built.extend(map(weakref.ref, [*trainee.module.modules(), *trainee.module.parameters()]))
        return trainee

    monkeypatch.setattr(train_module, "build_trainee", watch)
    work.train(f"trainer={trainer}")
    gc.collect()
    assert built and all(ref() is None for ref in built)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["amp_bf16", "amp_fp16"])
def test_mixed_precision_on_the_gpu_follows_float64_and_resumes(work, trainer, llama, precision):
    settings = [
        *pretrained(llama),
        *IN_ORDER,
        f"trainer={trainer}",
        f"precision={precision}",
        "autoresume=true",
    ]
    work.train(*settings, "device_train_microbatch_size=auto", "max_duration=2ba", run="run")
    run = work.train(*settings, "device_train_microbatch_size=3", "max_duration=4ba", run="run")
    rows = read_jsonl(SAMPLE)
    losses, norms, _ = reference(llama, [rows[start : start + 8] for start in range(0, 32, 8)], lr=1e-3)
    assert read_jsonl(run / "rewrite.json")[0]["backend"] == "triton"
    assert column(run, "loss") == pytest.approx(losses, rel=2**-8)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=2**-5)


@pytest.mark.gpu
def test_composer_does_not_wait_for_the_update(work, llama, monkeypatch):
    pytest.importorskip("composer")
    begin = TrainingRun.begin_step

    def begin_step(training):
        begin(training)
        torch.cuda.set_sync_debug_mode("error" if training.step in (4, 5) else "default")

    monkeypatch.setattr(TrainingRun, "begin_step", begin_step)
    settings = ["trainer=composer", "precision=amp_bf16", "algorithms.liger.graphs=false"]
    try:
        run = work.train(*pretrained(llama), *settings, "max_duration=6ba", "save_interval=6ba")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert min(column(run, "time/step")) > 0


@pytest.mark.parametrize(
    "where", [pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"]
)
def test_the_run_folder_says_that_graphs_took_over(work, where, monkeypatch):
    if where == "cpu":
        monkeypatch.setattr(director, "Pool", TapedPool)
    options = [
        f"algorithms.liger.{x}" for x in ("graphs=true", "backend=triton", "loss=false", "verify=false")
    ]
    run = work.train(*options, "global_train_batch_size=1", "max_seq_len=16", "max_duration=2ba")
    (rewrite,) = read_jsonl(run / "rewrite.json")
    assert rewrite["ran"]["graphs"] == 2 and "from the next step on" in rewrite["first_step"]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offloading_moves_each_layers_input_and_no_weight(work, llama, where, monkeypatch):
    settings, moved = [*pretrained(llama), "fsdp_config.activation_checkpointing=true"], []
    expected = work.train(*settings)

    class Watched(torch.autograd.graph.save_on_cpu):
        def __init__(self, **options):
            super().__init__(**options)
            pack = self.pack_hook
            self.pack_hook = lambda x: (
                moved.append((x.device.type, x.shape, (packed := pack(x))[1].is_cpu)) or packed
            )

    monkeypatch.setattr(torch.autograd.graph, "save_on_cpu", Watched)
    run = work.train(*settings, "fsdp_config.activation_cpu_offload=true")
    torch.testing.assert_close(weights(run), weights(expected))
    assert sum(len(shape) == 3 and shape[2] == 32 for _, shape, _ in moved) >= 3 * 2
    assert all(device == where and shape != (512, 32) and on_host for device, shape, on_host in moved)
