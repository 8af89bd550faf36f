"""A 16-bit export keeps an update that is far smaller than the gap between two of its values."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from liger_lightning.recipe.export import model_writer, proof
from liger_lightning.recipe.export.rounding import to_host
from tests.recipe.export.support import lora
from tests.recipe.support import IN_ORDER, pretrained, weights

IN_BF16 = "callbacks.hf_checkpointer.precision=bfloat16"
SMALL_STEPS = {
    "lora": [lora(r=8, target_modules="all-linear"), "model.master_weights_dtype=bf16", "optimizer.lr=2e-5"],
    "every weight": ["optimizer.lr=5e-6"],
}


@pytest.fixture(scope="module")
def published(llama, tmp_path_factory):
    """A base whose weights are all bf16 values."""
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("published") / "model")
    narrow = {name: x.bfloat16() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(narrow, folder / "model.safetensors", {"format": "pt"})
    return folder


def projections(tensors):
    return torch.cat([tensors[name].double().flatten() for name in sorted(tensors) if "proj" in name])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("share", [0.03, 0.5, 0.9])
@pytest.mark.parametrize("start", [1.0, -1.0, 0.375, -192.0])
def test_a_value_becomes_each_neighbour_as_often_as_it_is_near(dtype, share, start):
    near = torch.tensor(start, dtype=dtype)
    for direction in (torch.inf, -torch.inf):
        far = torch.nextafter(near, torch.tensor(direction, dtype=dtype))
        exact = torch.lerp(near.float(), far.float(), share).expand(40_000)
        rounded = to_host(exact, dtype, "weight")
        assert set(rounded.tolist()) == {near.item(), far.item()}
        assert (rounded == far).double().mean().item() == pytest.approx(share, abs=0.01)  # Four deviations.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_values_that_fit_stay_as_they_are(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    torch.testing.assert_close(to_host(values.float(), dtype, "x"), values, rtol=0, atol=0, equal_nan=True)


def test_the_name_alone_seeds_the_rounding():
    values, state = torch.randn(1000), torch.get_rng_state()
    first, other, again = (to_host(values, torch.bfloat16, name) for name in "aba")
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("kind", SMALL_STEPS)
def test_a_small_update_is_kept_and_the_export_repeats(work, published, kind):
    run = work.train(*pretrained(published), *IN_ORDER, *SMALL_STEPS[kind], IN_BF16, "save_interval=3ba")
    assert "of which it keeps" in work.out
    assert work.command("export", run, "--output", "again") == 0
    torch.testing.assert_close(weights(work.path, "again"), weights(run), rtol=0, atol=0)

    base = {name: x.double() for name, x in weights(published, ".").items()}
    trained = torch.load(run / "checkpoints/ba3.pt")["weights"]
    if kind == "lora":  # With `lora_alpha` equal to `r`, the update is B times A.
        kept = load_file(run / "hf/adapters/adapter_model.safetensors")
        assert all(torch.equal(kept[name.replace(".default", "")], x) for name, x in trained.items())
        factors = {
            x: f"base_model.model.{x.removesuffix('weight')}lora_%s.weight" for x in base if "proj" in x
        }
        trained = {
            x: base[x] + kept[key % "B"].double() @ kept[key % "A"].double() for x, key in factors.items()
        }
    start, wanted = projections(base), projections(trained)

    def share_of(exported):
        return ((exported - start) @ (wanted - start) / (wanted - start).square().sum()).item()

    assert share_of(wanted.bfloat16().double()) < 0.5, "rounding to nearest would pass"
    assert share_of(projections(weights(run))) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("kind", SMALL_STEPS)
def test_an_export_that_is_nearer_to_the_base_fails_the_proof(work, published, monkeypatch, kind):
    monkeypatch.setattr(model_writer, "to_host", lambda value, dtype, _: value.to(dtype).contiguous())
    message = work.refusal(*pretrained(published), *IN_ORDER, *SMALL_STEPS[kind], IN_BF16, "run_dir=run")
    run = work.path / "run"
    assert "nearer to the base" in message and not (run / "hf").exists()
    assert (run / "hf.rejected").exists() and (run / "checkpoints/ba3.pt").exists()


@pytest.mark.parametrize("share", [-0.2, 0.0, 0.45, 0.55, 1.0])
def test_the_proof_measures_the_share_of_the_update(share):
    start, update, noise = torch.randn(3, 60, 2000)
    found = start + 0.01 * (share * update + noise) + torch.randn(60, 1)  # Softmax ignores the last term.
    size, kept = proof.measure_update(start, start + 0.01 * update, found)
    assert size == pytest.approx(0.01, rel=0.05) and kept == pytest.approx(share, abs=0.02)
    assert proof.ProofResult(0.0, 1.0, size, kept).passes == (share > 0.5)
