"""Presets: named defaults, under everything that the user writes."""

from typing import Literal

from trtserve.config.device import DeviceSettings
from trtserve.config.fields import Settings
from trtserve.config.options import EngineOptions
from trtserve.spec.profiles import Strategy

PresetName = Literal["default", "high_performance", "memory_optimized", "debug"]
LogLevel = Literal["debug", "info", "warning", "error"]


class Preset(Settings):
    """Defaults for some of the server's settings.

    None changes precision, which would change answers.
    """

    strategy: Strategy = Strategy.USER_MANAGED
    log_level: LogLevel = "info"
    device: DeviceSettings = DeviceSettings()
    options: EngineOptions = EngineOptions()


PRESETS: dict[PresetName, Preset] = {
    "default": Preset(),
    "high_performance": Preset(
        strategy=Strategy.STATIC,
        device=DeviceSettings(batch_size=64, stream_count=8, optimization_level="performance"),
        options=EngineOptions(comp_node_seq_record_level=1),
    ),
    "memory_optimized": Preset(
        device=DeviceSettings.model_validate(
            {"batch_size": 16, "stream_count": 1, "pool_idle_timeout": "1s"}
        )
    ),
    "debug": Preset(
        strategy=Strategy.STATIC,
        log_level="debug",
        device=DeviceSettings(
            batch_size=1,
            stream_count=1,
            optimization_level="debug",
            enable_express_stream=False,
            enable_intra_op_threads=False,
            enable_async_execution=False,
            enable_mixed_precision=False,
        ),
    ),
}
