"""Processor files for K2.5 and Dots3-Note, and the inputs behind the vectors. It imports nothing from kimi_hf.

The vocabularies and chat templates are small stand-ins with the releases' control tokens and their way of using them.
"""

import io
import json
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load, save
from transformers import AddedToken, AutoProcessor, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.models.relatives.tiny import WRITERS
from tests.processing.samples import NUM_RANKS, write_vocabulary
from tests.processing.samples import VECTORS as K3_VECTORS

VECTORS = Path(__file__).parent / "vectors"
CLIP = VECTORS / "clip.mp4"  # 90x50, 58 frames at 12.5 a second
FAMILIES = ["k25", "dots"]

K25_TOKENS = {  # by offset from the end of the ranks
    **dict(enumerate(["[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>", "<|im_assistant|>"])),
    **dict(enumerate(["<|im_system|>", "<|tool_call_begin|>", "<|tool_call_end|>"], start=10)),
    **dict(enumerate(["<|im_middle|>", "<|media_begin|>", "<|media_content|>", "<|media_end|>", "<|media_pad|>"], 17)),
    22: "<think>",
    23: "</think>",
    254: "[UNK]",
    255: "[PAD]",
}
DOTS_TOKENS = [
    *["<|endoftext|>", "<|system|>", "<|user|>", "<|assistant|>", "<|imgpad|>", "<|video_pad|>", "<|audio_comp_pad|>"],
    *["<|endofturn|>", "<think>", "</think>", "<|tool_call_begin|>", "<|tool_call_end|>"],
]
_NOT_SPECIAL = ("<think>", "</think>", "<|tool_call_begin|>", "<|tool_call_end|>")

_TEMPLATE = """
{%- macro opening(role) %}OPENING{% endmacro -%}
{%- if tools %}{{ opening('system') }}{{ tools | tojson }}END{% endif -%}
{%- for message in messages -%}
  {{ opening(message.role) }}
  {%- if message.role == 'assistant' %}<think>{{ message.reasoning_content or '' }}</think>{% endif -%}
  {%- if message.content is string %}{{ message.content }}{% else -%}
    {%- for part in message.content or [] -%}
      {%- if part.type == 'image' %}IMAGE{% elif part.type == 'video' %}VIDEO
      {%- elif part.type == 'audio' %}<|audio_comp_pad|>{% else %}{{ part.text | trim }}{% endif -%}
    {%- endfor -%}
  {%- endif -%}
  {%- for call in message.tool_calls or [] -%}
    <|tool_call_begin|>{{ call.function.name }}{{ call.function.arguments | tojson }}<|tool_call_end|>
  {%- endfor -%}
  END
{%- endfor -%}
{%- if add_generation_prompt %}{{ opening('assistant') }}<think>{% endif -%}
"""


def _template(**pieces):
    template = _TEMPLATE
    for name, piece in pieces.items():
        template = template.replace(name, piece)
    return template


TEMPLATES = {
    "k25": _template(
        OPENING="<|im_{{ 'system' if role == 'tool' else role }}|>{{ role }}<|im_middle|>",
        END="<|im_end|>",
        IMAGE="<|media_begin|>image<|media_content|><|media_pad|><|media_end|>",
        VIDEO="<|kimi_k25_video_placeholder|>",
    ),
    "dots": _template(
        OPENING="<|{{ 'user' if role == 'tool' else role }}|>",
        END="<|endofturn|>",
        IMAGE="<|imgpad|>",
        VIDEO="<|video_pad|>",
    ),
}
K25_MEDIA = {  # the release's keys, with budgets that make these small pictures shrink
    "in_patch_limit": 16,
    "patch_size": 14,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "merge_kernel_size": 2,
    "fixed_output_tokens": None,
    "patch_limit_on_one_side": 8,
    "in_patch_limit_each_frame": 6,
    "sample_fps": 2.0,
    "temporal_merge_kernel_size": 4,
}
_DOTS_PATCHES = {"patch_size": 14, "temporal_patch_size": 1, "merge_size": 2}


def _write_json(path, settings):
    path.write_text(json.dumps(settings))


def write_k25_release(folder):
    """Moonshot's layout. The code that it names is absent, so any attempt to run it fails."""
    write_vocabulary(folder / "tiktoken.model")
    tokens = {
        NUM_RANKS + offset: {"content": name, "special": name not in _NOT_SPECIAL, "normalized": False}
        for offset, name in K25_TOKENS.items()
    }
    roles = {"bos_token": "[BOS]", "eos_token": "[EOS]", "unk_token": "[UNK]", "pad_token": "[PAD]"}
    code = {"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["absent.TikTokenTokenizer", None]}}
    _write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": tokens, **roles, **code})
    auto_map = {"AutoProcessor": "absent.KimiK25Processor", "AutoImageProcessor": "absent.KimiK25VisionProcessor"}
    _write_json(folder / "preprocessor_config.json", {"auto_map": auto_map, "media_proc_cfg": K25_MEDIA})
    (folder / "chat_template.jinja").write_text(TEMPLATES["k25"])
    if not (folder / "config.json").exists():
        _write_json(folder / "config.json", {"model_type": "kimi_k25"})
    return folder


def write_dots_release(folder):
    """A file for each part, naming Qwen's classes."""
    tokenizer = Qwen2Tokenizer(vocab={character: byte for byte, character in bytes_to_unicode().items()}, merges=[])
    tokenizer.add_tokens([AddedToken(name, special=name not in _NOT_SPECIAL) for name in DOTS_TOKENS])
    tokenizer.save_pretrained(folder)
    named = {"processor_class": "Dots3NoteProcessor", **_DOTS_PATCHES}
    image = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 784, "max_pixels": 4704}
    video = {"video_processor_type": "Qwen3VLVideoProcessor", "size": {"shortest_edge": 784, "longest_edge": 18000}}
    _write_json(
        folder / "preprocessor_config.json", named | image | {"feature_extractor_type": "Dots3NoteFeatureExtractor"}
    )
    _write_json(folder / "video_preprocessor_config.json", named | video)
    (folder / "chat_template.jinja").write_text(TEMPLATES["dots"])
    if not (folder / "config.json").exists():
        _write_json(folder / "config.json", {"model_type": "dots3_note"})
    return folder


WRITE_RELEASE = {"k25": write_k25_release, "dots": write_dots_release}


def write_whole(family, folder, **text_changes):
    """The processor's files, and a tiny model that knows its ids."""
    WRITE_RELEASE[family](WRITERS[family](folder, vocab_size=527, **text_changes))
    processor = AutoProcessor.from_pretrained(folder)
    ids = {f"{kind}_token_id": getattr(processor, f"{kind}_token_id") for kind in processor.media_kinds}
    _write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | ids)
    tensors = load((folder / "model.safetensors").read_bytes())
    head = next(name for name in tensors if name.endswith("lm_head.weight"))
    tensors[head] = tensors[head].index_fill(0, torch.tensor(processor.tokenizer.eos_token_id), 0)  # so replies go on
    (folder / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    return folder


def moving_frames(count, width=90, height=50):
    y, x = np.mgrid[:height, :width]
    return [np.stack([x * 2 + 4 * t, y * 4, (x + y + 9 * t) % 64 * 4], -1).astype(np.uint8) for t in range(count)]


def video_bytes(frames, rate=10, container="mp4", codec="libx264", rotation=0):
    with av.open(buffer := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, width=frames[0].shape[1], height=frames[0].shape[0])
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        output.mux(stream.encode())
    return buffer.getvalue()


def tone(seconds=0.3, rate=16000):
    time = np.arange(int(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * 440 * time) + 0.2 * np.sin(2 * np.pi * 1700 * time)).astype(np.float32)


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


def part(kind, source):
    return {"type": kind, kind: source}


def recorded_cases(family, clip):
    """name -> (conversation, options). The native processors are given the clip decoded, and ours as a file."""
    names = ["rgb_101x67.png", "rgb_56x28.png", "rgb_3x600.png", "rgba_75x50.png", "l_77x41.png", "cmyk_66x48.jpg"]
    images = [part("image", Image.open(K3_VECTORS / "images" / name)) for name in names]
    video = part("video", clip)
    cases = {
        "images": (user(*images, "Which?"), {}),
        "video": (user("What moves?", video), {}),
        "batch": ([user(video, images[1], "and", video), user("Hi")], {"num_frames": 5, "fps": None}),
    }
    if family == "dots":
        cases["audio"] = (user(part("audio", tone()), "or", part("audio", tone(0.1)), images[1]), {})
        cases["capped"] = (user(video), {"cap_pixels_per_frame": True, "max_video_tokens": 1, "fps": 1})
    return cases
