"""Gets a pretrained model ready to compile: it fetches its weights and has them exported."""

import glob
import posixpath
from dataclasses import replace
from pathlib import Path

from trtserve import cancellation
from trtserve.backends.contract import ModelFile
from trtserve.backends.hashed_files import HashedFiles, stamps
from trtserve.compiler.compile import Runtime
from trtserve.compiler.export.cached import Export, Job, export
from trtserve.config.document import refuse_lfs_pointer
from trtserve.config.tensors import InputConfig
from trtserve.errors import ConfigError, TrtserveError
from trtserve.repository.discovery.hub import HubFile
from trtserve.repository.discovery.model_files import inside, path_if_here
from trtserve.repository.discovery.sources import ModelSource, Pretrained
from trtserve.repository.text.settings import settle_text

_HEAD_BYTES = 256  # enough to tell a pointer of Git LFS


def export_of(source: ModelSource, runtime: Runtime) -> Export | None:
    """Returns a pretrained model's export, from the cache if it is there. None if it needs none.

    The source must have its preprocessing.
    """
    if not ((pretrained := source.pretrained) and pretrained.export_files):
        return None
    root = pretrained.root
    with source.locating_faults():
        job = _job(source, pretrained)
    try:
        if isinstance(root, HubFile):
            identity = f"{root.repo_id} {root.commit} {pretrained.folder} {pretrained.export_files}"
            return export(
                job, identity, lambda to: _link(pretrained, to), runtime.cache, runtime.server
            )
        hashed = _hashed(pretrained)
        identity = repr([(path.name, digest) for path, digest in hashed.digests.items()])
        return export(job, identity, lambda to: _copy(hashed, to), runtime.cache, runtime.server)
    except TrtserveError as error:
        raise (error if str(root) in str(error) else error.within(str(root))) from None


def export_paths(pretrained: Pretrained) -> list[Path]:
    """Lists where the files of its export lie on this machine, or will once they are fetched."""
    folder = inside(pretrained.root, pretrained.folder)
    return list(filter(None, (path_if_here(inside(folder, x)) for x in pretrained.export_files)))


def fitted_to_graph(source: ModelSource, file: ModelFile) -> ModelSource:
    """Fits a picture classifier's config to its graph's input, whatever that is called.

    Exporters leave the height and the width open, and TensorRT would need ranges for them.
    """
    config, inputs = source.config, file.signature.required_inputs
    if not (source.pretrained and len(config.images) == len(inputs) == 1):
        return source
    (image,), (spec,) = config.images.values(), inputs
    size = image.size or (image.own and image.own.framing.size)
    is_open = spec.wire_shape in ([-1, 3, -1, -1], [-1, -1, -1, -1])
    is_told = config.inputs or config.profiles or image.layout or source.pretrained.keeps_shapes
    if is_open and not image.layout:
        image = image.model_copy(update={"layout": "nchw"})  # as transformers and timm have it
    update: dict[str, object] = {"images": {spec.name: image}}
    if size and is_open and not is_told:
        channel_count = 1 if image.channels == "grey" else 3
        update["inputs"] = {spec.name: InputConfig(dims=(channel_count, *size))}
    return replace(source, config=config.model_copy(update=update))


def _job(source: ModelSource, pretrained: Pretrained) -> Job:
    job = Job(str(pretrained.root), pretrained.task, pretrained.exports_graph)
    if source.config.text:
        length = settle_text(source).files.max_length()  # which refuses what it can, first
        return job._replace(max_length=length.value if length else None)
    name, image = next(iter(source.config.images.items()))
    if image.own is None and not (image.mean and image.std):
        text = "the model has no preprocessor_config.json, so give its `size`, `mean` and `std`"
        raise ConfigError.at((("images", name), text))
    if not (size := image.size or (image.own and image.own.framing.size)):
        text = "is needed for an export: the model's files don't give its pictures one size"
        raise ConfigError.at((("images", name, "size"), text))
    return job._replace(picture_size=size)


def _link(pretrained: Pretrained, folder: Path) -> None:
    assert isinstance(pretrained.root, HubFile)
    cancellation.begin_step("downloading it")
    paths = [posixpath.normpath(f"{pretrained.folder}/{x}") for x in pretrained.export_files]
    snapshot = pretrained.root.fetch_matching(list(map(glob.escape, paths)))
    for path in paths:
        (folder / posixpath.basename(path)).symlink_to(snapshot.folder / path)


def _hashed(pretrained: Pretrained) -> HashedFiles:
    paths = pretrained.local_paths
    try:
        hashed = HashedFiles.of(paths, stamps(paths))
        for path in paths:
            with path.open("rb") as file:
                refuse_lfs_pointer(file.read(_HEAD_BYTES), path)
    except OSError as error:
        raise ConfigError(f"{error.filename}: can't be read: {error.strerror}") from None
    return hashed


def _copy(hashed: HashedFiles, folder: Path) -> None:
    for path in hashed.digests:
        hashed.copy(path, folder / path.name)
