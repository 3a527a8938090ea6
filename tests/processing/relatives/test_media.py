"""Photos, videos and sounds as people have them, and the limits on them."""

import base64
import io
import sys
import wave

import av
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from kimi_hf.processing import video as video_loading
from kimi_hf.processing.limits import MediaLimits
from tests.processing.relatives.folders import CLIP, moving_frames, part, tone, user, video_bytes
from tests.processing.samples import TRANSPARENT, VECTORS, file_bytes, picture


def wav_bytes(samples, rate=16000):
    """`samples` is [time] or [time, channels]."""
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((samples[0].size, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32768).round().astype("<i2").tobytes())
    return buffer.getvalue()


def encoded_sound(container, codec, seconds=1.0):
    with av.open(buffer := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=48000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone(seconds, 48000)[None], format="fltp", layout="mono")
        frame.sample_rate = 48000
        output.mux(stream.encode(frame) + stream.encode())
    return buffer.getvalue()


def send(processor, kind, source, **options):
    return processor(messages=user(part(kind, source)), processor_kwargs=options)


def assert_same(inputs, expected):
    torch.testing.assert_close(dict(inputs), dict(expected), rtol=0, atol=0)


def photos():
    """name -> (a file as someone has it, the clean picture that it should give)."""
    photo = Image.open(VECTORS / "images" / "rgb_101x67.png")
    (exif := Image.Exif())[0x0112] = 6
    grey = (np.arange(56 * 56).reshape(56, 56) % 256).astype(np.uint8)
    cmyk = VECTORS / "images" / "cmyk_66x48.jpg"
    return {
        "turned": (file_bytes(photo.transpose(Image.Transpose.ROTATE_90), exif=exif), photo),
        "cmyk": (cmyk, Image.open(cmyk).convert("RGB")),
        "16-bit": (file_bytes(Image.fromarray(grey.astype(np.uint16) * 257)), Image.fromarray(grey)),
        "16-bit array": (np.stack([grey.astype(np.uint16) * 257] * 3, -1), Image.fromarray(grey)),
        "float": (file_bytes(Image.fromarray(grey / np.float32(255)), "TIFF"), Image.fromarray(grey)),
        "palette": (file_bytes(photo.quantize(16)), photo.quantize(16).convert("RGB")),
        "transparent": (file_bytes(Image.new("RGBA", (56, 28))), picture(colour="white")),
        "colour key": (file_bytes(picture(), transparency=(255, 0, 0)), picture(colour="white")),
        "animated": (file_bytes(picture(), "GIF", save_all=True, append_images=[picture(colour="blue")]), picture()),
        "webp": (file_bytes(photo, "WEBP", lossless=True), photo),
    }


@pytest.mark.parametrize("name", photos())
def test_photos(processor, name):
    given, clean = photos()[name]
    assert_same(send(processor, "image", given), send(processor, "image", clean))


@pytest.mark.parametrize("kind", ["image", "video", "audio"])
def test_every_kind_of_source_and_the_switches(load, kind, server, tmp_path):
    processor, closed = load(allow_private_urls=True), load(allow_urls=False)
    closed.image_processor.allow_paths = False
    data = {"image": TRANSPARENT.read_bytes(), "video": CLIP.read_bytes(), "audio": wav_bytes(tone())}[kind]
    if kind not in processor.media_kinds:
        with pytest.raises(ValueError, match="This model takes `text` and image, video"):
            send(processor, kind, data)
        with pytest.raises(ValueError, match="not audio"):
            processor(text="a", audio=tone())
        return
    (path := tmp_path / "我的 文件.txt").write_bytes(data)  # a wrong extension, too
    server.files["/file"], encoded = data, base64.b64encode(data).decode()
    as_data = [part(kind, encoded), {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:a/b;base64,{encoded}"}}]
    as_data.append({"type": f"input_{kind}", f"input_{kind}": {"data": encoded, "format": "wav"}})
    named = [part(kind, path), {"type": kind, "path": str(path)}, {"type": kind, "url": f"{server.url}/file"}]
    expected = send(processor, kind, data)
    for given in named:
        with pytest.raises(ValueError, match="switched off"):
            closed(messages=user(given))
        with pytest.raises(ValueError, match="A call cannot set"):
            closed(messages=user(given), processor_kwargs={"allow_urls": True, "allow_paths": True})
    assert server.requests == []
    for given in as_data:
        assert_same(closed(messages=user(given)), expected)
    for given in named:
        assert_same(processor(messages=user(given)), expected)
    with pytest.raises(ValueError, match="max_download_bytes"):
        send(load(max_download_bytes=100, allow_private_urls=True), kind, f"{server.url}/file")


def test_frames_obey_the_switches(load):
    with pytest.raises(ValueError, match="switched off"):
        send(load(allow_paths=False), "video", [picture(), str(TRANSPARENT)])


def test_a_playlist_opens_nothing(processor, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.files["/clip.ts"] = video_bytes(moving_frames(4), container="mpegts")
    (tmp_path / "clip.mp4").write_bytes(CLIP.read_bytes())
    (tmp_path / "a.m3u8").write_text(
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{server.url}/clip.ts\n#EXT-X-ENDLIST\n"
    )
    (tmp_path / "a.ffconcat").write_text("ffconcat version 1.0\nfile clip.mp4\n")
    for name in ("a.m3u8", "a.ffconcat"):
        with pytest.raises(ValueError, match="known format"):
            send(processor, "video", tmp_path / name)
    assert server.requests == []


@pytest.mark.parametrize(("container", "codec"), [("webm", "libvpx"), ("matroska", "libx264"), ("avi", "mpeg4")])
def test_containers(processor, container, codec):
    """The first two state no number of frames."""
    frames = moving_frames(30)
    inputs, expected = (send(processor, "video", video_bytes(frames, 10, *f)) for f in [(container, codec), ()])
    assert torch.equal(inputs["input_ids"], expected["input_ids"])
    assert (inputs["pixel_values_videos"] - expected["pixel_values_videos"]).abs().mean() < 0.1


def test_tags_that_are_not_utf8(processor):
    clean = video_bytes(moving_frames(4))
    tagged = clean.replace(b"Lavf", "你好".encode("gbk"))
    assert tagged != clean
    assert_same(send(processor, "video", tagged), send(processor, "video", clean))


def test_a_phones_video_is_turned_upright(processor):
    frames = moving_frames(8, 56, 28)
    sideways = video_bytes([np.rot90(frame).copy() for frame in frames], 2, rotation=-90)
    inputs, expected = send(processor, "video", sideways), send(processor, "video", video_bytes(frames, 2))
    assert torch.equal(inputs["video_grid_thw"], expected["video_grid_thw"])
    assert (inputs["pixel_values_videos"] - expected["pixel_values_videos"]).abs().mean() < 0.1


def test_frames_without_metadata_are_all_used_at_the_sampling_rate(processors, tmp_path):
    processor, frames = processors["k25"], moving_frames(5)
    inputs = send(processor, "video", np.stack(frames))
    assert inputs["video_grid_thw"][:, 0].tolist() == [4, 1]
    assert "00:00:02.000<|media_begin|>video" in processor.decode(inputs["input_ids"][0])
    assert_same(send(processor, "video", [Image.fromarray(frame) for frame in frames]), inputs)
    assert_same(send(processor, "video", [file_bytes(Image.fromarray(frame)) for frame in frames]), inputs)


def test_frames_that_were_sampled_elsewhere_keep_their_times(processors):
    metadata = {"total_num_frames": 900, "fps": 10, "frames_indices": [5, 6, 7, 8, 615]}
    frames, processor = np.stack(moving_frames(5)), processors["k25"]
    text = processor.decode(
        send(processor, "video", frames, video_metadata=metadata, do_sample_frames=False)["input_ids"][0]
    )
    assert "00:00:00.500<" in text
    assert "00:01:01.500<" in text
    with pytest.raises(ValueError, match="do_sample_frames=False"):
        send(processor, "video", frames, video_metadata=metadata)


def test_a_video_with_fewer_frames_than_asked_for(processors):
    slow = video_bytes(moving_frames(3), rate=1)
    for options in ({}, {"num_frames": 8}):
        assert send(processors["k25"], "video", slow, **options)["video_grid_thw"][:, 0].tolist() == [3]


@pytest.mark.parametrize(
    ("limit", "decoded"),
    [({"max_video_seconds": 4}, 0), ({"max_image_pixels": 4499}, 0), ({"max_video_patches": 10}, 1)],
)
def test_video_limits_refuse_before_decoding(load, monkeypatch, limit, decoded):
    asked, decode = [], video_loading._decode_frames
    monkeypatch.setattr(video_loading, "_decode_frames", lambda *args: asked.extend(args[-1]) or decode(*args))
    with pytest.raises(ValueError, match=next(iter(limit))):
        send(load(**limit), "video", CLIP)
    assert len(asked) == decoded


def test_a_header_that_understates_the_length(load, monkeypatch):
    monkeypatch.setattr(video_loading, "stated_seconds", lambda stream: 0)
    with pytest.raises(ValueError, match="max_video_seconds"):
        send(load(max_video_seconds=4), "video", CLIP)


def test_bad_videos(processor):
    with av.open(str(CLIP)) as source, av.open(buffer := io.BytesIO(), "w", format="mp4") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            packet.stream = stream
            output.mux(packet) if packet.size else None
    start = (whole := buffer.getvalue()).index(b"mdat")
    blanked = whole[: start + 3000] + bytes(whole.index(b"moov") - start - 3004) + whole[whole.index(b"moov") - 4 :]
    for source, message in [
        (b"", "known format"),
        (whole[:5000], "known format"),
        (blanked, "damaged"),
        (wav_bytes(tone()), "holds no video"),
        (3, "must be bytes"),
        ([], "must be bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            send(processor, "video", source)


def test_pyav_is_needed_only_for_files(processor, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pixel_values_videos" in send(processor, "video", [picture(), picture()])
    with pytest.raises(ImportError, match=r"kimi-hf\[video\]"):
        send(processor, "video", CLIP)


def test_sounds_become_mono_at_the_models_rate(processors):
    def features(source):
        return send(processors["dots"], "audio", source)["input_features"][0, :, 5:25]

    expected, fast = features(tone()), tone(rate=44100)
    loud = expected > 0.5  # the rest is the noise of rounding
    stereo = np.stack([fast * 1.25, fast * 0.75], axis=1)
    as_integers = (tone() * 32768).astype(np.int16)
    for source in (wav_bytes(stereo, 44100), {"array": fast, "sampling_rate": 44100}, as_integers, tone().tolist()):
        assert (features(source) - expected)[loud].abs().max() < 0.01
    for container, codec in [("mp3", "libmp3lame"), ("flac", "flac"), ("ogg", "libopus"), ("mp4", "aac")]:
        assert (features(encoded_sound(container, codec)) - expected)[loud].abs().mean() < 0.05


def test_a_videos_soundtrack(processors):
    with av.open(buffer := io.BytesIO(), "w", format="matroska") as output:
        video, audio = output.add_stream("libx264", rate=4, width=90, height=50), output.add_stream("flac", rate=16000)
        sound = av.AudioFrame.from_ndarray(tone(1)[None], format="fltp", layout="mono")
        sound.sample_rate, sound.pts = 16000, 0
        output.mux(audio.encode(sound) + audio.encode())
        for frame in moving_frames(4):
            output.mux(video.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        output.mux(video.encode())
    film, processor = buffer.getvalue(), processors["dots"]
    expected = processor(messages=user(part("video", film), part("audio", film)))
    for parts in ([part("video", film)], [part("video", film), {"type": "audio"}]):
        assert_same(processor(messages=user(*parts), load_audio_from_video=True), expected)


def test_limits_may_be_infinite(release_folders, processors):
    limits = {name: float("inf") for name in vars(MediaLimits()) if not name.startswith("allow_")}
    processor = AutoProcessor.from_pretrained(release_folders["dots"], **limits)
    for kind, source in (("audio", wav_bytes(tone())), ("video", CLIP), ("image", file_bytes(picture()))):
        assert_same(send(processor, kind, source), send(processors["dots"], kind, source))


def test_bad_sounds(release_folders, monkeypatch):
    processor = AutoProcessor.from_pretrained(release_folders["dots"], max_audio_seconds=0.5)
    monkeypatch.setattr("kimi_hf.processing.audio.stated_seconds", lambda stream: 0)
    for source, message in [
        (wav_bytes(tone(0.6)), "max_audio_seconds"),
        (tone(0.6), "max_audio_seconds"),
        (np.zeros((2, 100), np.float32), "one channel"),
        (np.zeros(0, np.float32), "empty"),
        (np.full(100, np.nan), "not finite"),
        *(({"array": tone(0.1), "sampling_rate": rate}, "sampling_rate") for rate in (0, -1, None, "8000", 0.5)),
        (CLIP, "holds no audio"),
        (b"words", "known format"),
    ]:
        with pytest.raises(ValueError, match=message):
            send(processor, "audio", source)


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"a": value}
    return value


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


def test_refusals(processor):
    mark, absent = processor.image_token, "absent.png"  # which is never opened
    assert processor(messages=calling(nested(100)), tools=[nested(99)])
    for arguments, message in [
        ({"text": "a", "images": absent}, "0 image placeholders, but 1"),
        ({"text": mark}, "1 image placeholders, but 0"),
        ({"text": [mark, mark], "images": [[absent, absent], []]}, "Prompt 0 has 1"),
        ({"text": "a", "videos": absent}, "0 video placeholders, but 1"),
        ({"messages": user({"type": "image"})}, "1 image placeholders, but 0"),
        ({"messages": user(part("image", picture())), "images": picture()}, "every image part"),
        ({"text": ""}, "prompt is empty"),
        ({"messages": []}, "conversation is empty"),
        ({"messages": [{"role": "end", "content": "a"}]}, "`role` must be"),
        ({"messages": [{"role": "user", "content": 3}]}, "`content` must be"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "needs a `name`"),
        ({"messages": calling(nested(101))}, "nested at most"),
        ({"messages": calling("[" * 100_000)}, "nested at most"),
        ({"messages": user("a"), "tools": [nested(100_000)]}, "nested at most"),
        ({"messages": user("a"), "text": "a"}, "not both"),
        ({"text": user("a")}, "as `messages`"),
        ({"images": picture(), "do_rescale": False}, "do_rescale"),
        ({"images": picture(), "image_mean": [0.5, float("nan"), 0.5]}, "`image_mean` must be"),
        ({"images": b"P5 100000 100000 255 "}, "too many pixels"),
        ({"videos": CLIP, "fps": 0}, "must be positive"),
        ({}, "Pass `messages`"),
    ]:
        with pytest.raises(ValueError, match=message):
            processor(**arguments)


def test_parts_that_hold_no_image_take_theirs_from_images(processor):
    chats = [user({"type": "image"}, "a"), user({"type": "image"}, {"type": "image"})]
    held = [user(part("image", picture()), "a"), user(part("image", picture(28, 28)), part("image", picture()))]
    assert_same(processor(messages=chats[0], images=picture()), processor(messages=held[0]))
    assert_same(processor(messages=chats, images=[[picture()], [picture(28, 28), picture()]]), processor(messages=held))
