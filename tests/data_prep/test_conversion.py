import json
import struct
import zlib
from itertools import product

import numpy as np
import pytest
from PIL import Image

from data_prep import DataError, prepare, read_image
from data_prep.images.preprocessing import make_preprocessing_record, preprocess_image
from tests.data_prep.helpers import encode_image, join_notes, make_pixels, write_file

SIZE = 16
SAMPLES = list(product("ab", range(3)))
RELEASED_RECORD = {"version": 1, "background": "white", "mode": "RGB", "sizes": [SIZE]}


def encode_16_bit_png(samples):
    """Encode [height, width, 2 to 4 channels], which Pillow cannot write."""
    height, width, channels = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + data, b"IEND")
    )


def encode_tiff(samples, dtype, is_compressed=False):
    """Encode [height, width, channels] as one strip of `dtype`, which starts with a byte order."""
    samples = samples.astype(dtype)
    height, width, channels = samples.shape
    data = zlib.compress(samples.tobytes()) if is_compressed else samples.tobytes()
    data += bytes(len(data) % 2)
    tags = {256: width, 257: height, 258: 8 * samples.itemsize, 259: 8 if is_compressed else 1}
    tags |= {262: 2 if channels == 3 else 1, 273: 8, 277: channels, 278: height, 279: len(data)}
    tags[339] = " uif".index(samples.dtype.kind)
    order = dtype[0]
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items()]
    return header + data + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


def make_gray(label, index):
    return make_pixels(label, index, SIZE)[..., :1].astype(np.int64)


def make_strokes(label, index, level):
    alpha = np.where(make_gray(label, index) > 190, 255, 0)
    return np.dstack([np.full((SIZE, SIZE, 3), level), alpha]).astype(np.uint8)


def prepare_files(source_directory, encode_sample):
    """Prepare `encode(label, index)` for each sample, and check that prediction agrees."""
    paths = [
        write_file(source_directory / label / f"{index}.tif", encode_sample(label, index))
        for label, index in SAMPLES
    ]
    dataset = prepare(source_directory, source_directory.with_name("output"))
    images = dataset.split("train").take(np.arange(len(SAMPLES)))
    record = json.loads(json.dumps(dataset.preprocessing))
    for path, pixels in zip(paths, images, strict=True):
        assert np.array_equal(read_image(path, record), pixels)
        with Image.open(path) as image:
            assert np.array_equal(preprocess_image(image, record), pixels)
    return dataset, images.astype(int)


@pytest.mark.parametrize(
    ("bit_count", "image_format"), [(10, "TIFF"), (12, "PNG"), (14, "TIFF"), (16, "PNG")]
)
def test_bit_depth_is_shared_by_the_dataset(source_directory, bit_count, image_format):
    def make_expected(label, index):
        return make_gray(label, index) // (4 if label == "a" else 1)

    def encode_sample(label, index):
        samples = make_expected(label, index)[..., 0] << (bit_count - 8)
        return encode_image(samples.astype(np.uint16), image_format)

    dataset, images = prepare_files(source_directory, encode_sample)
    assert np.array_equal(images[..., :1], [make_expected(*sample) for sample in SAMPLES])
    assert dataset.preprocessing["value_range"] == [0, 2**bit_count]
    assert dataset.preprocessing["version"] == (1 if bit_count == 16 else 2)


@pytest.mark.parametrize(
    "encode_sample",
    [
        encode_16_bit_png,
        lambda samples: encode_16_bit_png(np.dstack([samples, np.full((SIZE, SIZE), 65535)])),
        lambda samples: encode_tiff(samples, "<u2"),
        lambda samples: encode_tiff(samples, ">u2"),
        lambda samples: encode_tiff(samples, "<u2", is_compressed=True),
        lambda samples: encode_tiff(samples, ">u2", is_compressed=True),
    ],
)
def test_12_bit_color_keeps_its_low_bytes(source_directory, encode_sample):
    _, images = prepare_files(
        source_directory, lambda *sample: encode_sample(make_pixels(*sample, SIZE).astype(int) * 16)
    )
    assert np.array_equal(images, [make_pixels(*sample, SIZE) for sample in SAMPLES])


@pytest.mark.parametrize(
    "encode_sample",
    [
        lambda gray: encode_tiff(gray / 255, "<f4"),
        lambda gray: encode_tiff(gray, "<f4"),
        lambda gray: encode_tiff(gray * 1e-6 - 1e-4, "<f4"),
        lambda gray: encode_tiff(np.where(gray == 0, np.nan, gray / 255), "<f4"),
        lambda gray: encode_tiff(gray * 12 - 1024, "<i2"),
        lambda gray: encode_tiff(gray * 12 - 1024, ">i2"),
        lambda gray: encode_tiff(gray * 12 - 1024, ">i2", is_compressed=True),
        lambda gray: encode_tiff(gray / 255, ">f4", is_compressed=True),
        lambda gray: encode_tiff(gray * 4 + 29_000, "<u2"),
        lambda gray: encode_tiff(gray << 12, "<i4"),
        lambda gray: encode_tiff(gray << 24, "<u4"),
        lambda gray: encode_16_bit_png(np.dstack([gray * 4, np.full_like(gray, 65535)])),
    ],
)
def test_float_signed_and_offset_samples_span_8_bits(source_directory, encode_sample):
    _, images = prepare_files(source_directory, lambda *sample: encode_sample(make_gray(*sample)))
    assert np.allclose(images, [make_gray(*sample) for sample in SAMPLES], atol=1)


def test_hot_pixels_do_not_darken_the_dataset(source_directory):
    def encode_sample(label, index):
        samples = make_gray(label, index) * 16
        samples[0, 0] = 65535
        return encode_tiff(samples, "<u2")

    dataset, _ = prepare_files(source_directory, encode_sample)
    assert dataset.preprocessing["value_range"] == [0, 4096]
    assert "values from 0 to 4096 were scaled" in join_notes(dataset)


@pytest.mark.parametrize(
    ("levels", "background", "background_level"),
    [((0, 0), "white", 255), ((255, 240), "black", 0), ((255, 0), "gray", 128)],
)
def test_background_contrasts_with_all_strokes(
    source_directory, levels, background, background_level
):
    def make_image(label, index):
        return make_strokes(label, index, levels[label == "b"])

    dataset, images = prepare_files(source_directory, make_image)
    strokes = np.array([make_image(*sample) for sample in SAMPLES])
    assert np.array_equal(images, np.where(strokes[..., 3:], strokes[..., :3], background_level))
    assert dataset.preprocessing["background"] == background


def test_record_of_opaque_8_bit_images_converts_each_new_image(tmp_path):
    record = make_preprocessing_record("RGB", SIZE)
    deep_path = write_file(tmp_path / "a.tif", encode_tiff(make_gray("a", 0) * 16, "<u2"))
    assert np.array_equal(read_image(deep_path, record)[..., :1], make_gray("a", 0))
    strokes = make_strokes("a", 0, 255)
    assert np.array_equal(preprocess_image(strokes, record)[..., 0], strokes[..., 3])


def test_released_record_keeps_its_conversion(tmp_path):
    gray = make_gray("a", 0)
    deep_path = write_file(tmp_path / "a.tif", encode_tiff(gray * 16, "<u2"))
    assert np.array_equal(read_image(deep_path, RELEASED_RECORD)[..., :1], gray >> 4)
    assert (preprocess_image(make_strokes("a", 0, 255), RELEASED_RECORD) == 255).all()
    with pytest.raises(DataError, match="floating-point"):
        read_image(write_file(tmp_path / "b.tif", encode_tiff(gray, "<f4")), RELEASED_RECORD)
