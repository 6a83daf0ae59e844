"""Where `tune` gets a model's shapes: a running server, a samples file, or nowhere."""

from pathlib import Path
from urllib.parse import quote

from pydantic import TypeAdapter, ValidationError

from trtserve.cli.endpoint import Endpoint, error_text
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, TrtserveError
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.tuning import NotTunedError, Traffic
from trtserve.spec.traffic import ShapeCount
from trtserve.tuner.prober import Prober
from trtserve.tuner.subject import in_model_shapes, sample_counts

_ANSWER = TypeAdapter(dict[str, list[ShapeCount]])
_WITHOUT_URL = "or leave out --url to tune from --samples FILE or by probing"


def as_served(endpoint: Endpoint, config: ServerConfig) -> ServerConfig:
    """Gives a config that server's budget, streams and load mode, unless it sets them itself.

    It raises if the server can't be reached.
    """
    endpoint.read("/v2")
    try:
        status = endpoint.read_if_there("/v2/status")
        budget = str(int(status["memory"]["devices"][0]["budget_bytes"]))
        stream_count, load = int(status["devices"][0]["lanes"]), str(status["load"])
    except (LookupError, TypeError, ValueError):
        return config
    given = config.model_fields_set
    update: dict[str, object] = {"memory_budget": config.memory_budget or budget}
    if load == "on-demand" and "load" not in given:
        update["load"] = load
    if "stream_count" not in config.device.model_fields_set:
        update["device"] = config.device.model_copy(update={"stream_count": stream_count})
    return config.model_copy(update=update)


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
