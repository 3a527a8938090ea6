"""Draw a picture, and ask the toy model about it."""

import argparse
import random
from pathlib import Path

from transformers import pipeline
from transformers.utils import logging

from ..demo.pictures import MODEL_FOLDER, draw_picture
from ..terminal import plain

_QUESTION = "What is in the picture?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, help="draws the same picture each time")
    parser.add_argument("--save", type=Path, metavar="FILE", help="also writes the picture to a new file")


def run(arguments: argparse.Namespace) -> None:
    picture = draw_picture(random.Random(arguments.seed))
    if arguments.save:
        if arguments.save.exists():
            raise FileExistsError(f"{arguments.save} already exists")
        picture.image.save(arguments.save)

    logging.disable_progress_bar()
    pipe = pipeline("image-text-to-text", model=str(MODEL_FOLDER), device_map="auto")
    content = [{"type": "image", "image": picture.image}, {"type": "text", "text": _QUESTION}]
    reply = pipe(text=[{"role": "user", "content": content}], max_new_tokens=64)[0]["generated_text"][-1]
    print(f"Drew:      a {picture.colour} {picture.shape}")
    print(f"Question:  {_QUESTION}")
    print(f"Reasoning: {plain(reply.get('reasoning_content', ''))}")
    print(f"Answer:    {plain(reply['content'])}")
