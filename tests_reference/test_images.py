"""ResNet-18 from a JPEG, against timm with its own preprocessing.

The photographs come with scikit-image, whose `skimage.data` documents them: Chelsea the cat by
Stefan van der Walt (CC0), a coffee cup by Rachel Michetti (CC0), Eileen Collins by NASA, a launch
by SpaceX (both public domain), and the grey cameraman by Lav Varshney (CC0).
"""

import io

import numpy as np
import pytest
import skimage.data
import timm
import torch
import tritonclient.grpc as triton
from PIL import ExifTags, Image, ImageOps

PHOTOGRAPHS = ["chelsea", "coffee", "astronaut", "rocket", "camera"]
# What undoes each EXIF orientation, so that the picture is stored turned and shown upright.
TURNS = {
    "exif-3": (3, Image.Transpose.ROTATE_180),
    "exif-6": (6, Image.Transpose.ROTATE_90),
    "exif-8": (8, Image.Transpose.ROTATE_270),
}
FORMS = ["landscape", "portrait", "large", "small", *TURNS]


def make_jpeg(name, form):
    picture = Image.fromarray(getattr(skimage.data, name)())
    width, height = picture.size
    exif = Image.Exif()
    if form == "portrait":
        margin = (width - height * 2 // 3) // 2
        picture = picture.crop((margin, 0, width - margin, height))
    else:
        picture = picture.crop((0, 0, width, min(height, width * 3 // 4)))
    if form == "large":
        picture = ImageOps.scale(picture, 6)
    elif form == "small":
        picture = ImageOps.scale(picture, 0.3)
    elif form in TURNS:
        exif[ExifTags.Base.Orientation], turn = TURNS[form]
        picture = picture.transpose(turn)
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90, exif=exif)
    return file.getvalue()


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
    files = triton.InferInput("x", [len(jpegs)], "BYTES")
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
