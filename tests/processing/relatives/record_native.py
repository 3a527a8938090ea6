"""Records what transformers' own processors give. Run it where torchvision is installed and kimi_hf is not imported:

python -m tests.processing.relatives.record_native
"""

import json
import shutil
import tempfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import transformers
from transformers.video_utils import load_video

from tests.processing.relatives import folders


def native_k25(folder):
    tokenizer = transformers.TokenizersBackend.from_pretrained(folders.write_k25_release(folder))
    tokenizer.add_tokens(["<|kimi_k25_video_placeholder|>"], special_tokens=True)
    size = {"max_height": 8, "max_width": 8}
    images = transformers.Kimi_K25ImageProcessor(max_patches=16, size=size)
    videos = transformers.Kimi_K25VideoProcessor(max_patches=6, size=size)
    return transformers.Kimi_K25Processor(images, tokenizer, videos, chat_template=folders.TEMPLATES["k25"])


def native_dots(folder):
    return transformers.AutoProcessor.from_pretrained(folders.write_dots_release(folder))


def record(family, processor, scratch):
    frames, metadata = load_video(str(folders.CLIP), backend="pyav")
    arrays = {}
    for name, (conversation, options) in folders.recorded_cases(family, frames).items():
        if num_videos := str(conversation).count("'type': 'video'"):
            options["video_metadata"] = [{**metadata, "frames_indices": None} for _ in range(num_videos)]
        inputs = processor.apply_chat_template(
            conversation,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True, "padding_side": "left", **options},
        )
        arrays |= {f"{name}/{key}": value.numpy() for key, value in inputs.items()}
        arrays[f"{name}/prompts"] = np.array(processor.batch_decode(inputs["input_ids"]))
    np.savez_compressed(folders.VECTORS / f"{family}.npz", **arrays)
    processor.save_pretrained(scratch / "saved")
    shutil.copyfile(scratch / "saved" / "processor_config.json", folders.VECTORS / f"{family}_processor_config.json")


def record_k25_sizes():
    """The native defaults, on sizes too large to keep pixels for."""
    sizes = [(1, 1), (1080, 1920), (3024, 4032), (5, 8366), (9000, 9000), (1793, 1791)]
    images, videos = transformers.Kimi_K25ImageProcessor(), transformers.Kimi_K25VideoProcessor()
    rows = [[*s, images.get_number_of_image_patches(*s), videos.get_num_of_video_patches(3, *s)] for s in sizes]
    (folders.VECTORS / "k25_sizes.json").write_text(json.dumps(rows) + "\n")


if __name__ == "__main__":
    folders.CLIP.write_bytes(folders.video_bytes(folders.moving_frames(58), Fraction(25, 2)))
    record_k25_sizes()
    for family, build in (("k25", native_k25), ("dots", native_dots)):
        with tempfile.TemporaryDirectory() as scratch:
            record(family, build(Path(scratch)), Path(scratch))
