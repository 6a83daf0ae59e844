"""`grpc:` in the server config: the limits and timers of that port's connections."""

from typing import Annotated, Literal

from pydantic import Field

from trtserve.config.fields import AnyCase, DurationNs, HeaderPattern, Natural, Settings, SizeBytes


class GrpcSettings(Settings):
    max_request_bytes: SizeBytes | None = Field(
        default=None,
        alias="max_request_size",
        description="The largest message. By default, the server's `max_request_size`.",
    )
    reuse_port: bool = Field(
        default=False, description="Share the port with other servers that set this too."
    )
    header_forward_pattern: HeaderPattern | None = Field(
        default=None, description="As the server's key of that name, for a call's metadata."
    )
    compression: Annotated[Literal["none", "low", "medium", "high"], AnyCase] = Field(
        default="none", description="Of responses, for clients that accept it."
    )
    max_connection_age_ns: DurationNs = Field(
        default=0,
        alias="max_connection_age",
        description="Tell a client to reconnect after this long, so that a load balancer can move "
        "it. 0: never.",
    )
    max_connection_age_grace_ns: DurationNs = Field(
        default=0,
        alias="max_connection_age_grace",
        description="How long its open calls then get. 0: no limit.",
    )
    keepalive_time_ns: DurationNs = Field(
        default=7200 * 10**9,
        alias="keepalive_time",
        description="Ping a client whose connection has been quiet for this long. 0: never.",
    )
    keepalive_timeout_ns: DurationNs = Field(
        default=60 * 10**9,
        alias="keepalive_timeout",
        description="Close the connection if a ping has no answer by then. 0: no limit.",
    )
    keepalive_permit_without_calls: bool = Field(
        default=True, description="Allow pings on a connection that has no open call."
    )
    max_pings_without_data: Natural = Field(
        default=2, description="The most pings to send with no data between them. 0: no limit."
    )
    min_ping_interval_ns: DurationNs = Field(
        default=300 * 10**9,
        alias="min_ping_interval",
        description="A client's ping that comes sooner after its last counts as a strike.",
    )
    max_ping_strikes: Natural = Field(
        default=0, description="Close a connection after this many strikes. 0: never."
    )
