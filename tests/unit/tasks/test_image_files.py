"""Pictures' files that are cut short, 16 bits deep, or large."""

import io
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.harness import write_model
from tests.support.listening import listening
from tests.support.pictures import (
    RED,
    as_text,
    colours,
    decoded,
    echo,
    encoded,
    noise,
    plain,
    png_chunk,
    refusal,
    send,
    send_file,
    until,
)
from trtserve.errors import InvalidRequestError
from trtserve.tasks.images import reading
from trtserve.tasks.images.memory import DecodingMemory

ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
ADAM7.append((0, 1, 1, 2))
JPEGS = {
    "baseline": {},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_rows": 1},
    "progressive restarts": {"progressive": True, "restart_marker_blocks": 2},
}


def png(values, *chunks, is_interlaced=False, missing_lines=0):
    """Of 8 or 16 bit values, [height, width, samples]."""
    height, width, samples = values.shape
    passes = ADAM7 if is_interlaced else [(0, 0, 1, 1)]
    stored = values.astype(values.dtype.newbyteorder(">"))
    lines = [b"\0" + x.tobytes() for a, b, c, d in passes for x in stored[b::d, a::c] if x.size]
    form = values.itemsize * 8, {1: 0, 2: 4, 3: 2, 4: 6}[samples], 0, 0, is_interlaced
    header = b"IHDR", struct.pack(">IIBBBBB", width, height, *form)
    pixels = b"IDAT", zlib.compress(b"".join(lines[: len(lines) - missing_lines]))
    return plain()[:8] + b"".join(png_chunk(*x) for x in (header, *chunks, pixels, (b"IEND", b"")))


def twelve_bits(samples):
    return np.random.default_rng(0).integers(0, 1 << 12, (8, 8, samples), np.uint16)


# Files that end early


@pytest.mark.parametrize("is_interlaced", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(8, 8, 3), (5, 3, 1), (2, 1, 4), (9, 17, 2)])
@pytest.mark.parametrize("level", [0, 200])
def test_a_png_needs_its_last_line(is_interlaced, dtype, shape, level):
    values = np.full(shape, level, dtype)
    assert decoded(png(values, is_interlaced=is_interlaced))[1].height == shape[0]
    with pytest.raises(InvalidRequestError, match="PNG file: it has too few lines"):
        decoded(png(values, is_interlaced=is_interlaced, missing_lines=1))


@pytest.mark.parametrize("mode", ["1", "P"])
def test_a_black_png_of_under_a_byte_a_pixel_is_whole(mode):
    assert not decoded(encoded(Image.new(mode, (13, 700))))[0].any()


@pytest.mark.parametrize("options", JPEGS.values(), ids=JPEGS)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("ending", [b"", b"\xff", bytes(100)], ids=["none", "half", "zeros"])
def test_a_whole_jpeg_needs_no_end_marker(options, mode, ending):
    content = encoded(noise(40, 24).convert(mode), "JPEG", **options)
    row, _ = decoded(content[:-2] + ending, (-1, 24, 40, 3))
    assert np.array_equal(row, Image.open(io.BytesIO(content)).convert("RGB"))


@pytest.mark.parametrize("options", JPEGS.values(), ids=JPEGS)
def test_a_jpeg_that_is_cut_anywhere_is_refused(options):
    content = encoded(noise(32, 32), "JPEG", **options)
    for end in range(4, len(content) - 2):
        with pytest.raises(InvalidRequestError, match="is a truncated or damaged JPEG"):
            decoded(content[:end])


@pytest.mark.parametrize("options", JPEGS.values(), ids=JPEGS)
def test_an_end_marker_does_not_mend_a_cut_jpeg(options):
    content = encoded(noise(64, 64), "JPEG", **options)
    with pytest.raises(InvalidRequestError, match="it ends before its last pixel"):
        decoded(content[: len(content) // 2] + b"\xff\xd9")
    assert (decoded(encoded(Image.new("RGB", (64, 64), "grey"), "JPEG", **options))[0] == 128).all()


@pytest.mark.parametrize("options", JPEGS.values(), ids=JPEGS)
def test_zeros_do_not_fill_a_half_written_jpeg(options):
    content = encoded(noise(64, 64), "JPEG", **options)
    with pytest.raises(InvalidRequestError, match="is a truncated or damaged JPEG"):
        decoded(content[: len(content) * 3 // 4].ljust(len(content), b"\0"))


def test_a_jpeg_that_has_lost_an_interval_is_refused():
    content = encoded(noise(64, 128), "JPEG", **JPEGS["restarts"])
    scan = content.index(b"\xff\xda")
    start, end = content.index(b"\xff\xd1", scan), content.index(b"\xff\xd2", scan)
    with pytest.raises(InvalidRequestError, match="restart markers are out of order"):
        decoded(content[:start] + content[end:])


@pytest.mark.parametrize("is_lossless", [False, True])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_webp_is_checked_from_its_header(is_lossless, mode):
    picture = noise(40, 30)
    if mode == "RGBA":
        picture.putalpha(100)
    content = encoded(picture, "WEBP", lossless=is_lossless)
    with pytest.raises(InvalidRequestError, match="40 x 30 pixels, which is over max_pixels"):
        decoded(content, max_pixels=1199)
    half = content[: len(content) // 4 * 2]
    for cut in (content[:22], half, half[:4] + struct.pack("<I", len(half) - 8) + half[8:]):
        with pytest.raises(InvalidRequestError, match="is a truncated or damaged WebP"):
            decoded(cut)


# 16 bits a level


@pytest.mark.parametrize("is_interlaced", [False, True])
@pytest.mark.parametrize("samples", [1, 2, 3, 4])
@pytest.mark.parametrize("channels", ["rgb", "bgr", "grey"])
def test_a_float_input_keeps_the_levels_of_16_bits(is_interlaced, samples, channels):
    values = twelve_bits(samples)
    expected = np.broadcast_to(values[..., : 3 if samples > 2 else 1], (8, 8, 3)) / 65535
    if samples % 2 == 0:
        values[..., -1] += 50_000
        alpha = values[..., -1:] / 65535
        expected = expected * alpha + 1 - alpha
    if channels == "grey":
        expected = expected @ [[0.299], [0.587], [0.114]]
    content, shape = png(values, is_interlaced=is_interlaced), (-1, *expected.shape)
    row, _ = decoded(content, shape, "FP32", channels=channels)
    assert row == pytest.approx(expected[..., :: -1 if channels == "bgr" else 1], abs=3e-7)


def test_16_bits_are_resized_with_their_fractions_and_cut_only_for_uint8():
    values = twelve_bits(3)
    row, _ = decoded(png(values), (-1, 4, 4, 3), "FP32", interpolation="box", scale=257)
    assert row == pytest.approx(values.reshape(4, 2, 4, 2, 3).mean((1, 3)), abs=0.01)
    assert np.array_equal(decoded(png(values * 16))[0], values >> 4)


def test_a_transparent_colour_is_matched_by_all_16_bits():
    values = np.full((8, 8, 3), 0x1020, np.uint16)
    values[0, 0, 2] += 1
    row, _ = decoded(png(values, (b"tRNS", b"\x10\x20" * 3)))
    assert (row[0, 0].tolist(), row[0, 1].tolist()) == ([16] * 3, [255] * 3)


# Large pictures


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("size", [(16, 12), (90, 12), (16, 70), (45, 12), (58, 12)])
@pytest.mark.parametrize("interpolation", ["nearest", "bicubic"])
def test_strips_give_the_pixels_of_one_resize(monkeypatch, orientation, size, interpolation):
    monkeypatch.setattr(reading, "STRIP_PIXELS", 400)
    (exif := Image.Exif())[0x0112] = orientation
    content = encoded(noise(61, 47).quantize(), exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
    row, _ = decoded(content, (-1, *size[::-1], 3), interpolation=interpolation)
    assert np.array_equal(row, upright.resize(size, Image.Resampling[interpolation.upper()]))


def test_a_picture_that_cannot_fit_is_refused_and_others_are_served(tmp_path):
    write_model(tmp_path / "models", "m", echo(), {"images": {"x": None}})
    with listening(tmp_path / "models", tmp_path / "cache", max_decoding_size="8MiB") as server:
        status, error = refusal(send_file(server, "m", plain(size=(2000, 1500))))
        assert (status, "2000 x 1500 pixels" in error, "max_decoding_size" in error) == (400, 1, 1)
        webp = encoded(Image.new("RGB", (800, 600), RED), "WEBP", lossless=True)
        assert "max_decoding_size" in refusal(send_file(server, "m", webp, "image/webp"))[1]
        webp = encoded(Image.new("RGB", (80, 60), RED), "WEBP", lossless=True)
        assert colours(send_file(server, "m", webp, "image/webp")) == [RED]
        assert colours(send(server, "m", as_text(webp, *[plain(size=(800, 600))] * 2))) == [RED] * 3
        assert server.intake.decoding.held_bytes == 0


def test_pictures_that_do_not_fit_together_take_turns():
    memory, seen = DecodingMemory(100), []

    def decode(size_bytes):
        with memory.holding(size_bytes):
            seen.append(memory.held_bytes)

    with memory.holding(60):
        decode(40)
        (waiting := threading.Thread(target=decode, args=(41,))).start()
        until(memory._first_in_line.locked)
    waiting.join()
    assert seen == [100, 41]
