"""The forms that images come in, what is refused, long rows, and the token cache."""

import base64
import http.server
import io
import json
import os
import random
import re
import threading
from functools import partial

import PIL.Image
import pytest
import torch
from transformers import AutoProcessor
from transformers.image_utils import load_image
from transformers.utils import is_torchvision_available

from liger_lightning.recipe.data.feed import processor_inputs, split_batch
from liger_lightning.recipe.data.images.processor import RowProcessor
from liger_lightning.recipe.data.tokens import cache
from liger_lightning.recipe.errors import RecipeError
from liger_lightning.recipe.ranks import Ranks
from tests.recipe.images import models
from tests.recipe.images.models import IMAGE, TALKS, noise, talk
from tests.recipe.support import SHORT, SMOKE

KEY = "train_loader.dataset"
ASKED = {"prompt": "What?", "response": "That."}


@pytest.fixture(autouse=True)
def _without_the_rewrite(monkeypatch):
    """Probing a model takes most of a plan's time, and nothing here trains."""
    monkeypatch.setattr("liger_lightning.recipe.memory.rewrite_report", lambda plan: None)


def inputs(feed, rows):
    batch = feed.collate(rows)
    tokens = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
    return tokens | processor_inputs(feed.image_inputs(batch, batch["input_ids"]))


def assert_rows(work, settings, conversations):
    plan = work.plan(*settings)
    feed, own = plan.train, AutoProcessor.from_pretrained(plan.recipe.model.pretrained_model_name_or_path)
    assert len(feed) == len(conversations)
    for row, messages in enumerate(conversations):
        torch.testing.assert_close(inputs(feed, [row]), models.truth(own, messages), rtol=0, atol=0)


def asking(*parts, **columns):
    return {
        "messages": [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": "That."}]
    } | columns


def test_columns_parts_and_marks_give_the_same_rows(work, seeing):
    encoded, bare = base64.b64encode(noise(0)).decode(), {"type": "image"}
    sharegpt = [{"from": "human", "value": "<image>or<image>"}, {"from": "gpt", "value": "That."}]
    one = [
        ASKED | {"image": "../0.png"},
        ASKED | {"image": None, "images": [str(work.path / "0.png")]},
        ASKED | {"Images": '["../0.png"]'},
        ASKED | {"image": {"bytes": None, "path": "../0.png"}},
        ASKED | {"image": encoded},
        asking("What?", image=f"file://{work.path}/0.png"),
        asking(bare | {"text": None}, "What?", images=["../0.png"]),
        asking({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}, "What?"),
        asking({"type": "image", "path": "../0.png"}, "What?"),
        asking({"image": "../0.png"}, {"text": "What?"}),
        ASKED | {"image": '"..\\0.png"'},
        ASKED | {"image": work.write("set/a caf\xe9.png", noise(0)).as_uri()},
        ASKED | {"image": "a cafe\u0301.png"},
    ]
    two = [
        {"conversations": sharegpt, "images": ["../1.png", "../2.png"]},
        asking(bare, "or", bare, images="['../1.png'\n '../2.png']"),
        asking(bare | {"index": 1}, "or", bare | {"index": 0}, images=["../2.png", "../1.png"]),
        asking({"type": "image", "url": "../1.png"}, "or", bare, images=["../2.png"]),
    ]
    wanted = [talk(("0.png", "What?"), "That.")] * len(one) + [talk(("1.png", "or", "2.png"), "That.")] * len(
        two
    )
    rows = work.write("set/rows.jsonl", [*one, *two, ASKED | {"images": []}])
    assert_rows(
        work, [*seeing("llava", rows), f"{KEY}.chat_template=true"], [*wanted, talk("What?", "That.")]
    )


def test_tables_datasets_and_named_columns(work, seeing):
    datasets = pytest.importorskip("datasets")
    rows = [ASKED | {"image": "0.png"}, ASKED | {"image": {"bytes": noise(1, models.SIZES[1])}}]
    cells = [{"path": None, "bytes": noise(n, models.SIZES[n])} for n in range(2)]
    stored = datasets.Dataset.from_list([row | {"image": x} for row, x in zip(rows, cells, strict=True)])
    stored = stored.cast_column("image", datasets.Image())
    stored.save_to_disk("saved")
    stored.to_parquet("rows.parquet")
    work.write("rows.csv", "Photo,Caption\n0.png,That.\n1.png,That.\n")
    work.write("turning.py", "def turn(row):\n    return row | {'image': row['image'].rotate(360)}\n")
    wanted = [talk((f"{n}.png", "What?"), "That.") for n in range(2)]
    for name, more in (
        ("saved", []),
        ("rows.parquet", []),
        ("saved", [f"{KEY}.preprocessing_fn=turning:turn"]),
    ):
        assert_rows(work, [*seeing("llava", name), *more], wanted)
    captions = [*seeing("llava", "rows.csv"), f"{KEY}.columns={{images: Photo, response: Caption}}"]
    assert_rows(work, captions, [talk((f"{n}.png",), "That.") for n in range(2)])
    assert "`Foto`, and no row" in work.refusal(*captions, f"{KEY}.columns.images=Foto", command="check")


def test_photos_are_what_the_loader_of_transformers_gives(work, seeing):
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    PIL.Image.open(io.BytesIO(noise(7))).quantize(8).save(work.path / "palette.png", transparency=0)
    photos = {
        "turned": noise(1, kind="JPEG", exif=turned),
        "clear": noise(2, mode="RGBA"),
        "grey": noise(3, mode="L"),
        "grey and clear": noise(4, mode="LA"),
        "cmyk": noise(5, kind="JPEG", mode="CMYK"),
        "webp": noise(6, kind="WEBP", mode="RGBA", exif=turned),
    }
    names = [str(work.write(f"{name}.png", content)) for name, content in photos.items()] + ["palette.png"]
    assert load_image(names[0]).size == (9, 12)
    conversations = [talk((name, "What?"), "That.") for name in names]
    assert_rows(work, seeing("gemma3", conversations), conversations)


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (ASKED | {"image": "gone.png"}, r"gone.png cannot be read \(No such file"),
        (ASKED | {"image": "cut.jpg"}, "cut.jpg is damaged"),
        (ASKED | {"image": "rows.jsonl"}, "is none of JPEG"),
        (ASKED | {"image": "."}, "is not a file"),
        (ASKED | {"image": "2.png"}, "16 x 16 pixels, and `images.pixel_limit` is 200"),
        (ASKED | {"image": 3}, "an image is a int"),
        (ASKED | {"image": "s3://bucket/0.png"}, "neither a path nor"),
        (asking("<image><image>", image="0.png"), "places for 2 of the column's images, and it has 1"),
        (asking({"type": "image"}), "part names no image, and the row has none"),
        (ASKED | {"image": "0.png", "images": ["0.png"]}, "both `image` and `images`"),
        (ASKED | {"image": str({"bytes": noise(0)})}, "bytes were printed as text"),
        (asking("<image> is what?"), "holds `<image>`, and the row's `images` has none"),
        (ASKED | {"prompt": "<image>", "image": ""}, "holds `<image>`, and the row's `images` has none"),
        ({"text": "An <image>."}, "holds `<image>`, which the model keeps"),
        ({"messages": talk("Draw.", ("0.png",))}, "a reply has an image"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(work, seeing, row, said):
    work.write("cut.jpg", noise(0, kind="JPEG")[:-40])
    settings = [*seeing("llava", [TALKS[0], row]), "images.pixel_limit=200"]
    assert re.search(f"rows.jsonl, line 2: .*{said}", work.refusal(*settings))


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        (f"{KEY}.packing_ratio=auto", f"cannot be packed. Remove `{KEY}.packing_ratio`"),
        ("objective.name=medusa", "line 1: the row has images, and `objective.name: medusa` takes only text"),
        ("images.processor_kwargs.crop_sise=4", "Did you mean `images.processor_kwargs.crop_size`"),
        (
            "callbacks.generate_callback={interval: 1, prompts: [[{content: [{type: image}]}]]}",
            "takes only text",
        ),
        ("tokenizer.kwargs.chat_template=blind.jinja", "the chat template leaves out an image"),
    ],
)
def test_what_does_not_go_with_images_is_refused(work, seeing, setting, said):
    work.write("blind.jinja", models.template(""))
    assert said in work.refusal(*seeing("llava"), setting)


def test_a_processor_that_is_absent_or_lacks_a_package(work, seeing, saved):
    settings = seeing("gemma3")
    models.load(saved("gemma3")).config.save_pretrained("bare")
    models.tokenizer().save_pretrained("bare")
    settings.append("model.pretrained_model_name_or_path=bare")
    assert "bare has no processor for them" in work.refusal(*settings, command="check")
    if not is_torchvision_available():
        stored = '{"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}'
        work.write("bare/preprocessor_config.json", stored)
        assert "Run: pip install torchvision" in work.refusal(*settings, command="check")


def test_addresses_are_fetched_only_when_asked(work, seeing, monkeypatch):
    asked = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            address = f"http://127.0.0.1:{server.server_port}"
            settings = seeing("llava", [ASKED | {"image": f"{address}/0.png?key=secret"}])
            said = work.refusal(*settings)
            assert "`images.fetch_urls: true`" in said and "secret" not in said
            datasets = pytest.importorskip("datasets")
            stored = datasets.Dataset.from_list([ASKED | {"image": f"{address}/0.png"}])

            monkeypatch.setattr(
                datasets, "load_dataset", lambda *_, **__: stored.cast_column("image", datasets.Image())
            )
            decoded = [*seeing("llava", "some/set"), f"{KEY}.preprocessing_fn=builtins:dict"]
            assert "`images.fetch_urls: true`" in work.refusal(*decoded) and not asked
            for _ in range(2):
                assert_rows(work, [*settings, "images.fetch_urls=true"], [talk(("0.png", "What?"), "That.")])
            assert asked == ["/0.png?key=secret"]
            gone = seeing("llava", [ASKED | {"image": f"{address}/gone.png"}])
            assert "line 1: the image http" in work.refusal(*gone, "images.fetch_urls=true")
        finally:
            server.shutdown()


@pytest.mark.parametrize("family", ["gemma3", "idefics3"])
def test_a_row_cut_anywhere_keeps_whole_images_and_its_own_targets(work, seeing, saved, family):
    own, messages = AutoProcessor.from_pretrained(saved(family)), TALKS[3]
    whole = models.truth(own, messages)
    starts = [models.truth(own, messages[:turns]) for turns in (2, 4, 6)]
    width = whole["input_ids"].shape[1]
    for limit in random.Random(0).sample(range(12, width), 6):
        feed = work.plan(
            *seeing(family, [messages, TALKS[0]]), f"max_seq_len={limit}", f"{KEY}.overflow=split"
        ).train
        found = inputs(feed, [0])
        length = found["input_ids"].shape[1]
        for name in ("input_ids", "labels"):
            assert length <= limit and torch.equal(found[name], whole[name][:, :length])
        same = [x for x in starts if (x["input_ids"] == IMAGE).sum() == (found["input_ids"] == IMAGE).sum()]
        torch.testing.assert_close(found.get("pixel_values"), same[0].get("pixel_values"), rtol=0, atol=0)
        assert (found["labels"] >= 0).sum() == (whole["labels"][:, :limit] >= 0).sum()


@pytest.mark.parametrize("family", ["gemma3", "idefics3", "qwen3_vl"])
def test_no_token_of_an_image_is_a_target_when_prompts_are(work, seeing, family):
    plan = work.plan(*seeing(family), f"{KEY}.target_prompts=all")
    labels = inputs(plan.train, range(len(TALKS)))["labels"]
    assert not torch.isin(labels, torch.arange(IMAGE, IMAGE + len(models.MARKS))).any()
    learned = plan.tokenizer.decode(labels[2][labels[2] >= 0])
    assert re.search(r"Is  like \?</s>.*Not at all, no.</s>", learned, re.DOTALL)


def test_images_follow_their_rows_through_mixing_shuffling_and_cutting(work, seeing):
    """Each image is of one grey, which its row's reply names."""
    for name, greys in (("a", range(10, 60, 10)), ("b", range(100, 120, 10))):
        for grey in greys:
            PIL.Image.new("L", (8, 8), grey).save(work.write(f"{name}/{grey % 100}.png", b""))
        rows = [{"image": f"{x % 100}.png", "prompt": "?" * (x // 10), "response": str(x)} for x in greys]
        work.write(f"{name}/rows.jsonl", [*rows, {"messages": talk("Nothing?", "0")}])
    mix = f"{KEY}.mix=[{{hf_name: a/rows.jsonl, weight: 1}}, {{hf_name: b/rows.jsonl, weight: 1}}]"
    raw = "images.processor_kwargs={do_normalize: false, do_rescale: false}"
    shape = ["global_train_batch_size=5", "device_train_microbatch_size=2", "max_duration=6ba"]
    plan = work.plan(*seeing("llava"), f"{KEY}.hf_name=null", mix, raw, *shape, f"{KEY}.shuffle=true")
    plan.context().prefetch()
    for step in range(1, 7):
        for part in split_batch(plan.train.collate(plan.batching.own_step_rows(step)), 2):
            named = [int(plan.tokenizer.decode(x[x > 1])) for x in part["labels"]]
            pixels = processor_inputs(plan.train.image_inputs(part, part["input_ids"])).get(
                "pixel_values", []
            )
            assert [int(x.float().mean()) for x in pixels] == [grey for grey in named if grey]


def test_workers_prepare_every_microbatch_of_a_run(work, seeing, monkeypatch):
    threads, call = [], RowProcessor.__call__
    noted = lambda self, x: threads.append(x[0].files and threading.current_thread()) or call(self, x)  # noqa: E731
    monkeypatch.setattr(RowProcessor, "__call__", noted)
    shape = ["global_train_batch_size=4", "device_train_microbatch_size=3", "algorithms.liger=false"]
    held_out = ["eval_loader.dataset.hf_name=rows.jsonl", "eval_interval=1ba", "images.workers=1"]
    work.train(*seeing("llava"), *shape, *held_out, "callbacks.hf_checkpointer=false")
    assert len(list(filter(None, threads))) > 10 and threading.main_thread() not in threads


def test_rows_with_other_images_are_no_copies(work, seeing):
    work.write("copy.png", noise(0))
    rows = [ASKED | {"image": name} for name in ("0.png", "copy.png", "1.png", "2.png", "3.png")]
    plan = work.plan(*seeing("llava", rows), f"{KEY}.eval_fraction=0.5")
    sides = [
        {inputs(feed, [row])["pixel_values"].sum().item() for row in range(len(feed))}
        for feed in (plan.train, plan.eval)
    ]
    assert (
        len(plan.train) + len(plan.eval) == 5
        and list(map(len, sides)) == [2, 2]
        and len(set.union(*sides)) == 4
    )


def test_the_cache_is_used_until_an_image_changes(work, seeing, monkeypatch):
    calls, write = [], cache.write_tokens
    monkeypatch.setattr(cache, "write_tokens", lambda *a: calls.append(a[4].processor) or write(*a))
    settings = seeing("idefics3", TALKS[:1])
    before, status = work.plan(*settings).train, os.stat("0.png")
    work.write("0.png", noise(0))
    work.plan(*settings)
    assert len(list(filter(None, calls))) == 1
    work.write("0.png", noise(0, (16, 4)))
    os.utime("0.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(RecipeError, match=r"0\.png has changed since the run started"):
        inputs(before, [0])
    assert_rows(work, settings, TALKS[:1])


def test_a_preprocessing_fn_sees_each_row_once(work, seeing):
    work.write(
        "once.py", "seen = []\ndef new(row):\n    return None if row in seen else seen.append(row) or row\n"
    )
    assert len(work.plan(*seeing("llava", TALKS[::-1] * 2), f"{KEY}.preprocessing_fn=once:new").train) == len(
        TALKS
    )


def test_text_rows_before_the_first_image_get_the_processors_template(work, seeing, saved):
    """Older models keep it in a file that their tokenizer does not read."""
    models.load(saved("llava")).config.save_pretrained("older")
    (own := models.processor("llava")).save_pretrained("older")
    os.remove("older/chat_template.jinja")
    work.write("older/chat_template.json", json.dumps({"chat_template": own.chat_template}))
    sets = [work.write(f"{n}.jsonl", [{"messages": x}]).name for n, x in enumerate(TALKS[1::-1])]
    mix = [f"{KEY}.hf_name=null", f"{KEY}.mix=[{{hf_name: {sets[0]}}}, {{hf_name: {sets[1]}}}]"]
    assert_rows(work, [*seeing("llava"), *mix, "model.pretrained_model_name_or_path=older"], TALKS[1::-1])


def test_a_smaller_size_gives_fewer_tokens_and_check_counts_them(work, seeing, saved):
    counts = []
    for size in (160, 64):
        settings = [*seeing("qwen3_vl"), f"images.processor_kwargs.max_pixels={size}"]
        assert work.command("check", SMOKE, *SHORT, *settings, "--show", "1") == 0, work.err
        own = AutoProcessor.from_pretrained(saved("qwen3_vl"), max_pixels=size)
        counts.append(sum(int((models.truth(own, x)["input_ids"] == IMAGE).sum()) for x in TALKS))
        assert f"7 images in {counts[-1]} image tokens" in work.out and "  Images: 0.0 GiB" in work.out
        assert f"with the image {work.path}/0.png" in work.out
    assert counts[0] > counts[1]


PAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 2, "pan_and_scan_max_num_crops": 2}


@pytest.mark.parametrize(
    ("family", "given", "meant"),
    [
        ("gemma3", PAN, PAN),
        ("qwen3_vl", {"size": {"longest_edge": 32}}, {"size": {"shortest_edge": 16, "longest_edge": 32}}),
    ],
)
def test_settings_act_as_in_a_call_of_the_processor(work, seeing, family, given, meant):
    feed = work.plan(*seeing(family, TALKS[4:5]), f"images.processor_kwargs={json.dumps(given)}").train
    own = models.processor(family)
    text, image = own.apply_chat_template(TALKS[4]), load_image("3.png")
    usual, wanted = (
        own(text=text, images=image, add_special_tokens=False, return_tensors="pt", **x) for x in ({}, meant)
    )
    assert wanted["pixel_values"].shape != usual["pixel_values"].shape
    for name in ("input_ids", "pixel_values"):
        assert torch.equal(inputs(feed, [0])[name], wanted[name])


def test_a_size_that_the_tower_does_not_take(work, seeing):
    larger = "images.processor_kwargs.size={height: 16, width: 16}"
    assert "without `images.processor_kwargs`" in work.refusal(
        *seeing("gemma3"), larger, "algorithms.liger=false"
    )


def test_pairs_of_captions_and_pairs_that_differ_in_their_images(work, seeing):
    rows = [{"image": "0.png", "chosen": "A cat.", "rejected": "A dog."}]
    sides = [talk(("0.png",), "A cat."), talk(("0.png",), "A dog.")]
    sides += [talk((name, "What?"), "That.") for name in ("1.png", "2.png")]
    rows += [{"chosen": sides[2], "rejected": rejected} for rejected in sides[2:]]
    feed, own = work.plan(*seeing("llava", rows), "objective.name=dpo").train, models.processor("llava")
    assert len(feed) == 2
    for number, messages in enumerate(sides):
        batch, wanted = feed.sequences([number // 2], bool(number % 2)), models.truth(own, messages)
        batch |= processor_inputs(feed.image_inputs(batch, batch["input_ids"]))
        torch.testing.assert_close({name: batch[name] for name in wanted}, wanted, rtol=0, atol=0)


def test_fsdp1_and_sequence_parallelism_are_refused(work, seeing, monkeypatch):
    monkeypatch.setattr(Ranks, "from_environment", lambda: Ranks(0, 2, 2, torch.device("cpu")))
    monkeypatch.setattr("liger_lightning.recipe.config.fsdp._runs_version_1", lambda ranks: True)
    refusal = partial(work.refusal, *seeing("llava"), command="check")
    assert "only some ranks have images. Set `fsdp_config.version: 2`" in refusal("fsdp_config.version=1")
    assert "Remove `seq_parallel_world_size`" in refusal("seq_parallel_world_size=2")
