"""Real photographs as JPEG files, for the reference tests.

They come with scikit-image, whose `skimage.data` documents them: Chelsea the cat by Stefan van der
Walt (CC0), a coffee cup by Rachel Michetti (CC0), Eileen Collins by NASA, a launch by SpaceX (both
public domain), and the grey cameraman by Lav Varshney (CC0).
"""

import io

import skimage.data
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
