"""How a fleet's replicas are named."""

import pytest

from trtserve.config.flags import load_server_config
from trtserve.config.peers import split_peer
from trtserve.errors import ConfigError


def test_names_addresses_and_ports_come_from_one_variable():
    given = {"TRTSERVE_PEERS": "Replicas.svc., 10.0.0.1:9000,[::1]:81,"}
    config = load_server_config(None, {"peers": None}, given)
    found = [split_peer(each, config.port) for each in config.peers]
    assert found == [("replicas.svc.", 8000), ("10.0.0.1", 9000), ("::1", 81)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"peers": ["http://a"]}, "got 'http://a', expected HOST or HOST:PORT"),
        ({"peers": ["user@a"]}, "expected HOST or HOST:PORT"),
        ({"peers": ["a..b"]}, "expected HOST or HOST:PORT"),
        ({"peers": ["a:70000"]}, "out of range"),
        ({"port": "0"}, "this server's own is 0"),
        ({"tls_cert": __file__}, "End TLS at the proxy"),
        ({"allow_client_shm": "true"}, "shared memory is on one replica"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    with pytest.raises(ConfigError, match=f"--peers.*{message}"):
        load_server_config(None, {"peers": ["a"]} | flags, {})
