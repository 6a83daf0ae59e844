"""A real Prometheus on loopback, with the shipped config, and the calls that Grafana makes."""

import re
import shutil
import subprocess
import time
from contextlib import contextmanager

import httpx
import psutil
from ruamel.yaml import YAML

from tests.support.paths import ROOT
from tests.support.triton_tools import until

DEPLOY = ROOT / "deploy"
ALERTS = DEPLOY / "prometheus/alerts.yml"
RANGE_S = 600


def interpolate(query, **chosen):
    """As Grafana would, with All for each variable that isn't chosen."""
    values = dict.fromkeys(("instance", "device", "model"), ".*") | chosen
    values |= {"__range": f"{RANGE_S}s", "__rate_interval": f"{RANGE_S}s"}
    return re.sub(r"\$(\w+)", lambda found: values[found[1]], query)


class Prometheus:
    def __init__(self, http):
        self._http = http

    def get(self, route, **parameters):
        response = self._http.get(f"/api/v1/{route}", params=parameters)
        assert response.status_code == 200, (parameters, response.text)
        return response.json()["data"]

    def instant(self, query, at_s=None):
        """Pairs of labels and a value."""
        found = self.get("query", query=query, time=at_s or time.time())["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def range(self, query, end_s):
        """Pairs of labels and values, by how many seconds before the end they are."""
        found = self.get("query_range", query=query, start=end_s - RANGE_S, end=end_s, step=1)
        return [
            (each["metric"], {round(end_s - at_s): float(x) for at_s, x in each["values"]})
            for each in found["result"]
        ]

    def alerts(self):
        """Those whose condition holds, however briefly so far, by name and instance."""
        found = self.get("alerts")["alerts"]
        return {(x["labels"]["alertname"], x["labels"].get("instance")): x for x in found}

    def wait_for_scrapes(self, device_count):
        """Returns a time by which each device has been scraped since this call.

        The scrapes are close together, so none that is still under way began before that time.
        """
        since_s = time.time()
        while True:
            times = [x for _, x in self.instant(f"timestamp(trtserve_device_info) > {since_s}")]
            if len(times) == device_count and max(times) - min(times) < 0.35:
                return max(times) + 0.005
            assert time.time() < since_s + 90, self.get("targets")
            time.sleep(0.05)


@contextmanager
def scraping(program, folder, targets):
    yaml = YAML(typ="safe", pure=True)
    config = yaml.load(DEPLOY / "prometheus/prometheus.yml")
    config["global"] |= {"scrape_interval": "500ms", "evaluation_interval": "250ms"}
    (job,) = config["scrape_configs"]
    job["static_configs"][0]["targets"] = targets
    yaml.dump(config, folder / "prometheus.yml")
    shutil.copy(ALERTS, folder)
    command = [
        program,
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        "--web.listen-address=127.0.0.1:0",
        "--log.level=warn",
        "--scrape.discovery-reload-interval=100ms",  # or the first scrape may wait 5 s more
    ]
    with subprocess.Popen(command) as process:
        try:
            until(lambda: _ports(process))
            url = f"http://127.0.0.1:{_ports(process)[0]}"
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                until(lambda: http.get("/-/ready").is_success)
                yield Prometheus(http)
        finally:
            process.kill()


def _ports(process):
    assert process.poll() is None, "Prometheus has ended"
    connections = psutil.Process(process.pid).net_connections()
    return [each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN]
