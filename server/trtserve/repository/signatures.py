"""What a load has changed of a model's inputs and outputs, as its callers will meet it."""

from collections.abc import Iterator, Mapping

from trtserve.spec.views import TensorView, View

# By version: a description of each tensor, by its role and name.
Signatures = Mapping[str, Mapping[str, str]]


def signature_of(view: View) -> dict[str, str]:
    sides = {"input": view.listed_inputs, "output": list(view.outputs.values())}
    return {f"{role} '{x.spec.name}'": _describe(x) for role, own in sides.items() for x in own}


def changes_between(old: Signatures, new: Signatures) -> list[str]:
    """Compares the versions that both have, and the highest, to which other requests go."""
    if not (old and new):
        return []
    pairs = {each: each for each in new if each in old}
    pairs[max(new, key=int)] = max(old, key=int)
    changes = []
    for version, former in pairs.items():
        if found := "; ".join(_differences(old[former], new[version])):
            before = "its earlier copy" if former == version else f"version {former}"
            changes.append(f"version {version} differs from {before}: {found}")
    return changes


def _differences(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for tensor, was in old.items():
        if tensor not in new:
            yield f"{tensor} is gone"
        elif new[tensor] != was:
            yield f"{tensor} was {was}, and is now {new[tensor]}"
    yield from (f"{tensor} is new, {now}" for tensor, now in new.items() if tensor not in old)


def _describe(tensor: TensorView) -> str:
    spec = tensor.spec
    shape = "of any shape" if spec.axes is None else spec.wire_shape
    return f"{'optional ' * spec.optional}{spec.datatype} {shape}"
