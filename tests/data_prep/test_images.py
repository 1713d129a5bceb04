import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from data_prep import DataError, prepare, read_image
from data_prep.images import worker_pool
from data_prep.images.jpeg_fast_path import decode_jpeg_fast_path
from data_prep.images.preprocessing import make_preprocessing_record
from data_prep.images.worker_pool import map_into_buffers
from tests.data_prep.helpers import (
    encode_image,
    join_notes,
    make_pixels,
    read_images_by_class,
    write_file,
)

GRAY_PIXELS = np.full((16, 16), 255, np.uint8)
GRAY_PIXELS[:8, :8] = 0
RGB_PIXELS = np.stack([GRAY_PIXELS] * 3, axis=-1)
# Each of the eight EXIF orientations maps this to a different image.
ASYMMETRIC_PIXELS = RGB_PIXELS.copy()
ASYMMETRIC_PIXELS[:8, 8:] = 128


def read_rgb(path, size=16):
    return read_image(path, make_preprocessing_record("RGB", size))


def write_exif_rotated_image(path, image_format="JPEG"):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Rotate 90 degrees clockwise to display.
    return write_file(
        path, encode_image(np.rot90(ASYMMETRIC_PIXELS), image_format, exif=exif, quality=100)
    )


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [
        *[("L", "JPEG"), ("CMYK", "JPEG"), ("P", "PNG"), ("P", "GIF"), ("1", "PNG"), ("LA", "PNG")],
        *[("RGBA", "PNG"), ("RGB", "BMP"), ("CMYK", "TIFF"), ("RGB", "WEBP")],
    ],
)
def test_every_mode_converts_to_rgb_regardless_of_extension(tmp_path, mode, image_format):
    Image.fromarray(RGB_PIXELS).convert(mode).save(tmp_path / "a.JPG", image_format, quality=100)
    assert np.allclose(read_rgb(tmp_path / "a.JPG"), RGB_PIXELS, atol=3)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "PPM"])
def test_16_bit_pixels_are_scaled_not_clipped(tmp_path, image_format):
    gray_pixels = make_pixels("gray", size=16)[..., 0]
    path = write_file(
        tmp_path / "a", encode_image(gray_pixels.astype(np.uint16) * 257, image_format)
    )
    assert np.array_equal(read_rgb(path)[..., 1], gray_pixels)


def test_transparency_is_composited_onto_white(tmp_path):
    rgba_pixels = np.dstack([np.zeros_like(RGB_PIXELS), 255 - GRAY_PIXELS])
    assert np.array_equal(read_rgb(write_file(tmp_path / "a.png", rgba_pixels)), RGB_PIXELS)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_orientation_is_applied(tmp_path, image_format):
    assert np.allclose(
        read_rgb(write_exif_rotated_image(tmp_path / "a", image_format)), ASYMMETRIC_PIXELS, atol=3
    )


def test_jpeg_draft_decoding_is_close_to_full_decoding(tmp_path):
    large_image = Image.fromarray(make_pixels("large", size=4)).resize((800, 600))
    large_image.save(tmp_path / "a.jpg", quality=95)
    expected = np.asarray(large_image.resize((32, 32), Image.Resampling.LANCZOS), float)
    assert np.abs(read_rgb(tmp_path / "a.jpg", 32) - expected).mean() < 2


@pytest.mark.parametrize(
    "options", [{"subsampling": level} for level in range(3)] + [{"progressive": True}]
)
def test_jpeg_fast_path_matches_pillow(tmp_path, options):
    path = write_file(
        tmp_path / "a.jpg", encode_image(make_pixels("a", size=21), "JPEG", **options)
    )
    image = np.empty((21, 21, 3), np.uint8)
    assert decode_jpeg_fast_path(str(path), image)
    assert np.array_equal(image, read_rgb(path, 21))
    assert not decode_jpeg_fast_path(str(path), np.empty((32, 32, 3), np.uint8))
    assert not decode_jpeg_fast_path(str(write_exif_rotated_image(path)), np.empty_like(RGB_PIXELS))


@pytest.mark.parametrize(("size", "limit"), [(11_000, 120), (15_000, 120), (60_000, 260)])
def test_oversized_image_is_rejected_from_header(tmp_path, size, limit):
    png = encode_image(GRAY_PIXELS)
    header = b"IHDR" + struct.pack(">II", size, size) + png[24:29]
    oversized_png = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    with pytest.raises(DataError, match=rf"large\.png.*limit of {limit},000,000 pixels"):
        read_rgb(write_file(tmp_path / "large.png", oversized_png))


@pytest.mark.parametrize(
    "content", [b"", b"<html>", encode_image(make_pixels("a", size=64), "JPEG")[:-900]]
)
def test_unreadable_image_raises_unless_skipped(photo_directory, output_directory, content):
    write_file(photo_directory / "class07/bad.jpg", content)
    with pytest.raises(DataError, match=r"class07/bad\.jpg.*--skip-unreadable"):
        prepare(photo_directory, output_directory)
    assert not (output_directory / "manifest.json").exists()
    dataset = prepare(photo_directory, output_directory, skip_unreadable=True)
    assert [skipped["path"] for skipped in dataset.manifest.skipped] == ["class07/bad.jpg"]
    assert len(read_images_by_class(dataset)["class07"]) == 2


@pytest.mark.parametrize(("source_size", "size", "default_size"), [(300, 224, 84), (40, 40, 40)])
def test_stored_size_follows_source_and_upsampling_is_reported(
    source_directory, output_directory, source_size, size, default_size
):
    for label in "ab":
        write_file(source_directory / label / "0.png", make_pixels(label, size=source_size))
    dataset = prepare(source_directory, output_directory)
    assert (dataset.size, dataset.default_size, dataset.kind) == (size, default_size, "photo")
    assert "upsampled" not in join_notes(dataset)
    dataset = prepare(source_directory, output_directory, size=301)
    assert "2 images had a side under 301 px" in join_notes(dataset)


def fill_buffer(value, image):
    image[:] = value % 251
    return value


@pytest.mark.parametrize("count", [0, 1, 33, 500])
def test_worker_pool_preserves_order(count, monkeypatch):
    """At this image size, 500 images wrap around the ring buffer several times."""
    monkeypatch.setattr(worker_pool, "count_usable_cores", lambda: 2)
    results = map_into_buffers(fill_buffer, range(count), (256, 256, 3))
    actual = [(value, image.min(), image.max()) for value, image in results]
    assert actual == [(value, value % 251, value % 251) for value in range(count)]


def write_heif(path, pixels, **save_options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(path, quality=-1, **save_options)
    return path


def test_heif_is_prepared_upright(source_directory, output_directory):
    pixels = ASYMMETRIC_PIXELS.repeat(4, 0).repeat(4, 1)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write_heif(source_directory / "a/0.HEIC", np.rot90(pixels), exif=exif.tobytes())
    write_heif(source_directory / "b/no_extension", 255 - pixels)
    images = read_images_by_class(prepare(source_directory, output_directory))
    assert np.allclose(images["a"], pixels, atol=3)
    assert np.allclose(images["b"], 255 - pixels, atol=3)


def test_only_heif_needs_its_library(tmp_path, monkeypatch):
    path = write_heif(tmp_path / "a.heic", RGB_PIXELS)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert np.array_equal(read_rgb(write_file(tmp_path / "a.png", RGB_PIXELS)), RGB_PIXELS)
    with pytest.raises(DataError, match=r"a\.heic.*pip install pillow-heif"):
        read_rgb(path)


@pytest.mark.integration
@pytest.mark.parametrize("is_progressive", [False, True])
def test_200_megapixel_jpeg_is_decoded(tmp_path, is_progressive):
    photo = Image.fromarray(GRAY_PIXELS).resize((16320, 12240), Image.Resampling.NEAREST)
    photo.save(tmp_path / "a.jpg", progressive=is_progressive)
    pillow_limit = Image.MAX_IMAGE_PIXELS
    small_photo = photo.resize((512, 512), Image.Resampling.NEAREST)
    expected = np.asarray(small_photo.resize((16, 16), Image.Resampling.LANCZOS))
    assert np.allclose(read_rgb(tmp_path / "a.jpg")[..., 0], expected, atol=3)
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


def test_oversized_jpeg_is_rejected_from_header(tmp_path):
    jpeg = encode_image(GRAY_PIXELS, "JPEG")
    size_offset = jpeg.index(b"\xff\xc0") + 5
    bomb = jpeg[:size_offset] + struct.pack(">HH", 60_000, 60_000) + jpeg[size_offset + 4 :]
    with pytest.raises(DataError, match="limit of 260,000,000 pixels"):
        read_rgb(write_file(tmp_path / "large.jpg", bomb))
