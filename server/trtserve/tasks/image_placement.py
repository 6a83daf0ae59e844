"""Where a picture goes in its tensor. The rounding is that of the libraries that train models."""

import math
from typing import NamedTuple

from trtserve.views import ImageInput


class Placement(NamedTuple):
    width: int  # of the upright picture
    height: int
    scaled_width: int
    scaled_height: int
    left: int  # of the scaled picture, in the tensor. Negative where it is cropped.
    top: int

    def parameters(self, prefix: str) -> dict[str, int | float]:
        """A point of the picture is at `point * scale + offset` in the tensor."""
        return {
            f"{prefix}.width": self.width,
            f"{prefix}.height": self.height,
            f"{prefix}.scale_x": self.scaled_width / self.width,
            f"{prefix}.scale_y": self.scaled_height / self.height,
            f"{prefix}.offset_x": self.left,
            f"{prefix}.offset_y": self.top,
        }


def place(width: int, height: int, target: ImageInput) -> Placement:
    if target.resize == "stretch":
        return Placement(width, height, target.width, target.height, 0, 0)
    if target.resize == "letterbox":  # as Ultralytics: an odd pixel of bar goes right, or below
        ratio = min(target.width / width, target.height / height)
        across, down = max(round(width * ratio), 1), max(round(height * ratio), 1)
        left, top = (target.width - across) // 2, (target.height - down) // 2
    else:  # as torchvision's CenterCrop
        across, down = _covering(width, height, target)
        left, top = -round((across - target.width) / 2), -round((down - target.height) / 2)
    return Placement(width, height, across, down, left, top)


def _covering(width: int, height: int, target: ImageInput) -> tuple[int, int]:
    """As timm: torchvision's Resize for a square, which rounds down, and its own for the rest."""
    across, down = (math.floor(side / target.crop_share) for side in (target.width, target.height))
    if across == down:
        shorter = min(width, height)
        return across * width // shorter, down * height // shorter
    ratio = min(width / across, height / down)
    return round(width / ratio), round(height / ratio)
