"""Inputs that take JPEG and PNG files, through every transport. The models echo their tensors."""

import base64
import json
import os
import queue
import shutil
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from PIL import Image, ImageDraw

from tests.support.harness import tensor, write_model
from tests.support.listening import Wire, listening, post
from tests.support.pictures import (
    MEMORY,
    RED,
    WHITE,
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
    settled,
    until,
)
from trtserve.cli.check import check
from trtserve.cli.main import _parse
from trtserve.errors import ConfigError, InvalidRequestError
from trtserve.tasks.images import decoding
from trtserve.tasks.images import request as images

pytestmark = pytest.mark.filterwarnings("ignore:Corrupt EXIF")

NORMALISED = {"scale": "1/255", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
BESIDE = """g (float[N,3,8,8] x, float[N,1] k) => (float[N,3,8,8] y, float[N,1] j) {
    y = Identity(x)
    j = Neg(k)
}"""


def png_header(width, height):
    """With no pixels, so only a refusal from the header can name its size."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return plain()[:8] + header + png_chunk(b"IDAT", b"")


def png_of(depth, colour_type, line, *chunks):
    """8 x 8, in forms that Pillow doesn't write. Each chunk is a name and its data."""
    header = b"IHDR", struct.pack(">IIBBBBB", 8, 8, depth, colour_type, 0, 0, 0)
    pixels = b"IDAT", zlib.compress((b"\0" + line) * 8)
    return plain()[:8] + b"".join(png_chunk(*x) for x in (header, *chunks, pixels, (b"IEND", b"")))


def grey_png(*chunks):
    return png_of(8, 0, bytes([90] * 8), *chunks)


def jpeg_with(segments):
    content = plain(kind="JPEG")
    return content[:2] + segments + content[2:]


def jpeg_of_scans(count):
    content = encoded(Image.new("L", (8, 8), 90), "JPEG", progressive=True)
    last = content[content.rindex(b"\xff\xda") : -2]
    return content[:-2] + last * (count - content.count(b"\xff\xda")) + content[-2:]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, usual = tmp_path_factory.mktemp("images"), {"images": {"x": None}}
    boxed = {"images": {"x": {"resize": "letterbox"}}, "profiles": [{"dims": {"N": [1, 1, 2]}}]}
    write_model(folder, "boxed", echo(), boxed)
    write_model(folder, "m", echo(), usual | {"queue": {"max_size": 1}})
    write_model(folder, "one", echo("1,3,8,8"), usual)
    write_model(folder, "bare", echo("3,8,8"), usual)
    write_model(folder, "beside", BESIDE, usual | {"queue": {"max_bytes": 512}})
    write_model(folder, "large", echo("N,3,640,640"), usual)
    write_model(folder, "tensors", echo())
    write_model(folder, "normalised", echo(), {"images": {"x": NORMALISED}})
    fused = {"images": {"x": NORMALISED}, "options": {"fuse_preprocess": {"x": NORMALISED}}}
    write_model(folder, "fused", echo(), fused)
    for version, side in ((1, 4), (2, 8)):
        config = usual | {"versions": "all"}
        write_model(folder, "versions", echo(f"N,3,{side},{side}"), config, version)
    write_model(folder, "triton", echo("N,3,H,W"), usual)
    (folder / "triton" / "config.pbtxt").write_text(
        'max_batch_size: 2 input [{name: "x" data_type: TYPE_FP32 dims: [3, 4, 6]}]'
    )
    settings = {"load": "on-demand", "grpc_port": 0, "max_pending_size": "16MiB"}
    with listening(folder, tmp_path_factory.mktemp("cache"), **settings) as server:
        yield server


@pytest.mark.parametrize("resize", ["stretch", "centre-crop", "letterbox"])
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_drawn_box_is_found_again(resize, orientation, kind):
    upright, box = Image.new("RGB", (300, 200)), (110, 70, 150, 120)
    ImageDraw.Draw(upright).rectangle((*box[:2], box[2] - 1, box[3] - 1), WHITE)
    pixels = np.asarray(upright)
    if orientation > 4:  # as the EXIF standard defines the first row and column
        pixels = pixels.swapaxes(0, 1)
    flips = {2: 1, 3: (0, 1), 4: 0, 6: 0, 7: (0, 1), 8: 1}.get(orientation, ())
    (exif := Image.Exif())[0x0112] = orientation
    content = encoded(Image.fromarray(np.flip(pixels, flips)), kind, exif=exif, quality=95)

    row, placed = decoded(content, (-1, 3, 320, 256), resize=resize)
    found = placed.parameters("x")
    rows, columns = np.nonzero(row[0] > 140)
    across = (np.array([columns.min(), columns.max() + 1]) - found["x.offset_x"]) / found[
        "x.scale_x"
    ]
    down = (np.array([rows.min(), rows.max() + 1]) - found["x.offset_y"]) / found["x.scale_y"]
    assert (found["x.width"], found["x.height"]) == (300, 200)
    assert [across[0], down[0], across[1], down[1]] == pytest.approx(box, abs=1)


@pytest.mark.parametrize(
    ("size", "scaled", "corner"),
    [((500, 375), (313, 235), (44, 6)), ((333, 500), (235, 352), (6, 64))],
)
def test_a_crop_is_that_of_resize_then_center_crop(size, scaled, corner):
    picture, config = noise(*size), {"resize": "crop", "crop_share": 0.95}
    row, _ = decoded(encoded(picture), (-1, 224, 224, 3), interpolation="bicubic", **config)
    expected = picture.resize(scaled, Image.BICUBIC).crop((*corner, *(x + 224 for x in corner)))
    assert np.array_equal(row, expected)


def test_a_panorama_keeps_its_centre():
    picture = noise(1000, 8)
    row, _ = decoded(encoded(picture), resize="crop")
    assert np.array_equal(row, np.asarray(picture)[:, 496:504])


@pytest.mark.parametrize("datatype", ["FP32", "FP16", "BF16"])
@pytest.mark.parametrize("shape", [(-1, 3, 8, 8), (8, 8, 3)])
def test_bars_and_levels_are_normalised_in_the_inputs_order(datatype, shape):
    picture, config = noise(8, 5), {"resize": "letterbox", "channels": "bgr", "fill": [1, 90, 250]}
    row, _ = decoded(encoded(picture), shape, datatype, **config, **NORMALISED)
    levels = np.full((8, 8, 3), [1, 90, 250])
    levels[1:6] = picture
    expected = (levels[..., ::-1] / 255 - NORMALISED["mean"]) / NORMALISED["std"]
    row = row.astype(float) if len(shape) == 3 else row.astype(float).transpose(1, 2, 0)
    assert row == pytest.approx(expected, abs={"FP32": 1e-6, "FP16": 1e-3, "BF16": 1e-2}[datatype])


@pytest.mark.parametrize(
    ("shape", "config"), [((-1, 1, 8, 8), {}), ((8, 8, 1), {}), ((-1, 8, 8), {"channels": "gray"})]
)
def test_grey(shape, config):
    row, _ = decoded(plain(size=(8, 4)), shape, resize="letterbox", **config)
    assert row.reshape(8, 8)[:, 0].tolist() == [114, 114, 84, 84, 84, 84, 114, 114]


def kinds_of_file():
    def new(mode, colour):
        return Image.new(mode, (16, 16), colour)

    red, cmyk, palette = new("RGB", RED), new("CMYK", (55, 215, 245, 0)), new("P", RED)
    deep = Image.fromarray(np.full((16, 16), 100 * 257, np.uint16))
    # Marked as YCCK, these levels are a luma with neutral chroma, and no black.
    ycck = bytearray(encoded(new("CMYK", (100, 127, 127, 0)), "JPEG"))
    ycck[ycck.index(b"Adobe") + 11] = 2
    deep_clear = b"tRNS", b"\x10\x20" * 3
    return {
        "2 bits, clear": (png_of(2, 0, b"\x55" * 2, (b"tRNS", b"\0\1")), WHITE),
        "4 bits, clear": (png_of(4, 0, b"\x55" * 4, (b"tRNS", b"\0\5")), WHITE),
        "48 bits, clear": (png_of(16, 2, b"\x10\x20" * 24, deep_clear), WHITE),
        "48 bits, not clear": (png_of(16, 2, b"\x20" * 48, deep_clear), (32,) * 3),
        "text": (grey_png((b"tEXt", b"transparency\0no"), (b"tEXt", b"bbox\0a")), (90,) * 3),
        "large profile": (grey_png((b"iCCP", b"a\0\0" + zlib.compress(bytes(2 << 20)))), (90,) * 3),
        "100 scans": (jpeg_of_scans(100), (90,) * 3),
        "scans in a comment": (jpeg_with(b"\xff\xfe\4\2" + b"\xff\xda\0\2" * 256), RED),
        "scans after the end": (plain(kind="JPEG") + b"\xff\xda\0\2" * 256, RED),
        "broken profile": (jpeg_with(b"\xff\xe2\0\x0eICC_PROFILE\0"), RED),
        "grey": (encoded(new("L", 90), "JPEG"), (90,) * 3),
        "one bit": (encoded(new("1", 1)), WHITE),
        "16 bits": (encoded(deep), (100,) * 3),
        "16 bits, clear": (encoded(deep, transparency=100 * 257), WHITE),
        "palette": (encoded(palette), RED),
        "palette, clear": (encoded(palette, transparency=0), WHITE),
        "palette, half clear": (encoded(palette, transparency=b"\x80"), (227, 147, 132)),
        "alpha": (encoded(new("RGBA", (*RED, 128))), (227, 147, 132)),
        "grey alpha": (encoded(new("LA", (0, 128))), (127,) * 3),
        "cmyk": (encoded(cmyk, "JPEG"), RED),
        "ycck": (bytes(ycck), (100,) * 3),
        "progressive": (encoded(red, "JPEG", progressive=True), RED),
        "mpo": (encoded(red, "MPO", save_all=True, append_images=[new("RGB", 0)]), RED),
        "animated": (encoded(red, save_all=True, append_images=[new("RGB", 0)]), RED),
        "webp": (encoded(red, "WEBP"), RED),
        "webp, lossless": (encoded(red, "WEBP", lossless=True), RED),
        "webp, alpha": (encoded(new("RGBA", (*RED, 128)), "WEBP"), (227, 147, 132)),
        "webp, animated": (
            encoded(red, "WEBP", save_all=True, quality=100, append_images=[new("RGB", 0)]),
            RED,
        ),
        "broken exif": (encoded(red, "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08\xff\xffjunk"), RED),
        "not exif": (encoded(red, exif=b"Exif\0\0junk"), RED),
    }


@pytest.mark.parametrize("kind", kinds_of_file())
def test_each_kind_of_file_gives_its_colour(kind):
    content, colour = kinds_of_file()[kind]
    assert np.abs(decoded(content)[0] - np.array(colour)).max() <= 2


@pytest.mark.parametrize(("padding_bytes", "width"), [(60_000, 4), (70_000, 8)])
def test_a_pngs_exif_is_read_only_up_to_a_jpegs_size(padding_bytes, width):
    (exif := Image.Exif())[0x0112] = 6
    content = encoded(noise(8, 4), exif=exif.tobytes() + bytes(padding_bytes))
    assert decoded(content)[1].width == width


def test_the_background_shows_through():
    clear = encoded(Image.new("RGBA", (8, 8)))
    assert (decoded(clear, background=list(RED))[0] == RED).all()


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
@pytest.mark.parametrize("size", [(1, 1), (1, 200_000), (200_000, 1)])
def test_extreme_proportions(resize, size):
    """Scaled whole for the crop, the thin ones would take 300 GB."""
    row, _ = decoded(plain(size=size), (-1, 640, 640, 3), resize=resize)
    assert np.abs(row[319, 319] - np.array(RED)).max() <= 1


def test_a_damaged_file_is_decoded_or_refused():
    random, target = np.random.default_rng(0), settled((-1, 8, 8, 3), max_pixels=10_000)
    refused = 0
    for content, _ in kinds_of_file().values():
        for _ in range(60):
            damaged = bytearray(content[: random.integers(9, len(content) * 3)])
            damaged[random.integers(3, len(damaged))] = random.integers(256)
            try:
                decoding.decode_into(np.empty((8, 8, 3), np.uint8), bytes(damaged), target, MEMORY)
            except InvalidRequestError:
                refused += 1
    assert refused > 100


def test_no_flipped_bit_changes_a_png_unnoticed():
    content = encoded(picture := noise(8, 8))
    for index in range(len(content)):
        flipped = content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]
        with suppress(InvalidRequestError):
            assert np.array_equal(decoded(flipped)[0], picture)
    with pytest.raises(InvalidRequestError, match="the checksum of IDAT is wrong"):
        decoded(content[:-16] + bytes(4) + content[-12:])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (png_of(8, 3, bytes(8)), "it has no palette"),
        (png_of(8, 3, bytes(8), (b"PLTE", bytes(3)), (b"tRNS", b"\x80" * 300)), "tRNS is too long"),
        (grey_png(*[(b"tEXt", b"")] * 100_000), "has too many chunks"),
        (jpeg_with(b"\xff\xc8\0\x0b\xff\xc0\0\7\x08\xff\xff\xff\xff"), "65535 x 65535 pixels"),
        (jpeg_of_scans(101), "has 101 scans, and a JPEG may have 100"),
        (jpeg_with(b"\xff\xfe\0\2" * 100_000), "has too many segments"),
        (jpeg_with((b"\xff\xdb\xfd\xea" + bytes(65_000)) * 9), "its tables are too long"),
    ],
    ids=range(7),
)
def test_a_file_that_is_costly_or_incomplete_is_refused(content, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        decoded(content)


@pytest.mark.parametrize(
    ("shape", "datatype", "config", "fault"),
    [
        ((-1, 3, 8, 8), "INT32", {}, "x: that input is INT32"),
        ((-1, 8), "FP32", {}, r"x: that input is FP32 \[-1, 8\]"),
        ((-1, 3, -1, -1), "FP32", {}, "x.size: is needed"),
        ((-1, 3, 8, 6), "FP32", {"size": [6, 8]}, "x.size: got the height 6 and the width 8"),
        ((-1, 3, 8, 3), "FP32", {}, "x.layout: .* Write nchw or nhwc"),
        ((-1, 3, 8, 8), "FP32", {"layout": "nhwc"}, "x.layout: rgb has 3 channels"),
        ((-1, 3, 8, 8), "FP32", {"channels": "grey"}, "x.channels: grey has 1 channel"),
        ((-1, 3, 8, 8), "FP32", {"mean": [1, 2]}, "x.mean: has 2 numbers"),
        ((-1, 3, 8, 8), "UINT8", {"scale": "1/255"}, "x.scale: the input is UINT8"),
        ((-1, 3, 8, 8), "FP16", {"scale": 1000}, "x: .* beyond FP16"),
    ],
)
def test_a_config_that_does_not_suit_the_input(shape, datatype, config, fault):
    with pytest.raises(ConfigError, match=f"^images.{fault}"):
        settled(shape, datatype, **config)


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ({"images": {"X": None}}, "images.X: the model has no such input. Did you mean 'x'?"),
        ({"images": {"x": {"size": "8x8"}}}, "images.x.size: got '8x8', expected [height, width]"),
        ({"images": {"x": {"crop_share": 0.9}}}, "images.x.crop_share: only `resize: crop`"),
        ({"images": {"x": {"fill": 256}}}, "images.x.fill: got 256"),
        (
            {"images": {"x": {"size": 32}}, "profiles": [{"dims": {"H": [1, 8, 16]}}]},
            "images.x.size: no profile takes the shape [-1, 3, 32, 32]",
        ),
        (
            {
                "images": {"x": {"size": 8, "mean": 0.5}},
                "options": {"fuse_preprocess": {"x": NORMALISED}},
            },
            "images.x.mean: differs from that of options.fuse_preprocess",
        ),
    ],
)
def test_check_names_the_key(tmp_path, capsys, config, fault):
    write_model(tmp_path, "m", echo("N,3,H,W"), config)
    assert not check(str(tmp_path), {}, os.environ, as_json=True)
    assert fault in json.loads(capsys.readouterr().out)["error"]


@pytest.mark.parametrize("kind", ["image/png", "IMAGE/JPEG; q=1"])
@pytest.mark.parametrize("model", ["m", "one", "bare", "triton", "versions/versions/1"])
def test_the_whole_body_is_judged_by_its_content(server, model, kind):
    assert colours(send_file(server, model, plain(size=(30, 20)), kind)) == [RED]


def test_the_size_is_that_of_the_version_and_of_tritons_dims(server):
    sizes = {"versions/versions/1": [4, 4], "versions": [8, 8], "triton": [4, 6]}
    for model, size in sizes.items():
        assert send_file(server, model, plain()).json()["outputs"][0]["shape"] == [1, 3, *size]
        assert server.http.get(f"/v2/models/{model}").json()["images"]["x"]["size"] == size


def test_the_input_still_takes_its_tensor(server):
    response = send(server, "m", tensor("x", "FP32", [1, 3, 8, 8], [1] * 192))
    assert colours(response) == [WHITE]
    assert "parameters" not in response.json()


def test_json_takes_base64_in_its_usual_forms(server):
    content = encoded(noise(8, 8))
    texts = [
        base64.encodebytes(content).decode(),
        base64.urlsafe_b64encode(content).decode().rstrip("="),
        f"data:image/png;base64,{base64.b64encode(content).decode()}",
    ]
    response = send(server, "boxed", as_text(*texts, shape=[3, 1]), explain=True)
    assert colours(response) == [noise(8, 8).getpixel((0, 0))] * 3
    assert {"x.2.width", "profile"} <= response.json()["parameters"].keys()


@pytest.mark.parametrize("transport", ["http", "grpc", "stream"])
def test_tritonclient_gets_rows_and_placements_in_order(server, transport):
    """Five rows, which the model takes two at a time."""
    files = np.array([plain((x, 0, 0), (16, 4 * x)) for x in range(1, 6)], object)
    module = tritonclient.http if transport == "http" else tritonclient.grpc
    address = (
        server.url.removeprefix("http://") if transport == "http" else server.addresses["grpc"]
    )
    inputs = [module.InferInput("x", [5], "BYTES").set_data_from_numpy(files)]
    with module.InferenceServerClient(address) as client:
        if transport == "stream":
            results = queue.SimpleQueue()
            client.start_stream(lambda result, error: results.put(error or result))
            client.async_stream_infer("boxed", inputs)
            result = results.get(timeout=30)
        else:
            result = client.infer("boxed", inputs)
    if transport == "http":
        found = result.get_response()["parameters"]
    else:
        pairs = result.get_response().parameters.items()
        found = {key: getattr(x, x.WhichOneof("parameter_choice")) for key, x in pairs}
    assert np.rint(result.as_numpy("y")[:, 0, 4, 4] * 255).tolist() == [1, 2, 3, 4, 5]
    assert [found[f"x.{index}.height"] for index in range(5)] == [4, 8, 12, 16, 20]
    assert [found[f"x.0.{key}"] for key in ("scale_x", "offset_x", "offset_y")] == [0.5, 0, 3]


def test_grpcs_typed_contents(server):
    request = tritonclient.grpc.service_pb2.ModelInferRequest(model_name="m")
    request.inputs.add(name="x", datatype="BYTES", shape=[1]).contents.bytes_contents.append(
        plain()
    )
    levels = np.frombuffer(server.stub.ModelInfer(request).raw_output_contents[0], np.float32)
    assert tuple(np.rint(levels[::64] * 255)) == RED


def test_other_inputs_come_beside_an_image(server):
    response = send(server, "beside", as_text(plain()), tensor("k", "FP32", [1, 1], [2]))
    assert (colours(response), response.json()["outputs"][1]["data"]) == ([RED], [-2])
    status, error = refusal(send_file(server, "beside", plain()))
    assert status == 400
    assert "the model takes 'x', 'k'" in error


def test_a_fused_input_is_normalised_once(server):
    content = encoded(noise(8, 8))
    fused, usual = (
        send_file(server, x, content).json()["outputs"] for x in ("fused", "normalised")
    )
    assert fused[0]["data"] == pytest.approx(usual[0]["data"], abs=1e-5)


@pytest.mark.parametrize("device", ["double"])
def test_a_prebuilt_plan(host, tmp_path):
    host.add("source", echo(), profiles=[{"dims": {"N": [1, 1, 2]}}])
    host.plans(cache_dir=tmp_path / "built")
    shutil.rmtree(host.folder / "source")
    (folder := host.folder / "m").mkdir()
    shutil.move(next((tmp_path / "built").rglob("model.plan")), folder)
    (folder / "config.yaml").write_text("images: {x: {channels: bgr}}")
    with listening(host.folder, tmp_path / "cache", device="cuda:0", load="on-demand") as server:
        assert colours(send_file(server, "m", plain())) == [RED[::-1]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is not a JPEG, PNG or WebP file, nor the base64 of one: it is empty"),
        (plain(kind="GIF"), "is not a JPEG, PNG or WebP file"),
        ("http://127.0.0.1/a.png", "is a URL, which is never fetched"),
        ("iVBORw0KGgoAAAA!", "is not valid base64"),
        (encoded(noise(64, 64), "JPEG")[:-500], "is a truncated or damaged JPEG file"),
        (encoded(noise(64, 64))[:-500], "is a truncated or damaged PNG file"),
        (plain()[:20], "is a truncated or damaged PNG file"),
        (png_header(60_000, 60_000), "has 60000 x 60000 pixels, which is over max_pixels"),
        (png_header(1, 2_000_000), "has 1 x 2000000 pixels, and a side may have"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named(server, content, cause):
    status, error = refusal(send(server, "m", as_text(plain(), content)))
    assert status == 400
    assert error.startswith(f"model 'm': input 'x': image 1 {cause}")


def test_a_jpeg_over_max_pixels_is_refused_from_its_header():
    with pytest.raises(InvalidRequestError, match="64 x 64 pixels, which is over max_pixels, 4095"):
        decoded(encoded(noise(64, 64), "JPEG")[:-500], max_pixels=4095)


@pytest.mark.parametrize("side", [8, 200])
@pytest.mark.parametrize(("model", "kind"), [("tensors", "image/png"), ("m", "text/plain")])
def test_an_unexpected_image_gets_the_remedy(server, model, kind, side):
    status, error = refusal(send_file(server, model, encoded(noise(side, side)), kind))
    assert status == 400
    assert "under `images`, and the request has the header Content-Type: image/png" in error


def test_a_form_and_bytes_for_a_plain_input_get_the_remedy(server):
    status, error = refusal(send_file(server, "m", b"--x\r\n" + plain(), "multipart/form-data"))
    assert (status, "is a form" in error, "--data-binary" in error) == (400, True, True)
    body = json.dumps({"inputs": [{"name": "x", "datatype": "BYTES", "shape": [1], "data": ["a"]}]})
    status, error = refusal(send_file(server, "tensors", body.encode(), "application/json"))
    assert (status, "list it under `images`" in error) == (400, True)


class Decoder:
    """One thread, which a test can hold. It counts the files that it starts."""

    def __init__(self, monkeypatch, thread):
        self.count, self.gate, self.thread = 0, threading.Event(), thread
        decode_into = decoding.decode_into

        def held(*arguments):
            self.count += 1
            assert self.gate.wait(30)
            return decode_into(*arguments)

        monkeypatch.setattr(decoding, "decode_into", held)
        monkeypatch.setattr(images, "_threads", lambda: (thread, 1))

    def finish(self):
        self.gate.set()
        self.thread.submit(int).result()
        return self.count


@pytest.fixture
def decoder(server, monkeypatch):
    for model in ("m", "triton", "beside"):
        send(server, model, tensor("z", "FP32", [1], [0]))  # which loads it
    with ThreadPoolExecutor(1) as thread:
        yield (decoder := Decoder(monkeypatch, thread))
        decoder.gate.set()


@pytest.mark.parametrize(
    ("model", "files", "status", "cause"),
    [
        ("large", as_text(*[plain()] * 10_000), 413, "10000 images would make 49152000000 bytes"),
        ("m", as_text(*[plain()] * 4097), 400, "4097 images, expected at most 4096"),
        ("m", as_text(plain(), plain(), shape=[1, 2]), 400, "expected [N] or [N, 1]"),
        ("m", as_text(), 400, "one or more"),
        ("one", as_text(plain(), plain()), 400, "takes exactly 1 image at once, and got 2"),
        ("triton", as_text(*[plain()] * 3), 400, "batch-size must be <= 2"),
        ("beside", as_text(plain()), 400, "input 'k' is missing"),
        ("m", as_text(plain(), png_header(9000, 9000)), 400, "image 1 has 9000 x 9000 pixels"),
        ("m", as_text(plain(), plain(kind="GIF")), 400, "image 1 is not a JPEG, PNG"),
    ],
    ids=range(9),
)
def test_what_cannot_run_is_not_decoded(server, decoder, model, files, status, cause):
    decoder.gate.set()
    response = send(server, model, files)
    assert (response.status_code, decoder.finish()) == (status, 0)
    assert cause in response.json()["error"]


def test_those_who_wait_for_a_busy_decoder_cost_it_nothing(server, decoder):
    def body(count):
        return json.dumps({"inputs": [as_text(*[plain()] * count)]}).encode()

    with Wire(server) as first:
        first.send(post(body(3), model=b"large"))
        until(lambda: decoder.count)
        assert server.http.get("/v2/health/live").status_code == 200
        status, error = refusal(send_file(server, "large", plain()))
        assert (status, "the server is full" in error) == (503, True)
        status, error = refusal(send(server, "m", as_text(plain()), timeout=1000))
        assert (status, "timeout expired" in error) == (503, True)
        with Wire(server) as second:
            second.send(post(body(1), model=b"m"))
            until(lambda: len(server.intake.replies) == 2)
    until(lambda: not server.intake.call_count)
    assert decoder.finish() == 1


def test_a_queue_that_fills_meanwhile_ends_the_decoding(server, decoder, monkeypatch):
    with Wire(server) as wire:
        wire.send(post(json.dumps({"inputs": [as_text(plain(), plain())]}).encode(), model=b"m"))
        until(lambda: decoder.count)
        queue = server.repository.servables["m"].loaded(None).queue
        monkeypatch.setattr(queue, "taken_places", 1)
        decoder.gate.set()
        assert wire.refusal() == (503, "model 'm': Exceeds maximum queue size of 1 requests")
    assert decoder.finish() == 1


def test_a_queue_with_no_room_for_the_tensors_costs_no_decoding(server, decoder, monkeypatch):
    decoder.gate.set()
    queue = server.repository.servables["beside"].loaded(None).queue
    monkeypatch.setattr(queue, "taken_places", 1)
    response = send(server, "beside", as_text(plain()), tensor("k", "FP32", [1, 1], [2]))
    assert refusal(response) == (503, "model 'beside': Exceeds maximum queue size of 512 bytes")
    assert decoder.finish() == 0


def infer_command(server, model, path, *flags):
    arguments = _parse(["infer", model, f"x=@{path}", "--url", server.url, *flags])
    assert arguments.run(arguments, {}) == 0


@pytest.mark.parametrize("encoding", ["binary", "json"])
def test_infer_sends_a_photo(server, tmp_path, capsys, encoding):
    (photo := tmp_path / "photo.jpg").write_bytes(plain(size=(30, 20), kind="JPEG"))
    infer_command(server, "beside", photo, "--encoding", encoding)
    printed = capsys.readouterr().out
    assert "Made up: k [1, 1]" in printed
    assert "x.0.width: 30" in printed


def test_infer_prints_a_short_curl_line_and_refuses_the_wrong_file(server, tmp_path, capsys):
    (photo := tmp_path / "photo.png").write_bytes(plain())
    infer_command(server, "m", photo, "--curl")
    assert f"-H 'Content-Type: image/png' --data-binary @{photo}" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="takes only tensors"):
        infer_command(server, "tensors", photo)
    with pytest.raises(ConfigError, match="is not a JPEG, a PNG, a WebP or an"):
        infer_command(server, "m", __file__)
