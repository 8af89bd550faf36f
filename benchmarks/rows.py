"""A workload's batches as the files that a recipe reads: rows, images, and a tokenizer or a processor."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers

from .processes import Result
from .workloads import IGNORED, Workload

_IMAGE, _VIDEO = "<|image_pad|>", "<|video_pad|>"
_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content + ' ' }}{% else %}"
    f"{{% for part in m.content %}}{{{{ ('{_IMAGE}' if part.type == 'image' else part.text) + ' ' }}}}"
    "{% endfor %}{% endif %}{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
)


def _reader(workload: Workload) -> Any:
    """Returns a tokenizer whose words are the token ids. With images, it is inside Qwen's processor."""
    config = workload.config()
    marks = {config.image_token_id: _IMAGE, config.video_token_id: _VIDEO} if workload.image else {}
    names = {0: "<unknown>", 1: "<end>"} | marks
    vocabulary = {names.get(n, str(n)): n for n in range(config.get_text_config().vocab_size)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(list(marks.values()))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    if not workload.image:
        return tokenizer
    images = transformers.Qwen2VLImageProcessor(patch_size=config.vision_config.patch_size)
    return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), _TEMPLATE)


def _write_image(path: Path, height: int, width: int, seed: int) -> None:
    """Writes a JPEG of blurred noise, which takes about as many bytes as a photo."""
    import PIL.Image

    noise = np.random.RandomState(seed).randint(256, size=(height // 4, width // 4, 3), dtype=np.uint8)
    PIL.Image.fromarray(noise).resize((width, height)).save(path, quality=90)


def write_rows(workload: Workload, warm_up_rounds: int, folder: Path) -> Result:
    """Writes `rows.jsonl`, whose prompts and responses have the lengths of the workload's rows."""
    _reader(workload).save_pretrained(folder)
    warm_up, timed = workload.batches(workload.vocabulary())
    start, rows = workload.opening if workload.image else 0, []
    for batch in warm_up * warm_up_rounds + timed:
        mask = batch.get("attention_mask", batch["input_ids"] >= 0)
        for ids, real, labels in zip(batch["input_ids"], mask, batch["labels"], strict=True):
            cut = max(int(((real == 1) & (labels == IGNORED)).sum()), 1)
            # The recipe adds the end token.
            parts = {"prompt": ids[start:cut], "response": ids[cut : int(real.sum()) - 1]}
            rows.append({name: " ".join(map(str, part.tolist())) for name, part in parts.items()})
    if workload.image:
        height, width = (2 * workload.config().vision_config.patch_size * n for n in workload.image)
        for number, row in enumerate(rows):
            row["image"] = f"{number}.jpg"
            _write_image(folder / row["image"], height, width, number)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {}
