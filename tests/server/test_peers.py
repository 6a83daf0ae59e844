"""Calls that cover a fleet, when its replicas differ or fail. deploy/test_fleet.py has the rest."""

from tests.support.harness import serving, write_model
from tests.support.proxy import free_ports
from tests.support.python_models import ask, control, ready_models, y_in
from trtserve.cli.serve import opened_core
from trtserve.config.flags import load_server_config
from trtserve.repository.catalog import Catalog

PLUS = "g (float[N] x) => (float[N] y) <float c = {{{}}}> {{y = Add(x, c)}}"


def test_a_replica_that_fails_to_follow_is_named_and_a_broken_version_reaches_none(tmp_path):
    for folder in "ab":
        write_model(tmp_path / folder, "m", PLUS.format(1))
    stopped = f"127.0.0.1:{free_ports()[0]}"
    with serving(tmp_path / "b", "--load=on-demand") as other:
        port = other.url.rpartition(":")[2]
        with serving(tmp_path / "a", "--peers", f"localhost:{port}", stopped) as own:
            write_model(tmp_path / "a", "only-here", PLUS.format(1))
            answer = control(own, "load", "only-here")
            assert answer.status_code == 503
            assert "1 of 2 replicas haven't followed" in answer.text
            assert f"127.0.0.1:{port}: load failed for model 'only-here'" in answer.text

            write_model(tmp_path / "a", "m", PLUS.format(2), version=2).write_bytes(b"cut short")
            write_model(tmp_path / "b", "m", PLUS.format(2), version=2)
            assert control(own, "load", "m").status_code == 400
            assert y_in(ask(own, "m", 0)) == y_in(ask(other, "m", 0)) == [1]

            own.http.headers["trtserve-scope"] = "replica"
            control(own, "unload", "m").raise_for_status()
            assert ready_models(own) == {"only-here"}
            own.http.headers["trtserve-scope"] = "all"
            assert "can only be 'replica'" in control(own, "unload", "m").text
            del own.http.headers["trtserve-scope"]
            assert ready_models(own) == {"m", "only-here"}
            replicas = own.http.get("/v2/fleet").json()["replicas"]
            assert {"replica": stopped, "error": "it isn't running"} in replicas


def test_a_replica_takes_in_what_was_deployed_before_its_ports_opened(tmp_path):
    write_model(tmp_path / "models", "m", PLUS.format(1))
    flags = {"peers": "127.0.0.1", "load": "on-demand", "device": "cpu", "cache_dir": tmp_path}
    config = load_server_config(None, flags, {})
    with opened_core(Catalog([str(tmp_path / "models")], config, None), config) as (core, _):
        write_model(tmp_path / "models", "m", PLUS.format(2), version=2)
        assert core.why_not_ready
        core.repository.start().result()
        assert (core.why_not_ready, core.resolve("m", None)[0]) == (None, "2")
        core.repository.close()
