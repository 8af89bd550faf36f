"""TRL's trainers: ours as a callback in them, and theirs as the judge of our losses."""

import copy

import pytest
import torch
import torch.nn.functional as F

from liger_lightning import apply, losses
from liger_lightning.hf import Liger
from liger_lightning.rewrite.modules import block as blocks
from tests.models import assert_same, loss_and_gradients, tiny
from tests.recipe.objectives.plain_loop import JUDGED, PAIRS, TEXT
from tests.recipe.support import tokenizer

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
COMMON = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


def llama():
    return tiny(vocab_size=512).cpu()


def finetune(folder, *callbacks, lora=False, **settings):
    import peft

    torch.manual_seed(0)
    model, rows = llama(), [{"prompt": row["prompt"], "completion": row["response"]} for row in TEXT]
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3}
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, optim="sgd", learning_rate=0.3, **COMMON | settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM") if lora else None,
        callbacks=list(callbacks),
    )
    trainer.train()
    return trainer.model.state_dict()


@pytest.mark.filterwarnings("error:liger_lightning")
@pytest.mark.parametrize(
    "settings", [{}, {"lora": True}, {"padding_free": True, "max_length": None}], ids=str
)
def test_sft_trainer_runs_unpadded_blocks(tmp_path, monkeypatch, settings):
    expected = finetune(tmp_path, lora=settings.get("lora", False))
    shapes, block = [], blocks.block
    monkeypatch.setattr(blocks, "block", lambda x, *rest: shapes.append(x.shape) or block(x, *rest))
    assert_same(finetune(tmp_path, Liger(), **settings), expected)
    trained = [rows for rows, _, width in shapes if width == 32]
    # Two rows stay if neither is padded.
    assert len(trained) >= 2 * 5 and trained.count(1) > trained.count(2)


def prefer(folder, *callbacks, lora):
    import peft

    torch.manual_seed(0)
    model, reference, words = llama(), None if lora else llama(), tokenizer()
    if callbacks and reference is not None:
        apply(reference, unpad="always")
    settings = {"per_device_train_batch_size": 2, "max_steps": 2, "optim": "sgd", "learning_rate": 0.03}
    trainer = trl.DPOTrainer(
        model,
        reference,
        args=trl.DPOConfig(folder, **COMMON | settings),
        train_dataset=datasets.Dataset.from_list(PAIRS[:4]),
        processing_class=words,
        peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM") if lora else None,
        callbacks=list(callbacks),
    )
    trainer.train()
    return trainer.model.state_dict()


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_trainers_policy_and_reference_passes_skip_padding(tmp_path, monkeypatch, lora):
    expected, passes, block = prefer(tmp_path, lora=lora), [], blocks.block

    def counted(x, *rest):
        passes.append((len(x), x.shape[-1]))
        return block(x, *rest)

    monkeypatch.setattr(blocks, "block", counted)
    assert_same(prefer(tmp_path, Liger(unpad="always", verify=False), lora=lora), expected)
    # Two steps of two layers: the policy, its replay under TRL's checkpointing, and the reference.
    assert [rows for rows, width in passes if width == 32][-12:] == [1] * 12


def logprobs(model, ids, mask, scored):
    """Of the tokens that `scored` marks, at the positions that predict them; and those positions."""
    target = F.pad(ids.masked_fill(scored == 0, -100)[:, 1:], (0, 1), value=-100)
    hidden = model.model(ids, attention_mask=mask).last_hidden_state
    return losses.token_logprobs(hidden, model.lm_head.weight, target), target != -100


def compare(kind, config, rows, ours, folder, has_reference=False, **settings):
    model, reference, words = llama(), llama(), tokenizer()
    words.pad_token = words.eos_token
    trainer = kind(
        copy.deepcopy(model),
        args=config(folder, beta=0.3, per_device_train_batch_size=4, **COMMON | settings),
        train_dataset=datasets.Dataset.from_list(rows[:4]),
        processing_class=words,
        **({"ref_model": copy.deepcopy(reference)} if has_reference else {}),
    )
    batch = next(iter(trainer.get_train_dataloader()))
    trainer.model.train()
    theirs = loss_and_gradients(trainer.model, lambda model: trainer.compute_loss(model, batch))
    assert_same(loss_and_gradients(model, lambda model: ours(model, reference, batch, trainer).loss), theirs)


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo", "hinge"])
def test_dpo(tmp_path, loss_type):
    def ours(model, reference, batch, _):
        inputs = batch["input_ids"], batch["attention_mask"], batch["completion_mask"]
        return losses.dpo(
            *logprobs(model, *inputs), logprobs(reference, *inputs)[0], beta=0.3, loss_type=loss_type
        )

    compare(trl.DPOTrainer, trl.DPOConfig, PAIRS, ours, tmp_path, True, loss_type=[loss_type])


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize("name", ["orpo", "cpo", "simpo"])
def test_losses_with_no_reference(tmp_path, name):
    from trl.experimental import cpo, orpo

    def ours(model, _, batch, trainer):
        both = trainer.concatenated_inputs(batch)
        ids, real, labels = (both[f"concatenated_{key}"] for key in ("input_ids", "attention_mask", "labels"))
        every, with_prompts = logprobs(model, ids, real, real)
        answers = F.pad(labels[:, 1:] != -100, (0, 1))
        return getattr(losses, name)(
            every, answers, beta=0.3, **({"lm_mask": with_prompts} if name == "orpo" else {})
        )

    classes = (orpo.ORPOTrainer, orpo.ORPOConfig) if name == "orpo" else (cpo.CPOTrainer, cpo.CPOConfig)
    settings = {"loss_type": "simpo", "cpo_alpha": 0.0} if name == "simpo" else {}
    compare(*classes, PAIRS, ours, tmp_path, remove_unused_columns=False, **settings)


def test_kto(tmp_path):
    def ours(model, reference, batch, _):
        own, mismatched = (
            [batch[prefix + key] for key in ("input_ids", "attention_mask", "completion_mask")]
            for prefix in ("", "KL_")
        )
        kl = (logprobs(model, *mismatched)[0] - logprobs(reference, *mismatched)[0]).sum(1).mean()
        theirs, desirable = logprobs(reference, *own)[0], torch.as_tensor(batch["label"])
        return losses.kto(*logprobs(model, *own), theirs, desirable, kl, beta=0.3, undesirable_weight=2.0)

    compare(trl.KTOTrainer, trl.KTOConfig, JUDGED, ours, tmp_path, True, undesirable_weight=2.0)


def reinforcing(model, folder, *callbacks, **settings):
    model.save_pretrained(folder / "model")
    settings = {"per_device_train_batch_size": 6, "num_generations": 3, "max_completion_length": 7} | settings
    return trl.GRPOTrainer(
        str(folder / "model"),
        lambda completions, **_: [float(len(text)) for text in completions],
        trl.GRPOConfig(folder, **COMMON | settings),
        train_dataset=datasets.Dataset.from_list([{"prompt": row["prompt"]} for row in TEXT]),
        processing_class=tokenizer(),
        callbacks=list(callbacks),
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_type": "grpo", "beta": 0.3, "epsilon": 0.1, "epsilon_high": 0.4},
        {"loss_type": "dr_grpo", "max_completion_length": 9, "beta": 0.3, "use_bias_correction_kl": False},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.03, "beta": 0.3},
    ],
    ids=str,
)
def test_grpo(tmp_path, settings):
    model = llama()
    trainer = reinforcing(model, tmp_path, **settings)
    trainer.current_gradient_accumulation_steps = 1
    ids, lengths = torch.randint(2, 512, (6, 10)), torch.tensor([10, 4, 7, 10, 5, 8])
    real = (torch.arange(10) < lengths[:, None]).long()

    def scores(model):
        return [x[:, 2:-1] for x in logprobs(model, ids, real, real)]

    now, mask = scores(model)
    old, reference = (now.detach() + 0.3 * torch.randn(now.shape) for _ in range(2))
    advantages = torch.tensor([1.0, -0.5, 0.0, -2.0, 0.7, 1.5])
    batch = {"prompt_ids": ids[:, :3], "prompt_mask": real[:, :3], "advantages": advantages}
    batch |= {"completion_ids": ids[:, 3:], "completion_mask": real[:, 3:], "num_items_in_batch": mask.sum()}
    batch |= {"old_per_token_logps": old, "ref_per_token_logps": reference}
    trainer.model.train()
    theirs = loss_and_gradients(trainer.model, lambda model: trainer.compute_loss(model, batch))

    def ours(model):
        return losses.grpo(*scores(model), advantages, old, reference, **settings)

    assert_same(loss_and_gradients(model, lambda model: ours(model).loss), theirs)
    logged, terms = trainer._metrics["train"], ours(model).terms
    assert 0 < terms["clip_ratio"].item() == pytest.approx(logged["clip_ratio/region_mean"][0])
    if "beta" in settings:
        assert terms["kl"].item() == pytest.approx(logged["kl"][0], rel=1e-4)


def test_grpo_trainer_learns_the_same_with_our_callback(tmp_path, monkeypatch):
    model, settings = llama(), {"max_steps": 3, "optim": "sgd", "learning_rate": 0.3, "beta": 0.1}

    def trained(*callbacks):
        trainer = reinforcing(model, tmp_path, *callbacks, **settings)
        trainer.train()
        return trainer.model.state_dict()

    expected, passes, block = trained(), [], blocks.block
    assert not torch.equal(expected["lm_head.weight"], model.lm_head.weight)
    monkeypatch.setattr(blocks, "block", lambda x, *rest: passes.append(x.shape) or block(x, *rest))
    assert_same(trained(Liger()), expected)
    assert sum(width == 32 for *_, width in passes) >= 3 * 2
