"""The toy model's world: one coloured shape on a pale background."""

import random
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

MODEL_FOLDER = Path(__file__).parent / "model"
SIZE = 56
SHAPES = ("circle", "square", "triangle", "cross")
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 160, 60),
    "blue": (40, 80, 220),
    "yellow": (235, 205, 30),
    "purple": (150, 50, 180),
    "black": (25, 25, 25),
}


class Picture(NamedTuple):
    image: Image.Image
    colour: str
    shape: str


def draw_picture(rng: random.Random) -> Picture:
    colour, shape = rng.choice(list(COLOURS)), rng.choice(SHAPES)
    image = Image.new("RGB", (SIZE, SIZE), tuple(rng.randint(215, 255) for _ in range(3)))
    fill = tuple(channel + rng.randint(-20, 20) for channel in COLOURS[colour])
    radius = rng.randint(14, 23)
    x, y = (rng.randint(radius, SIZE - 1 - radius) for _ in range(2))
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius

    pen = ImageDraw.Draw(image)
    if shape == "circle":
        pen.ellipse((left, top, right, bottom), fill)
    elif shape == "square":
        pen.rectangle((left, top, right, bottom), fill)
    elif shape == "triangle":
        pen.polygon([(x, top), (right, bottom), (left, bottom)], fill)
    else:
        pen.rectangle((left, y - radius // 3, right, y + radius // 3), fill)
        pen.rectangle((x - radius // 3, top, x + radius // 3, bottom), fill)
    return Picture(image, colour, shape)
