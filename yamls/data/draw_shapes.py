"""Draws the sample of images.yaml into a new folder: python draw_shapes.py FOLDER

Every row asks the same question, and each colour is equally common, so only the image tells the answer.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {"red": (210, 40, 40), "green": (40, 170, 60), "blue": (50, 70, 220), "yellow": (235, 210, 40)}
ROWS = {"train": 48, "validation": 16}
SIDE = 32


def draw(colour: tuple[int, int, int], chance: random.Random) -> Image.Image:
    """Returns a disc or a square of about that colour, somewhere on a grey ground."""
    image = Image.new("RGB", (SIDE, SIDE), (chance.randint(110, 150),) * 3)
    size, pen = chance.randint(16, 24), ImageDraw.Draw(image)
    left, top = (chance.randint(0, SIDE - size) for _ in range(2))
    shade = tuple(value + chance.randint(-20, 20) for value in colour)
    chance.choice([pen.ellipse, pen.rectangle])((left, top, left + size, top + size), fill=shade)
    return image


def main(folder: Path) -> None:
    (folder / "images").mkdir(parents=True)
    chance, number = random.Random(0), 0
    for split, count in ROWS.items():
        lines = []
        for name in list(COLOURS) * (count // len(COLOURS)):
            number += 1
            draw(COLOURS[name], chance).save(folder / (path := f"images/{number:02}.png"))
            lines.append(json.dumps({"image": path, "prompt": "What colour is it?", "response": name}) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
