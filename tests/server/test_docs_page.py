"""/docs, in a real Chromium that can reach nothing but loopback."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support.browsing import visiting
from tests.support.harness import serving, write_model
from tests.support.paths import ROOT
from tests.support.triton_tools import NEGATE

PREFIX = "/team/models"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    write_model(folder / "models", "negate", NEGATE)
    (folder / "keys").write_text("admin s3cret\n")
    with serving(folder / "models", "--api-keys", folder / "keys") as server:
        yield server


@contextmanager
def behind_a_prefix(server):
    """Gives the URL of a proxy that strips the prefix, and tells the server nothing of it."""

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(PREFIX):
                self.send_error(404)
                return
            answer = server.http.get(self.path.removeprefix(PREFIX), headers=dict(self.headers))
            self.send_response(answer.status_code)
            for name, value in answer.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{PREFIX}"
        finally:
            proxy.shutdown()


@pytest.mark.parametrize("has_prefix", [False, True])
def test_a_call_is_tried_with_a_key_and_no_other_host_is_asked(browser, server, has_prefix):
    with behind_a_prefix(server) as proxy_url:
        url = proxy_url if has_prefix else server.url
        with visiting(browser, SimpleNamespace(url=f"{url}/docs")) as page:
            page.get_by_role("button", name="Authorize").first.click()
            expect(page.locator(".auth-container")).to_contain_text("--api-keys")
            page.locator(".auth-container input").fill("s3cret")
            page.locator(".auth-container button.authorize").click()
            page.locator(".auth-container button.btn-done").click()
            page.locator('.opblock-summary-path[data-path="/v2"]').click()
            page.get_by_role("button", name="Try it out").click()
            page.get_by_role("button", name="Execute").click()
            expect(page.locator(".request-url pre")).to_have_text(f"{url}/v2")
            expect(page.locator(".live-responses-table")).to_contain_text("binary_tensor_data")


def test_the_routes_are_in_described_groups(server):
    document = server.http.get("/openapi.json").json()
    groups = {each["name"]: set() for each in document["tags"] if each["description"]}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            (group,) = operation["tags"]
            groups[group].add(path)
    assert all(groups.values())
    assert groups["Server"] == {"/v2", "/v2/capabilities", "/v2/health/live", "/v2/health/ready"}
    assert {"/v2/fleet", "/v2/events", "/v2/memory/timeline", "/metrics"} < groups["Monitoring"]
    assert "/v2/rerank" in groups["Text"]


def test_the_examples_work_on_the_shipped_model():
    """Those that need another kind of model must name the one that their description serves."""
    with serving(ROOT / "engines", "--streams", 2) as server:
        paths, tried = server.http.get("/openapi.json").json()["paths"], set()
        for path, operations in paths.items():
            ((method, operation),) = operations.items()
            if operation["tags"] == ["Shared memory"] or path.endswith(("/unload", "/fleet")):
                continue
            content = operation.get("requestBody", {}).get("content")
            body = content["application/json"]["example"] if content else None
            if path.endswith(("/rerank", "/classify")):
                assert f"make serve ARGS=hf://{body['model']}" in operation["description"]
                continue
            names = {x["name"]: x.get("example") for x in operation.get("parameters", ())}
            answer = server.http.request(method, path.format(**names), json=body)
            assert answer.status_code == 200, (path, answer.text)
            assert not answer.text.startswith('data: {"error"'), path
            tried.add(path.rpartition("/")[2])
    assert {"infer", "generate", "generate_stream", "embeddings", "load"} < tried
