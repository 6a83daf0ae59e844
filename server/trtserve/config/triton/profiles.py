"""Reads the profiles that a Triton config gives ONNX Runtime's TensorRT provider.

Each of three parameters is a list such as `ids:1x8,mask:1x8`. An input that is listed again starts
its next profile.
"""

import re
from collections.abc import Mapping

# By the point of a range that each gives.
PARAMETERS = {point: f"trt_profile_{point}_shapes" for point in ("min", "opt", "max")}

_Sizes = list[int]


def read_profiles(parameters: Mapping[str, str]) -> list[dict[str, dict[str, _Sizes]]]:
    """Returns them as `gpu_profiles` has them. Raises ValueError if the three don't agree."""
    lists = {point: _read_list(key, parameters.get(key, "")) for point, key in PARAMETERS.items()}
    names = dict.fromkeys(name for each in lists.values() for name in each)
    count = max((len(shapes) for each in lists.values() for shapes in each.values()), default=0)
    for point, each in lists.items():
        for name in names:
            if (own := len(each.get(name, ()))) != count:
                raise ValueError(
                    f"{PARAMETERS[point]}: got {own} shapes for '{name}', expected {count}. The "
                    "min, opt and max lists must each have every input, once for each profile"
                )
    return [
        {name: {point: each[name][index] for point, each in lists.items()} for name in names}
        for index in range(count)
    ]


def _read_list(key: str, text: str) -> dict[str, list[_Sizes]]:
    shapes: dict[str, list[_Sizes]] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        name, _, sizes = entry.rpartition(":")  # TensorFlow's names have colons
        numbers = sizes.lower().split("x")
        if not name or not all(re.fullmatch(r"\s*-?[0-9]{1,19}\s*", each) for each in numbers):
            raise ValueError(
                f"{key}: got {entry[:120]!r}, expected a form such as input:1x3x224x224"
            )
        shapes.setdefault(name.strip().strip("'"), []).append(list(map(int, numbers)))
    return shapes
