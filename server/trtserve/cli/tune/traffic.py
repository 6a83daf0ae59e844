"""Where `tune` gets a model's shapes: a running server, a samples file, or nowhere."""

from pathlib import Path
from urllib.parse import quote

from pydantic import TypeAdapter, ValidationError

from trtserve.cli.endpoint import Endpoint, error_text
from trtserve.errors import ConfigError, TrtserveError
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.tuning import NotTunedError, Traffic
from trtserve.spec.traffic import ShapeCount
from trtserve.tuner.prober import Prober
from trtserve.tuner.subject import in_model_shapes, sample_counts

_ANSWER = TypeAdapter(dict[str, list[ShapeCount]])
_WITHOUT_URL = "or leave out --url to tune from --samples FILE or by probing"


def served_budget(endpoint: Endpoint) -> int | None:
    """Returns the budget of a server's first device. It raises if the server can't be reached."""
    endpoint.read("/v2")
    try:
        return int(endpoint.read_if_there("/v2/memory")["devices"][0]["budget_bytes"])
    except (LookupError, TypeError, ValueError):
        return None


def read_traffic(
    endpoint: Endpoint | None, samples: Path | None, source: ModelSource, prober: Prober
) -> Traffic:
    """Joins all that is given. With neither, the config's own samples are the traffic."""
    counts, origins = [], []
    if endpoint:
        try:
            counts = _from_server(endpoint, source.name, prober)
            origins.append(f"{_requests(counts)} to {endpoint.url}")
        except NotTunedError:
            if not samples:
                raise
    if path := samples or (None if endpoint else source.config.samples):
        try:
            counts += (own := sample_counts(prober, path))
        except ConfigError as error:
            raise NotTunedError(f"the samples don't suit it: {error}") from None
        origins.append(f"{_requests(own)} in {path}")
    return Traffic(counts, " and ".join(origins))


def _from_server(endpoint: Endpoint, name: str, prober: Prober) -> list[ShapeCount]:
    path = f"/v2/models/{quote(name, safe='')}/shapes"
    if (answer := endpoint.call(path)).status == 404:
        raise NotTunedError(
            f"{endpoint.url} has no shapes of a model of that name: {error_text(answer.body)}. "
            f"Give it the name that it has there, as NAME=SOURCE, {_WITHOUT_URL}"
        )
    try:
        sent = _ANSWER.validate_json(answer.body)["shapes"]
    except (ValidationError, KeyError):
        cause = f"{answer.status}: {error_text(answer.body)}"
        raise TrtserveError(f"{endpoint.url}{path} doesn't answer with shapes: {cause}") from None
    if not sent:
        raise NotTunedError(
            f"it has had no requests yet on {endpoint.url}. Send it some traffic, {_WITHOUT_URL}"
        )
    if not (counts := in_model_shapes(prober, sent)):
        raise NotTunedError(
            f"none of its requests on {endpoint.url} has this file's inputs and ranks. Name the "
            f"file that is served there, {_WITHOUT_URL}"
        )
    return counts


def _requests(counts: list[ShapeCount]) -> str:
    count = sum(each.count for each in counts)
    return f"{count:,} request{'s' * (count != 1)}"
