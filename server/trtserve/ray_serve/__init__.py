"""A fleet on Ray Serve, which sends each request to the replica that holds its model.

A request takes one hop. `front` reads it inside Ray's proxy, where `router` has put it, and calls
the replica that `placement` chooses. That has a whole server in its own process, `embedded`.
Only `application`, `router` and `replica` import Ray.

Ray's model multiplexing isn't used, since it evicts by count and keeps every name that it is sent.
Nor is its direct ingress, which can place by model only behind an HAProxy on every interface, and
by a call to one more deployment for each request.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application


def build(args: dict[str, Any]) -> "Application":
    """Builds the Ray Serve application. docs/operations/ray.md has its arguments."""
    try:
        import_module("ray.serve")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. A fleet needs Ray Serve: in a clone, run `pip install '.[ray]'`"
        ) from None
    from trtserve.ray_serve.application import build_application

    return build_application(args)
