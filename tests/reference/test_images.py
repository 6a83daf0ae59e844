"""Models and their preprocessing from a JPEG, against timm and transformers."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
import tritonclient.grpc as triton
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from tests.support import harness
from tests.support.photographs import FORMS, PHOTOGRAPHS, make_jpeg

PREPROCESSOR = "preprocessor_config.json"
RESNET_50 = "microsoft/resnet-50"
HUB_MODELS = ["timm/resnet18.a1_in1k", RESNET_50, "google/vit-base-patch16-224"]
HUB_MODELS += ["facebook/dinov2-small", "facebook/detr-resnet-50"]
CLASSES = (
    "Beit Bit Blip ChineseCLIP CLIP ConditionalDetr ConvNext DeformableDetr DeiT Detr DINOv3ViT "
    "DPT EfficientNet GroundingDino Levit MobileNetV1 MobileNetV2 MobileViT OwlViT PoolFormer Pvt "
    "RTDetr Sam Segformer Siglip ViT Yolos"
)
# Each class with nothing but its defaults, and then the other forms that a file can take.
PROCESSORS = {name: {} for name in CLASSES.split()} | {
    "Beit-crop": {"size": 256, "do_center_crop": True, "resample": 1},
    "CLIP-square": {"use_square_size": True, "size": 300, "crop_size": [200, 211]},
    "Detr-old": {"size": 300, "max_size": 420},
    "Detr-within": {"size": {"max_height": 300, "max_width": 333}, "pad_size": [300, 340]},
    "DPT-multiple": {"size": 518, "keep_aspect_ratio": True, "ensure_multiple_of": 14},
    "EfficientNet-offset": {"rescale_offset": True, "rescale_factor": 1 / 127.5, "resample": 0},
    "PoolFormer-oblong": {"size": {"height": 200, "width": 260}, "crop_size": 190},
    "Segformer-crop": {"size": 128, "do_center_crop": True, "crop_size": 64},
    "ViT-raw": {"do_resize": False, "do_normalize": False, "rescale_factor": 0.01},
    "ViT-shorter": {"size": {"shortest_edge": 100}, "image_mean": 0.4, "image_std": 0.3},
}
# Their crop is larger than the picture, and the two backends put an odd pixel on different sides.
PADDED_CROPS = {"MobileViT"}
TIMM_MODES = {
    f"timm-{mode}-{width}": {"input_size": [3, 160, width], "crop_mode": mode, "crop_pct": 0.9}
    for mode in ("center", "squash", "border")
    for width in (160, 200)
}
ECHO = (
    "g (float[N,3,H,W] pixel_values) => (float[N,3,H,W] pixels) {pixels = Identity(pixel_values)}"
)
MASKED = """g (float[N,3,H,W] pixel_values, int64[N,H,W] pixel_mask)
    => (float[N,3,H,W] pixels, int64[N,H,W] mask) {
    pixels = Identity(pixel_values)
    mask = Identity(pixel_mask)
}"""


@pytest.fixture(scope="module")
def timm_logits():
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    @torch.inference_mode()
    def logits(jpeg):
        # timm leaves EXIF to its caller.
        picture = ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg))).convert("RGB")
        return model(transform(picture)[None])[0].numpy()

    return logits


def as_body(server, jpeg):
    answer = server.http.post(
        "/v2/models/resnet18/infer", content=jpeg, headers={"Content-Type": "image/jpeg"}
    )
    (output,) = answer.raise_for_status().json()["outputs"]
    return np.reshape(output["data"], output["shape"])


def over_grpc(server, *jpegs, outputs=None):
    files = triton.InferInput("pixel_values", [len(jpegs)], "BYTES")
    files.set_data_from_numpy(np.array(jpegs, object))
    with server.grpc_client() as client:
        return client.infer("resnet18", [files], outputs=outputs).as_numpy("logits")


def top_five(logits):
    return np.argsort(-logits)[:5].tolist()


@pytest.mark.parametrize("send", [as_body, over_grpc])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", PHOTOGRAPHS)
def test_a_jpeg_gets_timms_top_five(server, timm_logits, note_worst, name, form, send):
    jpeg = make_jpeg(name, form)
    (got,), expected = send(server, jpeg), timm_logits(jpeg)
    error = np.abs(got - expected).max()
    note_worst("resnet18: difference in a logit", error)
    assert top_five(got) == top_five(expected)
    assert error < 1e-3  # the top five often outlast a wrong filter, or a crop that is a pixel out


def test_so_does_each_of_several_sizes_in_one_request(server, timm_logits):
    jpegs = [make_jpeg(name, form) for name, form in zip(PHOTOGRAPHS, FORMS, strict=False)]
    expected = [top_five(timm_logits(jpeg)) for jpeg in jpegs]
    assert [top_five(row) for row in over_grpc(server, *jpegs)] == expected


def test_the_exported_labels_name_the_cat(server):
    best = triton.InferRequestedOutput("logits", class_count=1)
    answer = over_grpc(server, make_jpeg("chelsea", "landscape"), outputs=[best])
    assert b" cat" in answer.item()


# A model's own files, against transformers and timm


@pytest.fixture(scope="module")
def own_files(pytestconfig, tmp_path_factory):
    """A server whose models have only `images: {pixel_values: }` and their library's files.

    ResNet-50 is the real model. The others give back their tensor.
    """
    folder = tmp_path_factory.mktemp("own-files")
    config = {"images": {"pixel_values": None}}
    for name, files in saved_files().items():
        harness.write_model(folder, name, MASKED if name == "detr-resnet-50" else ECHO, config)
        for file, content in files.items():
            (folder / name / file).write_text(content)
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET_50).eval()
    torch.onnx.export(
        model,
        (torch.zeros(1, 3, 224, 224),),
        harness.write_model(folder, "classifier", ECHO, config),
        input_names=["pixel_values"],
        output_names=["logits"],
        external_data=False,
    )
    shutil.copy(folder / "resnet-50" / PREPROCESSOR, folder / "classifier")
    settings = ["--device", "cpu", "--load", "on-demand", "--max-request-size", "256MiB"]
    settings += ["--cache-dir", tmp_path_factory.mktemp("cache")]
    command = [str(pytestconfig.getoption("--server-python")), "-m", "trtserve"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "TRTSERVE", command)
        with harness.serving(folder, *settings) as server:
            server.folder = folder
            yield server


def saved_files():
    """Returns each model's JSON files, by their names."""
    models = {}
    for repo in HUB_MODELS:
        names = ["config.json"] if repo.startswith("timm/") else ["config.json", PREPROCESSOR]
        paths = {name: Path(hf_hub_download(repo, name)) for name in names}
        models[repo.split("/")[1]] = {name: path.read_text() for name, path in paths.items()}
    for name, settings in PROCESSORS.items():
        kind = {"image_processor_type": f"{name.split('-')[0]}ImageProcessor"}
        models[name] = {PREPROCESSOR: json.dumps(kind | settings)}
    for name, settings in TIMM_MODES.items():
        models[name] = {"config.json": json.dumps({"pretrained_cfg": settings})}
    return models


def upright(jpeg):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg))).convert("RGB")


def some_jpegs():
    return [make_jpeg(name, form) for name, form in zip(PHOTOGRAPHS * 2, FORMS, strict=False)]


def served(server, model, *jpegs):
    return server.infer(model, {"pixel_values": np.array(jpegs, object)})[0]


@pytest.mark.parametrize("name", [x.split("/")[1] for x in HUB_MODELS[1:]] + [*PROCESSORS])
def test_pixels_are_those_of_transformers(own_files, note_worst, name):
    """Its two backends differ by their filters' rounding. The one on Pillow is the older."""
    label = "each processor's class" if name in PROCESSORS else name
    for backend in ("pil", "torchvision"):
        processor = transformers.AutoImageProcessor.from_pretrained(
            own_files.folder / name, backend=backend
        )
        for jpeg in some_jpegs():
            expected = processor(upright(jpeg), return_tensors="pt")["pixel_values"].numpy()
            got = served(own_files, name, jpeg)["pixels"]
            assert got.shape == expected.shape
            error = np.abs(got - expected)
            if processor.backend == "pil":
                note_worst(f"{label}: difference in a value, on Pillow", error.max())
                assert error.max() < 1e-5
            elif name not in PADDED_CROPS:
                note_worst(f"{label}: difference in a value, on torchvision", error.max())
                assert error.mean() < 0.01


def test_detr_pads_a_request_and_masks_it_as_transformers_does(own_files):
    folder, jpegs = own_files.folder / "detr-resnet-50", some_jpegs()[:2]
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    expected = processor([upright(each) for each in jpegs], return_tensors="np")
    got = served(own_files, "detr-resnet-50", *jpegs)
    assert np.abs(got["pixels"] - expected["pixel_values"]).max() < 1e-5
    assert np.array_equal(got["mask"], expected["pixel_mask"])
    assert not got["mask"].all()


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", *TIMM_MODES])
def test_pixels_are_those_of_timm(own_files, note_worst, name):
    settings = json.loads((own_files.folder / name / "config.json").read_text())["pretrained_cfg"]
    transform = timm.data.create_transform(**timm.data.resolve_data_config(settings))
    for jpeg in some_jpegs():
        got = served(own_files, name, jpeg)["pixels"][0]
        error = np.abs(got - transform(upright(jpeg)).numpy()).max()
        note_worst("timm's pretrained_cfg: difference in a value", error)
        assert error < 1e-5


def test_resnet_50_gets_the_classes_of_transformers(own_files, note_worst):
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET_50).eval()
    for backend in ("pil", "torchvision"):
        processor = transformers.AutoImageProcessor.from_pretrained(RESNET_50, backend=backend)
        for jpeg in some_jpegs():
            with torch.inference_mode():
                expected = model(**processor(upright(jpeg), return_tensors="pt")).logits[0]
            got = torch.tensor(served(own_files, "classifier", jpeg)["logits"][0])
            error = (got.softmax(0) - expected.softmax(0)).abs().max().item()
            note_worst(f"resnet-50: difference in a probability, on {backend}", error)
            assert got.argmax() == expected.argmax()
            assert error < 1e-4 or backend == "torchvision"
