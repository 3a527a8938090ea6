"""Images as people have them, and the limits on them."""

import base64
import os

import numpy as np
import pytest
import torch
from PIL import Image

from kimi_hf.models.kimi_k3.image_processing_kimi_k3 import KimiK3ImageProcessor
from tests.processing.samples import TRANSPARENT, VECTORS, file_bytes, picture


def pixels(source, **settings):
    return KimiK3ImageProcessor(allow_private_urls=True, **settings)(source)["pixel_values"]


def test_every_kind_of_source_keeps_transparency(server, tmp_path):
    data = TRANSPARENT.read_bytes()
    (path := tmp_path / "我的 照片.jpg").write_bytes(data)  # a wrong extension, too
    encoded, array = base64.b64encode(data).decode(), np.array(Image.open(TRANSPARENT))
    sources = [path, str(path), path.as_uri(), data, encoded, f"data:image/png;base64,{encoded}", array]
    expected = pixels(Image.open(TRANSPARENT))
    assert not np.array_equal(expected, pixels(Image.open(TRANSPARENT).convert("RGB")))
    for source in [*sources, f"{server.url}/image", f"{server.url}/moved"]:
        np.testing.assert_array_equal(pixels(source), expected)


def test_tensors():
    array = np.array(Image.open(VECTORS / "images" / "rgb_101x67.png"))
    stacked = torch.from_numpy(array).permute(2, 0, 1).expand(2, -1, -1, -1)
    np.testing.assert_array_equal(pixels(stacked), pixels([array, array]))


@pytest.mark.parametrize(
    "name", ["cmyk_66x48.jpg", "palette_alpha_61x45.png", "la_50x70.png", "rgb_colorkey_45x45.png"]
)
def test_files_keep_their_mode(name):
    path = VECTORS / "images" / name
    np.testing.assert_array_equal(pixels(path, in_patch_limit=4), pixels(Image.open(path), in_patch_limit=4))


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "TIFF"])
def test_files_are_turned_upright(image_format):
    upright = Image.open(VECTORS / "images" / "rgb_101x67.png")
    (exif := Image.Exif())[0x0112] = 6
    data = file_bytes(upright.transpose(Image.Transpose.ROTATE_90), image_format, exif=exif, lossless=True)
    np.testing.assert_array_equal(pixels(data), pixels(upright))


def test_a_malformed_exif_tag_does_not_stop_the_turn():
    (exif := Image.Exif()).update({0x010F: "abc", 0x0112: 6})
    good = file_bytes(picture(56, 28), "JPEG", exif=exif)
    malformed = good.replace(b"\x01\x0f\x00\x02", b"\x01\x02\x00\x02")  # text under a tag that holds integers
    assert malformed != good
    assert KimiK3ImageProcessor()(malformed)["image_grid_thw"].tolist() == [[1, 4, 2]]


def test_a_pil_image_is_not_turned(processor):
    path = VECTORS / "images" / "exif6_80x44.jpg"
    for source, size in [(path, "44x80"), (Image.open(path), "80x44")]:
        assert size in processor.decode(processor(text=processor.image_token, images=source)["input_ids"][0])


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey_is_scaled(image_format):
    grey = np.arange(56 * 56).reshape(56, 56) % 256
    data = file_bytes(Image.fromarray((grey * 257).astype(np.uint16)), image_format)
    expected = pixels(Image.fromarray(grey.astype(np.uint8)), in_patch_limit=4)
    np.testing.assert_array_equal(pixels(data, in_patch_limit=4), expected)


def test_float_files_and_16_bit_arrays_are_scaled():
    grey = (np.arange(56 * 56).reshape(56, 56) % 256).astype(np.uint8)
    for source in (file_bytes(Image.fromarray(grey / np.float32(255)), "TIFF"), grey.astype(np.uint16) * 257):
        np.testing.assert_array_equal(pixels(source), pixels(grey))


def test_16_bit_grey_keeps_its_transparent_value():
    data = file_bytes(Image.fromarray(np.full((28, 28), 1000, np.uint16)), transparency=1000)
    np.testing.assert_array_equal(pixels(data), pixels(Image.new("RGBA", (28, 28))))


@pytest.mark.parametrize("image_format", ["GIF", "WEBP", "PNG"])
def test_an_animation_gives_its_first_frame(image_format):
    data = file_bytes(picture(), image_format, save_all=True, append_images=[picture(colour="blue")], lossless=True)
    np.testing.assert_array_equal(pixels(data), pixels(picture()))


def test_pixel_limit_is_checked_before_decoding():
    header = file_bytes(picture(100, 100))[:60]
    with pytest.raises(ValueError, match=r"100x100.*max_image_pixels"):
        pixels(header, max_image_pixels=9_999)
    with pytest.raises(ValueError, match="damaged"):
        pixels(header, max_image_pixels=10_000)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"P5 100000 100000 255 ", "too many pixels"),
        (b"\0\0\0\x18ftypmp42" + bytes(64), "takes no video"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image in a known format"),
        (file_bytes(picture(), "ICO"), "not an image in a known format"),  # Pillow decodes one as it opens it
        (b"\0\0\0\x18ftypheic" + bytes(64), "HEIC photo"),
        (file_bytes(picture(), "AVIF").replace(b"av01", b"av02"), "damaged"),
        (b"", "not an image in a known format"),
        ("data:image/png,abc", "must have the form"),
        ("data:image/png;base64,a", "not valid base64"),
        (picture(0, 5), "0x5"),
        (3, "not int"),
        ([], "No images"),
    ],
)
def test_bad_images(source, message):
    with pytest.raises(ValueError, match=message):
        pixels(source)


def test_only_regular_files_are_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "absent.png", tmp_path, tmp_path / "pipe"):
        with pytest.raises(FileNotFoundError, match="no image file"):
            pixels(path)


@pytest.mark.parametrize(
    ("path", "limits", "error", "message"),
    [
        ("/endless", {"max_download_bytes": 100_000}, ValueError, "max_download_bytes"),
        ("/slow", {"download_timeout": 0.2}, TimeoutError, "download_timeout"),
        ("/missing", {}, OSError, "404"),
        ("/missing", {"download_timeout": float("inf")}, OSError, "404"),
        ("/loop", {}, OSError, "redirects"),
        ("/page", {}, ValueError, "/page is not an image"),
    ],
)
def test_bad_downloads(server, path, limits, error, message):
    with pytest.raises(error, match=message):
        pixels(server.url + path, **limits)


def test_urls_and_paths_can_be_switched_off(server, processor, tmp_path, monkeypatch):
    processor.save_pretrained(tmp_path)
    closed = type(processor).from_pretrained(tmp_path, allow_urls=False, allow_paths=False, allow_paths_in_urls=True)

    def send(url, **options):
        part = {"type": "image_url", "image_url": {"url": url}}
        return closed(messages=[{"role": "user", "content": [part]}], **options)

    for source in (f"{server.url}/image", server.url.upper(), str(TRANSPARENT), TRANSPARENT, TRANSPARENT.as_uri()):
        with pytest.raises(ValueError, match="switched off"):
            send(source)
        with pytest.raises(ValueError, match="A call cannot set"):
            send(source, allow_urls=True, allow_paths=True)
    assert server.requests == []

    monkeypatch.chdir(tmp_path)
    (tmp_path / ("a" * 32)).write_bytes(TRANSPARENT.read_bytes())
    with pytest.raises(ValueError, match="taken as base64"):
        send("a" * 32)
    assert "pixel_values" in send(f"data:image/png;base64,{base64.b64encode(TRANSPARENT.read_bytes()).decode()}")


@pytest.mark.parametrize(
    "settings",
    [
        {"in_patch_limit": 0},
        {"image_mean": [0.5, None, 0.5]},
        {"image_std": [0.5, float("nan"), 0.5]},
        {"fixed_output_tokens": 64},
        {"transparent_bg_fill_stage": "before_resize"},
        {"transparent_bg_config": {"pattern": "white"}},
    ],
)
def test_unsupported_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        KimiK3ImageProcessor(media_proc_cfg=settings)


@pytest.mark.parametrize("limit", [{"allow_urls": "false"}, {"max_image_pixels": 0}, {"download_timeout": None}])
def test_bad_limits(limit):
    with pytest.raises(ValueError, match=next(iter(limit))):
        KimiK3ImageProcessor(**limit)
