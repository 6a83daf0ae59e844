"""What `trtserve build` builds for: the device that `serve` would take, and any absent GPU."""

import logging

from trtserve.backends.selection import builder_for_absent_gpus
from trtserve.cli.build import build
from trtserve.config.server import ServerConfig
from trtserve.errors import TrtserveError
from trtserve.repository.discovery.catalog import Found

logger = logging.getLogger(__name__)


def build_for_each_target(models: Found, config: ServerConfig, *, is_forced: bool) -> int:
    """Returns the exit status, which is that of the device that `serve` would take here.

    With TensorRT-RTX and no GPU, `auto` can't tell where the cache will be used. So it builds for
    the CPU, and then for GPUs too.
    """
    status = build(models, config, is_forced=is_forced)
    others: Found = {
        name: found
        for name, found in models.items()
        if isinstance(found, list) and any(each.config.device != "cpu" for each in found)
    }
    if not others or (for_gpus := builder_for_absent_gpus(config)) is None:
        return status
    logger.info(
        "device auto: tensorrt-rtx needs no GPU to build, so plans for GPUs elsewhere are built "
        "too. For only one of the two, add --device cpu or --backend tensorrt-rtx"
    )
    try:
        has_failed = build(others, for_gpus, is_forced=is_forced) != 0
    except TrtserveError as error:
        logger.error("%s", error)
        has_failed = True
    if has_failed:
        logger.warning(
            "not every plan for GPUs was built, which doesn't matter on the CPU. With "
            "--backend tensorrt-rtx that is a failure, and with --device cpu none is tried"
        )
    return status
