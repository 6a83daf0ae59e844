"""An inference server that schedules device memory.

The public interface is the `trtserve` command and its HTTP routes; the modules are internal,
apart from `ray_serve.build`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    __version__: str
else:

    def __getattr__(name: str) -> str:
        """Looks the version up late: that would be a third of a compiling child's time."""
        if name != "__version__":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib.metadata import version

        globals()[name] = found = version("trtserve")
        return found
