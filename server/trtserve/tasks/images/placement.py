"""Places a picture in its tensor, with the rounding of the libraries that train models."""

from typing import NamedTuple

from trtserve.errors import InvalidRequestError
from trtserve.spec.views import Framing, ImageInput


class Placement(NamedTuple):
    width: int  # of the upright picture
    height: int
    scaled_width: int
    scaled_height: int
    left: int  # of the scaled picture, in the tensor. Negative where it is cropped.
    top: int

    def parameters(self, prefix: str) -> dict[str, int | float]:
        """Returns the response parameters that describe it.

        A point of the picture is at `point * scale + offset` in the tensor.
        """
        return {
            f"{prefix}.width": self.width,
            f"{prefix}.height": self.height,
            f"{prefix}.scale_x": self.scaled_width / self.width,
            f"{prefix}.scale_y": self.scaled_height / self.height,
            f"{prefix}.offset_x": self.left,
            f"{prefix}.offset_y": self.top,
        }


def place(width: int, height: int, target: ImageInput) -> Placement:
    """Scales an upright picture's size, and anchors it in the tensor."""
    framing = target.framing
    across, down = scaled_size(width, height, framing)
    if framing.size is None or framing.anchor == "corner":
        if across > target.width or down > target.height:
            raise InvalidRequestError(
                f"is resized to {across} x {down} pixels, and the model's files pad it to only "
                f"{target.width} x {target.height}"
            )
        return Placement(width, height, across, down, 0, 0)
    left, top = _offset(across, target.width, framing), _offset(down, target.height, framing)
    return Placement(width, height, across, down, left, top)


def scaled_size(width: int, height: int, framing: Framing) -> tuple[int, int]:
    """Returns the width and height that a picture is resized to, before any crop or padding."""
    across, down = _by_rule(width, height, framing)
    return max(across, framing.multiple), max(down, framing.multiple)


def _by_rule(width: int, height: int, framing: Framing) -> tuple[int, int]:
    rule, (down, across) = framing.rule, framing.to
    if rule == "none":
        return width, height
    if rule == "stretch":
        return across, down
    if rule == "bounded":
        return _bounded(width, height, framing)
    if rule == "cover" and across == down:  # as torchvision's Resize, which rounds down
        shorter = min(width, height)
        return across * width // shorter, down * height // shorter
    if rule == "cover":  # as timm
        ratio = min(width / across, height / down)
        return round(width / ratio), round(height / ratio)
    if rule == "nearest":  # as DPT
        ratio, step = min(down / height, across / width, key=lambda x: abs(1 - x)), framing.multiple
        return round(ratio * width / step) * step, round(ratio * height / step) * step
    ratio = min(across / width, down / height)
    if rule == "fit":  # as Ultralytics
        return round(width * ratio), round(height * ratio)
    half = 0.5 if rule == "fit_up" else 0
    return int(width * ratio + half), int(height * ratio + half)


def _bounded(width: int, height: int, framing: Framing) -> tuple[int, int]:
    """Rounds as DETR's processor does, or with a multiple, as YOLOS's."""
    shorter, longer = sorted((width, height))
    exact: float = framing.to[0]
    if longer / shorter * exact > framing.to[1]:
        exact = framing.to[1] * shorter / longer
    is_kept = shorter == round(exact) and (framing.multiple == 1 or height <= width)
    if not is_kept:
        shorter, longer = round(exact), int(exact * longer / shorter)
    shorter, longer = (side - side % framing.multiple for side in (shorter, longer))
    return (shorter, longer) if width < height else (longer, shorter)


def _offset(scaled: int, side: int, framing: Framing) -> int:
    if framing.anchor == "centre_down":
        return -((scaled - side) // 2)
    # As torchvision's CenterCrop. An odd pixel of padding goes right, or below.
    return -round((scaled - side) / 2) if scaled > side else (side - scaled) // 2
