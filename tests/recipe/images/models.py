"""Tiny vision-language models with real processors, and what plain transformers makes of a row."""

import copy
import io

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.image_utils import load_image

ROLES = ["<s>", "</s>", "<pad>", "<|user|>", "<|system|>", "<|assistant|>"]
MARKS = ["<image>", "<begin>", "<end>", "<|video_pad|>", "<fake_token_around_image>", "<global-img>"]
MARKS += ["<end_of_utterance>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))]
WORDS = [*ROLES, *MARKS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ", "Ġw"]
IMAGE, BEGIN, END, VIDEO = (WORDS.index(mark) for mark in MARKS[:4])
TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": len(WORDS)}
TEXT |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 8, "patch_size": 4}
QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"patch_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 16}
M_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
QWEN_TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
QWEN_TOKENS |= {"vision_start_token_id": BEGIN, "vision_end_token_id": END}
CONFIGS = {
    "llava": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER, "image_token_id": IMAGE},
    "gemma3": {
        "text_config": TEXT | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8},
        "vision_config": TOWER,
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE,
    },
    "idefics3": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": TOWER,
        "image_token_id": IMAGE,
        "scale_factor": 2,
        "pad_token_id": 2,
    },
    "qwen3_vl": {
        "text_config": TEXT
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}},
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        **QWEN_TOKENS,
    },
    # transformers' causal model for it is the language model alone.
    "qwen3_5": {
        "text_config": TEXT | HYBRID | {"rope_parameters": M_ROPE},
        "vision_config": QWEN_TOWER,
        **QWEN_TOKENS,
    },
}


def template(image, start="{{ bos_token }}"):
    return (
        start + "{% for m in messages %}{{ '<|' + m.role + '|>\\n' }}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}{{ eos_token + '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
    )


def tokenizer(**named):
    """Bytes, and runs of line breaks, which join those that a processor puts round an image."""
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ"), ("Ġ", "w")]
    core = Tokenizer(models.BPE({word: n for n, word in enumerate(WORDS)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    core.add_special_tokens(ROLES + MARKS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens=named,
    )


def processor(family):
    square = {"height": 8, "width": 8}
    if family == "llava":  # As in LLaVA 1.5, the template leaves the start token to the tokenizer.
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=square)
        return transformers.LlavaProcessor(
            images, tokenizer(), 4, "default", template("<image>\\n", start=""), num_additional_image_tokens=1
        )
    if family == "gemma3":
        words = tokenizer(image_token="<image>", boi_token="<begin>", eoi_token="<end>")
        images = transformers.Gemma3ImageProcessor(size=square)
        return transformers.Gemma3Processor(images, words, template("<begin>"), image_seq_length=4)
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 16}, max_image_size={"longest_edge": 8}
        )
        return transformers.Idefics3Processor(images, tokenizer(), 1, template("<image>"))
    pytest.importorskip("torchvision")
    size = {"shortest_edge": 16, "longest_edge": 160}
    images = transformers.Qwen2VLImageProcessor(size=size, patch_size=2)
    words = tokenizer(image_token="<image>", vision_start_token="<begin>", vision_end_token="<end>")
    return transformers.Qwen3VLProcessor(
        images, words, transformers.Qwen3VLVideoProcessor(), template("<begin><image><end>")
    )


def save(folder, family):
    processor(family).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(CONFIGS[family]))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # Some projectors start at zero, and images would then change nothing.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    model.save_pretrained(folder)
    return folder


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder)


def noise(seed, size=(12, 9), kind="PNG", mode="RGB", **options):
    """The bytes of an image file."""
    values = np.random.RandomState(seed).bytes(size[0] * size[1] * len(mode))
    PIL.Image.frombytes(mode, size, values).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def talk(*turns):
    """Turns that alternate. One that is a tuple has parts, of which a name that ends in .png is an image."""

    def part(x):
        return {"type": "image", "image": x} if x.endswith(".png") else {"type": "text", "text": x}

    return [
        {
            "role": ("user", "assistant")[n % 2],
            "content": [part(x) for x in (turn if type(turn) is tuple else [turn])],
        }
        for n, turn in enumerate(turns)
    ]


def truth(own, messages):
    """The processor's inputs for a whole conversation, with its replies and their end tokens as labels."""
    messages = copy.deepcopy(messages)
    for part in (part for message in messages for part in message["content"] if part["type"] == "image"):
        part["image"] = load_image(part["image"])
    inputs = dict(own.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt"))
    ids = inputs["input_ids"][0].tolist()
    labels = torch.full_like(inputs["input_ids"], -100)
    for start in (n + 2 for n, token in enumerate(ids) if WORDS[token] == "<|assistant|>"):
        span = slice(start, ids.index(1, start) + 1)
        labels[0, span] = inputs["input_ids"][0, span]
    return inputs | {"labels": labels}


def logprob(model, inputs):
    """The sum over a row's targets, and their number."""
    logits = model(**{name: x for name, x in inputs.items() if name != "labels"}, use_cache=False).logits
    labels = inputs["labels"][0, 1:]
    return -torch.nn.functional.cross_entropy(logits[0, :-1], labels, reduction="sum"), (labels >= 0).sum()


def mean_loss(model, own, conversations):
    sums, counts = zip(*(logprob(model, truth(own, x)) for x in conversations), strict=True)
    return -sum(sums) / sum(counts)


def is_tower(name):
    return not ("language_model" in name or "text_model" in name or "lm_head" in name)


def reference(folder, steps, lr, is_trained=lambda name: not is_tower(name)):
    """Losses, gradient norms and the model after AdamW, with each row run alone."""
    model, own = load(folder).train(), transformers.AutoProcessor.from_pretrained(folder)
    trained = [x for name, x in model.named_parameters() if is_trained(name)]
    optimizer = torch.optim.AdamW(trained, lr=lr, betas=(0.9, 0.95), weight_decay=0)
    losses, norms = [], []
    for conversations in steps:
        loss = mean_loss(model, own, conversations)
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.step()
    return losses, norms, model


SIZES = [(12, 9), (5, 14), (16, 16), (20, 6), (4, 4), (9, 12)]
# One image, none, several in a turn, and images in later turns, with replies that repeat.
TALKS = [
    talk(("0.png", "What is it?"), "A cat."),
    talk("No image here, is there?", "None."),
    talk(("Is ", "1.png", " like ", "2.png", "3.png", "?"), "Not at all, no."),
    talk("Hi", "Yes.", ("4.png",), "Yes.", ("5.png",), "Yes.", "More?", "No."),
    talk(("3.png", "\nWhat is it?"), "A dog."),
    talk("Two", "Three"),
]


def write_images(folder):
    for number, size in enumerate(SIZES):
        (folder / f"{number}.png").write_bytes(noise(number, size))
