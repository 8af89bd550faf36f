"""Runs with images, against plain transformers fed one row at a time by the model's own processor."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoProcessor

from liger_lightning.recipe.data.feed import processor_inputs
from liger_lightning.recipe.export.model_writer import ModelWriter
from tests.recipe.images import models
from tests.recipe.images.models import CONFIGS, TALKS, talk
from tests.recipe.support import ONE_TRAINER, column, weights

SHAPE = ["global_train_batch_size=6", "device_train_microbatch_size=4", "max_duration=2ba"]
NO_EXPORT = "callbacks.hf_checkpointer=false"


@pytest.mark.parametrize("family", CONFIGS)
def test_a_row_is_what_the_processor_makes_of_the_whole_conversation(work, seeing, saved, family):
    feed, own = work.plan(*seeing(family)).train, AutoProcessor.from_pretrained(saved(family))
    for row, messages in enumerate(TALKS):
        batch, wanted = feed.collate([row]), models.truth(own, messages)
        found = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
        found |= processor_inputs(feed.image_inputs(batch, batch["input_ids"]))
        if "pixel_values" not in wanted:  # Text alone needs no token types, which are all zero.
            wanted = {name: x for name, x in wanted.items() if name in found or x.any()}
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["gemma3", "idefics3", "qwen3_vl"])  # LLaVA has the tests below.
def test_losses_gradients_the_held_out_loss_and_the_export(work, seeing, saved, family):
    trainer = ONE_TRAINER if family in ("qwen3_vl", "idefics3") else "lightning"
    held_out = ["eval_loader.dataset.hf_name=rows.jsonl", "eval_interval=2ba"]
    run = work.train(*seeing(family), *SHAPE, *held_out, f"trainer={trainer}")
    losses, norms, model = models.reference(saved(family), [TALKS] * 2, 1e-3)
    assert column(run, "loss") == pytest.approx(losses, rel=2e-5)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=2e-4)
    exported, own = models.load(run / "hf"), AutoProcessor.from_pretrained(run / "hf")
    wanted = models.mean_loss(model, own, TALKS).item()
    assert column(run, "eval_loss") == pytest.approx([wanted], rel=1e-4)
    assert models.mean_loss(exported, own, TALKS).item() == pytest.approx(wanted, rel=1e-4)
    start = models.load(saved(family)).state_dict()
    assert all(
        torch.equal(x, start[name]) for name, x in exported.state_dict().items() if models.is_tower(name)
    )


def test_m_rope_positions_in_a_padded_microbatch(work, seeing, saved, monkeypatch):
    settings, seen = seeing("qwen3_vl"), []
    wrapper = transformers.Qwen3VLModel
    own = wrapper.get_rope_index
    monkeypatch.setattr(wrapper, "get_rope_index", lambda *a, **k: seen.append(own(*a, **k)) or seen[-1])
    work.train(*settings, *SHAPE, "max_duration=1ba", "device_train_microbatch_size=6", NO_EXPORT)
    positions, model, processor = seen.pop()[0], models.load(saved("qwen3_vl")), models.processor("qwen3_vl")
    for messages in (TALKS[0], *TALKS[2:5]):
        model(**models.truth(processor, messages))
        alone = seen.pop()[0][:, 0]
        assert not torch.equal(alone[1], alone[2])
        assert any(torch.equal(row[:, : alone.shape[1]], alone) for row in positions.unbind(1))


def test_the_tower_trains_when_asked(work, seeing, saved):
    run = work.train(*seeing("llava"), *SHAPE, "images.train_tower=true", "device_train_microbatch_size=1")
    losses, norms, _ = models.reference(saved("llava"), [TALKS] * 2, 1e-3, lambda name: True)
    assert column(run, "loss") == pytest.approx(losses, rel=2e-5)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=2e-4)


def test_the_projector_trains_alone_beside_microbatches_of_text(work, seeing, saved, trainer):
    alone = ["images.train_tower=true", "optimizer.disable_grad=[language_model,lm_head,vision_tower]"]
    shape = [*SHAPE, "device_train_microbatch_size=1", f"trainer={trainer}", NO_EXPORT]
    run = work.train(*seeing("llava"), *alone, *shape)
    losses, norms, _ = models.reference(saved("llava"), [TALKS] * 2, 1e-3, lambda name: "projector" in name)
    assert column(run, "loss") == pytest.approx(losses, rel=2e-5)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=2e-4)


@pytest.mark.gpu
def test_on_a_gpu_in_bf16(work, seeing, saved, trainer):
    held_out = ["eval_loader.dataset.hf_name=rows.jsonl", "eval_interval=2ba"]
    run = work.train(*seeing("gemma3"), *SHAPE, *held_out, f"trainer={trainer}", "precision=amp_bf16")
    losses, norms, _ = models.reference(saved("gemma3"), [TALKS] * 2, 1e-3)
    assert column(run, "loss") == pytest.approx(losses, rel=1e-2)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=5e-2)
    assert "Loaded again" in work.out


def test_adapters_stay_out_of_the_tower_unless_asked(work, seeing, monkeypatch):
    monkeypatch.setattr("liger_lightning.recipe.memory.rewrite_report", lambda plan: None)  # It is slow.

    def adapted(*overrides):
        skeleton = work.plan(*seeing("gemma3"), "model.peft_config.r=2", *overrides).skeleton
        names = [name for name, x in skeleton.named_parameters() if "lora_" in name or x.requires_grad]
        return {("tower" if models.is_tower(x) else "text", x.split(".")[-4]) for x in names}

    targets = "model.peft_config.target_modules=[q_proj,v_proj]"
    assert adapted(targets) == {("text", "q_proj"), ("text", "v_proj")}
    assert adapted(targets, "model.peft_config.exclude_modules=[v_proj]") == {("text", "q_proj")}
    assert ("tower", "v_proj") in adapted(targets, "images.train_tower=true")
    for target, tower, said in (
        ("fc1", "false", "`images.train_tower: true`"),
        ("up_proj", "true", "reaches nothing"),
    ):
        asked = [f"model.peft_config.target_modules=[{target}]", f"images.train_tower={tower}"]
        assert said in work.refusal(*seeing("gemma3"), *asked, command="check")


def test_adapters_of_a_trained_tower_go_on_with_it_frozen(work, seeing):
    settings = [
        *seeing("llava"),
        *SHAPE,
        "max_duration=1ba",
        "callbacks.hf_checkpointer.adapters=apart",
        "algorithms.liger=false",
    ]
    first = work.train(
        *settings, "model.peft_config={r: 2, target_modules: [v_proj]}", "images.train_tower=true"
    )
    second = work.train(*settings, f"model.pretrained_lora_id_or_path={first}/hf")
    before, after = (load_file(run / "hf/adapter_model.safetensors") for run in (first, second))
    assert any(x.any() for name, x in before.items() if models.is_tower(name) and "lora_B" in name)
    assert all(torch.equal(x, after[name]) == models.is_tower(name) for name, x in before.items())


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_adapters_on_bf16_weights_are_exported_and_proved(work, seeing, saved, family):
    lora = ["model.peft_config={r: 4, target_modules: all-linear}", "model.master_weights_dtype=bf16"]
    run = work.train(*seeing(family), *SHAPE, *lora, "optimizer.lr=1e-2", "algorithms.liger=false")
    start = models.mean_loss(models.load(saved(family)), AutoProcessor.from_pretrained(saved(family)), TALKS)
    assert column(run, "loss")[0] == pytest.approx(start.item(), rel=2e-3)
    assert "of which it keeps" in work.out and "ForImageTextToText" in (run / "hf/README.md").read_text()


def test_the_proof_sees_a_wrong_tower(work, seeing, monkeypatch):
    add = ModelWriter.add

    def spoilt(self, tensors, *rest):
        add(self, {name: -x if "projector" in name else x for name, x in tensors.items()}, *rest)

    monkeypatch.setattr(ModelWriter, "add", spoilt)
    assert "logits differ" in work.refusal(
        *seeing("llava"), *SHAPE, "max_duration=1ba", "algorithms.liger=false"
    )


def test_a_resumed_run_is_the_same_run_and_needs_the_same_images(work, seeing):
    settings = [*seeing("llava"), "global_train_batch_size=2", "train_loader.dataset.shuffle=true"]
    settings += ["save_interval=2ba", "autoresume=true", "images.processor_kwargs.do_normalize=false"]
    settings.append("algorithms.liger=false")
    whole = work.train(*settings, "max_duration=4ba")
    run = work.train(*settings, "max_duration=2ba", NO_EXPORT, run="parts")
    again = [*settings, f"run_dir={run}", "max_duration=4ba"]
    assert "another `images.train_tower`" in work.refusal(*again, "images.train_tower=true")
    assert "or other data" in work.refusal(*again, "images.processor_kwargs.do_normalize=true")
    work.write("0.png", models.noise(99))
    assert "or other data" in work.refusal(*again)
    models.write_images(work.path)
    work.train(*settings, "max_duration=4ba", NO_EXPORT, run="parts")
    assert column(run, "loss") == column(whole, "loss")
    assert work.command("export", run, "--output", "later") == 0, work.err
    torch.testing.assert_close(weights(work.path, "later"), weights(whole), rtol=0, atol=0)
    assert not AutoProcessor.from_pretrained("later").image_processor.do_normalize
    # Such a checkpoint has no tower, and still starts another run.
    start = [f"load_path={run}/checkpoints/ba4.pt", "load_weights_only=true", "max_duration=1ba", NO_EXPORT]
    assert column(work.train(*settings, *start), "loss")[0] < column(whole, "loss")[0]


PAIRS = [
    (("0.png", "What is it?"), "A cat.", "It is a dog."),
    ("No image.", "Right.", "No."),
    (("1.png", "2.png", "Alike?"), "Not at all, no.", "Yes."),
]


@pytest.mark.parametrize(("family", "reference"), [("qwen3_vl", "copy"), ("gemma3", "precomputed")])
def test_dpo_scores_both_answers_and_the_reference_with_the_images(work, seeing, saved, family, reference):
    rows = [{"prompt": talk(asked), "chosen": good, "rejected": bad} for asked, good, bad in PAIRS]
    objective = ["objective.name=dpo", f"objective.reference={reference}", "objective.beta=0.5"]
    shape = ["global_train_batch_size=3", "device_train_microbatch_size=2", "max_duration=2ba"]
    run = work.train(*seeing(family, rows), *objective, *shape, f"trainer={ONE_TRAINER}")

    model, start, own = models.load(saved(family)), models.load(saved(family)), models.processor(family)
    trained = [x for name, x in model.named_parameters() if not models.is_tower(name)]
    optimizer, losses, norms = torch.optim.AdamW(trained, 1e-3, (0.9, 0.95), weight_decay=0), [], []

    def reward(asked, answer):
        inputs = models.truth(own, talk(asked, answer))
        return 0.5 * (models.logprob(model, inputs)[0] - models.logprob(start, inputs)[0].detach())

    for _ in range(2):
        margins = torch.stack([reward(asked, good) - reward(asked, bad) for asked, good, bad in PAIRS])
        optimizer.zero_grad()
        (loss := -torch.nn.functional.logsigmoid(margins).mean()).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.step()
    assert column(run, "loss") == pytest.approx(losses, rel=2e-4)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=2e-4)
    assert json.loads((run / "rewrite.json").read_text())["fused"]


def test_a_pair_with_an_image_column_under_simpo(work, seeing, saved):
    row = {"image": "0.png", "prompt": "What?", "chosen": "A cat.", "rejected": "It is a dog."}
    settings = [*seeing("llava", [row]), "global_train_batch_size=1", "max_duration=1ba", NO_EXPORT]
    run = work.train(*settings, "objective={name: simpo, beta: 2, gamma: 0}", "algorithms.liger=false")
    model, own = models.load(saved("llava")), models.processor("llava")
    good, bad = (
        torch.div(*models.logprob(model, models.truth(own, talk(("0.png", "What?"), row[side]))))
        for side in ("chosen", "rejected")
    )
    wanted = -torch.nn.functional.logsigmoid(2 * (good - bad))
    assert column(run, "loss") == pytest.approx([wanted.item()], rel=2e-5)
