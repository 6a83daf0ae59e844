import os

import pytest

# Tests compare answers with ONNX Runtime's Python module, which reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the user's settings and build cache out of the tests. The hub's cache is shared."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TRTSERVE_")]:
            patch.delenv(name)
        patch.setenv("TRTSERVE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
