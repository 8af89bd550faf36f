"""Rewrite a small model of each causal family in transformers, and of remote code, and check it.

    python -m benchmarks.families [NAME ...]

Each is built twice. With short windows and no dropout, it trains on padded rows, on rows that open
alike and on packed rows. With its config's own windows and dropout, it is compared in eval mode, and then
trains under `verify`.

Exits with 1 if any family comes out wrong or crashes. One that cannot be built small, or whose own results
fail or are mostly rounding, is listed as not built.
"""

import argparse
import copy
import resource
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import liger_lightning
from liger_lightning.rewrite.apply import rewrite
from liger_lightning.rewrite.trainers import TrainerRewrite

from .processes import Result, Workers
from .reporting import load_results, publish, save_results, table
from .small_families import REMOTE, TOKENS, WRAPPERS, build, is_decoder_only

ANSWERS = FULLY, MOSTLY, PARTLY, LITTLE = ("Fully fused", "Mostly fused", "Partly fused", "Keeps its padding")
# The names that people know, by maker, and the `model_type` of each.
KNOWN = [
    {"llama": "Llama 2, Llama 3", "llama4_text": "Llama 4", "mllama": "Llama 3.2 Vision"},
    {"qwen2": "Qwen2, Qwen2.5", "qwen3": "Qwen3", "qwen3_moe": "Qwen3 MoE"},
    {"qwen3_5": "Qwen3.5", "qwen3_5_moe": "Qwen3.5 MoE", "qwen3_next": "Qwen3-Next"},
    {"qwen2_vl": "Qwen2-VL", "qwen2_5_vl": "Qwen2.5-VL", "qwen3_vl": "Qwen3-VL", "llava": "LLaVA"},
    {"gemma": "Gemma", "gemma2": "Gemma 2", "gemma3": "Gemma 3"}
    | {"gemma4": "Gemma 4", "gemma3n_text": "Gemma 3n"},
    {"mistral": "Mistral", "mistral3": "Mistral Small 3.1", "mixtral": "Mixtral"}
    | {"ministral3": "Ministral 3"},
    {"gpt_oss": "gpt-oss", "gpt2": "GPT-2"},
    {"phi": "Phi-2", "phi3": "Phi-3, Phi-4", "phimoe": "Phi-3.5-MoE"},
    {"deepseek_v2": "DeepSeek-V2", "deepseek_v3": "DeepSeek-V3, DeepSeek-R1"}
    | {"deepseek_v32": "DeepSeek-V3.2", "deepseek_v4": "DeepSeek-V4"},
    {"glm4": "GLM-4", "glm4_moe": "GLM-4.5", "glm4_moe_lite": "GLM-4.7-Flash"},
    {"olmo": "OLMo", "olmo2": "OLMo 2", "olmo3": "OLMo 3", "olmoe": "OLMoE", "olmo_hybrid": "OLMo Hybrid"},
    {"granite": "Granite 3", "granitemoe": "Granite 3 MoE", "granitemoehybrid": "Granite 4 hybrids"},
    {"llama": "SmolLM2", "smollm3": "SmolLM3"},
    {"cohere": "Command R", "falcon": "Falcon", "mpt": "MPT", "gpt_neox": "Pythia"},
    {"lfm2": "LFM2"},
    {"mamba": "Mamba", "mamba2": "Mamba 2", "jamba": "Jamba", "falcon_h1": "Falcon-H1"}
    | {"nemotron_h": "Nemotron-H", "kimi_linear": "Kimi Linear"},
    {"remote_rms_norm": "Remote code like Yi's", "remote_layer_norm": "Remote code like Orion's"}
    | {"remote_modern": "Remote code like today's Llama"},
]
_MOST_BYTES = 16 * 2**30


def _inputs(model: Any, left: bool = True, alike: bool = False) -> dict[str, Any]:
    """A batch that is padded on both sides, or on the right. Its rows may open `alike`."""
    torch.manual_seed(1)
    tokens, mask = torch.randint(3, TOKENS, (3, 12)), torch.ones(3, 12, dtype=torch.long)
    mask[1, 8:] = mask[2, : 3 * left] = 0
    if alike:
        tokens[1:, :9] = tokens[0, :9]
    labels = tokens.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    # A shrunk hybrid may have no attention layer left, which its cache refuses.
    hybrid = any("mamba" in name or "linear_attn" in name for name, _ in model.named_modules())
    inputs = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    return inputs | {"use_cache": False} if hybrid else inputs


def _results(model: Any, left: bool, alike: bool = False) -> torch.Tensor:
    """The loss and all gradients."""
    loss = model(**_inputs(model, left, alike)).loss
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    grads = torch.autograd.grad(loss, trained, materialize_grads=True)
    return torch.cat([loss.detach().view(1), *(grad.flatten() for grad in grads)])


def _distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    gap = ours - theirs
    return max(float(gap[0].abs() / theirs[0]), float(gap[1:].norm() / theirs[1:].norm()))


@torch.no_grad()
def _packing_distance(fused: Any, reference: Any) -> float | None:
    """The second of two packed examples, from what it gives alone. None where a warning says why not."""
    tokens, positions = (
        torch.randint(3, TOKENS, (1, 16)),
        torch.cat([torch.arange(4), torch.arange(12)])[None],
    )
    alone = reference(input_ids=tokens[:, 4:], position_ids=positions[:, 4:], use_cache=False).logits
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        packed = fused(input_ids=tokens, position_ids=positions, use_cache=False).logits[:, 4:]
    said = any("packed examples may" in str(warning.message) for warning in caught)
    return None if said else float((packed - alone).norm() / alone.norm())


def _blows_rounding_up(reference: Any, expected: torch.Tensor) -> bool:
    for weight in reference.parameters():
        weight.detach().mul_(1 + torch.randn_like(weight) * torch.finfo(weight.dtype).eps)
    return _distance(_results(reference, True), expected) > 1e-4


def compare(family: str) -> Result:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    try:
        reference, shipped = build(family, False), build(family, True).eval()
        fused = copy.deepcopy(reference)
        expected = [
            _results(reference, True),
            _results(reference, False, True),
            _results(reference, False),
            _results(shipped, False),
        ]
        assert all(x.isfinite().all() for x in expected), "not finite"
    except Exception as error:
        return {"unbuilt": f"{type(error).__name__}: {error!s:.80}"}
    stats = rewrite(fused, liger_lightning.Options())
    results = [_results(fused, True), _results(fused, False, True)]
    report, not_shared = stats.report, None if stats.repeats else stats.not_shared
    results.append(_results(fused, False))
    rewritten = TrainerRewrite(shipped, liger_lightning.Options(), torch.device("cpu"))
    results.append(_results(shipped, False))
    packing = _packing_distance(fused.eval(), reference.eval())
    distances = [*map(_distance, results, expected), *([] if packing is None else [packing])]
    if 1e-4 <= max(distances) < 1e-2 and _blows_rounding_up(reference.train(), expected[0]):
        return {"unbuilt": "its own gradients move by over 1e-4 when its weights move by a rounding"}
    _results(shipped.train(), False)
    # Dropout keeps some layers out of the block, so what counts is whether both builds were unpadded.
    parts = report.ran.keys() - ({"unpad"} - rewritten.report.ran.keys())
    return {
        "wrong": not all(distance < 1e-4 for distance in distances),
        "distances": distances,
        "parts": sorted(parts),
        "ran_as_shipped": rewritten.report.ran,
        "layers": rewritten.stats.layers,
        "slow": list(rewritten.stats.causes),
        "not_shared": not_shared,
        "packs": packing is not None,
        "decoder_only": is_decoder_only(family),
        "has_experts": any("expert" in name for name, _ in fused.named_parameters()),
        "report": f"{report}\n{rewritten.stats.line(rewritten.options)}",
    }


def _capped(family: str) -> Result:
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    return compare(family)


def answer(result: Result) -> str:
    """To "is my model fast?", with the config's own dropout and windows."""
    if "unpad" not in result["parts"]:
        return LITTLE
    if any("padding" in cause for cause in result["slow"]):
        return PARTLY
    return FULLY if result["ran_as_shipped"].get("block") == result["layers"] else MOSTLY


def _sweep(families: Sequence[str], path: Path, reports: bool) -> list[Result]:
    results = []
    imports = ["transformers.models.llama.modeling_llama", "liger_lightning.rewrite.apply"]
    with Workers(imports, 300) as workers:
        for family in families:
            result = workers.run(partial(_capped, family))
            results.append(result | {"family": family, "transformers": transformers.__version__})
            save_results(path, results)
            if "error" in result or result.get("wrong"):
                print(f"FAULT {family}: {result.get('details') or result}", flush=True)
            elif reports:
                print(family, result.get("report") or result["unbuilt"], flush=True)
    return results


def _by_known_name(answers: dict[str, str]) -> str:
    rows = [
        [", ".join(names), kind]
        for maker in KNOWN
        for kind in ANSWERS
        if (names := [name for family, name in maker.items() if answers.get(family) == kind])
    ]
    return table(["Your model", "How it runs"], rows)


def _by_model_type(answers: dict[str, str]) -> str:
    groups = {kind: [family for family in answers if answers[family] == kind] for kind in ANSWERS}
    return "\n".join(f"- **{kind} ({len(x)}):** {', '.join(x)}." for kind, x in groups.items() if x)


def _counts(right: list[Result], built: int, version: str) -> str:
    decoders = [x for x in right if x["decoder_only"]]
    mixtures = [x for x in decoders if x["has_experts"]]
    return (
        f"transformers {version}: {len(right)} of {built} families match the original's loss and gradients "
        f"to 1e-4. Of {len(decoders)} decoder-only ones, {sum('unpad' in x['parts'] for x in decoders)} skip "
        f"their padding, and {sum(x['packs'] for x in decoders)} keep packed examples apart. Of "
        f"{len(mixtures)} with experts, {sum('experts' in x['parts'] for x in mixtures)} have them fused."
    )


def _exceptions(results: list[Result], right: list[Result]) -> str:
    lists = {
        "Loss not fused": [x for x in right if "loss" not in x["parts"]],
        "Experts not fused": [
            x for x in right if x["decoder_only"] and x["has_experts"] and "experts" not in x["parts"]
        ],
        "Packed examples may see each other": [x for x in right if not x["packs"]],
        "Skip their padding, but share no prefixes": [
            x for x in right if "unpad" in x["parts"] and x.get("not_shared") is not None
        ],
        "Not built": [x for x in results if "unbuilt" in x],
    }
    return "\n".join(
        f"- {title}: {', '.join(x['family'] for x in found)}." for title, found in lists.items() if found
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "families", nargs="*", default=sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPERS, *REMOTE})
    )
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"), help="folder for families.md")
    parser.add_argument("--reports", action="store_true", help="print each family's report")
    parser.add_argument("--results", type=Path, help="run nothing, and use an earlier run's families.json")
    arguments = parser.parse_args(argv)
    if arguments.results:
        results = load_results(arguments.results)
    else:
        results = _sweep(arguments.families, arguments.output / "families.json", arguments.reports)
    right = [x for x in results if x.get("wrong") is False]
    built = sum("unbuilt" not in x for x in results)
    answers = {x["family"]: answer(x) for x in right}
    publish(
        arguments.output / "families.md",
        _by_known_name(answers),
        _counts(right, built, results[0]["transformers"]),
        _by_model_type(answers),
        _exceptions(results, right),
    )
    return int(len(right) < built)


if __name__ == "__main__":
    raise SystemExit(main())
