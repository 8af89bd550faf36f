"""What loggers and the progress bar get from a run."""

import importlib.util
import re
import sys
from contextlib import ExitStack
from unittest import mock

import pytest

from liger_lightning.recipe.errors import RecipeError
from liger_lightning.recipe.run.loggers import open_loggers
from tests.recipe.support import ONE_TRAINER, column, data, read_jsonl

EVALUATED = [
    "eval_loader.dataset.hf_name=data/validation.jsonl",
    "eval_interval=2ba",
    "eval_subset_num_batches=1",
]
NO_EXPORT = "callbacks.hf_checkpointer=false"
SECRET = "hunter2hunter2"


def read_tensorboard(run):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    (folder,) = {path.parent for path in run.rglob("events.out.*")}
    read = events.EventAccumulator(str(folder)).Reload()
    return read, {tag: [(x.step, x.value) for x in read.Scalars(tag)] for tag in read.Tags()["scalars"]}


def recorded(run, name):
    rows = read_jsonl(run / "metrics.jsonl")
    return [(row["step"], pytest.approx(row[name], rel=1e-6)) for row in rows if name in row]


def test_tensorboard_gets_the_settings_and_each_value_at_its_step_under_both_trainers(work):
    parsing = pytest.importorskip("tensorboard.plugins.hparams.metadata")
    settings = [*EVALUATED, NO_EXPORT, "loggers.tensorboard={}", "callbacks.lr_monitor={}"]
    steps = []
    for trainer in filter(importlib.util.find_spec, ("composer", "lightning")):
        run = work.train(*settings, f"trainer={trainer}", f"model.use_auth_token={SECRET}")
        read, logged = read_tensorboard(run)
        steps.append({tag: [step for step, _ in series] for tag, series in logged.items()})
        assert logged["loss/train/total"] == recorded(run, "loss")
        for name in ("grad_norm", "learning_rate", "lr-AdamW/group0", "tokens/real", "time/step"):
            assert logged[name] == recorded(run, name) and steps[-1][name] == [1, 2, 3]
        first = (0, pytest.approx(column(run, "initial_eval_loss")[0]))
        assert logged["metrics/eval/LanguageCrossEntropy"] == [first, *recorded(run, "eval_loss")]
        content = read.PluginTagToContent("hparams")[parsing.SESSION_START_INFO_TAG]
        given = parsing.parse_session_start_info_plugin_data(content).hparams
        assert given["optimizer.lr"].number_value == 5e-3 and given["trainer"].string_value == trainer
        assert SECRET.encode() not in content
    assert steps[0] == steps[-1]


def test_a_logger_that_cannot_start_is_named(work):
    pytest.importorskip("tensorboard")
    setting = f"loggers.tensorboard.log_dir={work.write('file', '')}"
    assert "`loggers.tensorboard` did not start" in work.refusal(setting, NO_EXPORT)


def test_steps_that_are_run_again_stand_once(work):
    settings = [NO_EXPORT, "loggers.tensorboard={}", "autoresume=true", "save_interval=1ba"]
    run = work.train(*settings, run="run")
    for step in (2, 3):
        (run / f"checkpoints/ba{step}.pt").unlink()
    work.train(*settings, run="run")
    assert read_tensorboard(run)[1]["loss/train/total"] == recorded(run, "loss")


def test_an_objectives_metrics_reach_the_loggers_and_the_report_and_the_bar_shows_the_speed(work, trainer):
    rows = [{"prompt": f"{n}+1?", "chosen": f" {n + 1}", "rejected": " No."} for n in range(4)]
    settings = [data(work.write("pairs.jsonl", rows)), "objective.name=dpo", f"trainer={trainer}", NO_EXPORT]
    run = work.train(*settings, "loggers.tensorboard={}", "progress_bar=true", "max_duration=2ba")
    loss, rate = column(run, "loss")[-1], column(run, "throughput/tokens_per_sec")[-1]
    assert f"00:00 left, loss={loss:.4f}, {rate:,.0f} tokens/s]" in work.err
    assert read_tensorboard(run)[1]["metrics/train/margin"] == recorded(run, "margin")
    assert work.command("report", run) == 0
    titles = re.findall("<figcaption>(.*?)<", (run / "report.html").read_text())
    assert titles[:6] == ["Loss", "Accuracy", "Chosen reward", "Margin", "Rejected reward", "Learning rate"]


@pytest.mark.parametrize("store", ["named.db", None], ids=["a named store", "its default store"])
def test_mlflow_gets_the_settings_and_every_step(work, monkeypatch, store):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    mlflow.set_tracking_uri(None)  # A process keeps the last run's store.
    address = store and f"sqlite:///{work.path}/{store}"
    run = work.train(f"trainer={ONE_TRAINER}", f"loggers.mlflow.tracking_uri={address or 'null'}")
    client = mlflow.MlflowClient(address)
    (logged,) = client.search_runs([client.get_experiment_by_name("liger-lightning").experiment_id])
    history = client.get_metric_history(logged.info.run_id, "loss/train/total")
    assert sorted((metric.step, metric.value) for metric in history) == recorded(run, "loss")
    assert logged.data.params["optimizer.lr"] == "0.005" and logged.info.status == "FINISHED"


def test_wandb_hears_that_a_run_failed_and_never_gets_the_errors_text(work, monkeypatch):
    recipe, wandb = work.plan("loggers.wandb={}").recipe, mock.MagicMock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    with pytest.raises(RecipeError), ExitStack() as stack:
        open_loggers(recipe, work.path, 0, stack)
        raise RecipeError(SECRET)
    assert wandb.mock_calls[-1] == mock.call.init().finish(1) and SECRET not in str(wandb.mock_calls)


def test_wandb_logs_offline(work, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "DIR": str(work.path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    work.train(f"trainer={ONE_TRAINER}", "loggers.wandb={project: trial, tags: [a]}")
    wandb.teardown()
    (log,) = work.path.rglob("*.wandb")
    assert b"loss/train/total" in log.read_bytes() and b"global_train_batch_size" in log.read_bytes()
