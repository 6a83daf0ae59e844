"""The script that a model's process starts with. Its argument is the socket's descriptor.

It imports this package by its path: putting the server's site-packages on `sys.path` would mix two
environments. A process that `multiprocessing` spawns runs it too, and so gets the same modules.
"""

import importlib.util
import sys
from pathlib import Path

_OLDEST = (3, 8)


def _import_package() -> None:
    own = Path(__file__).resolve().parent
    sys.path[:] = [each for each in sys.path if Path(each).resolve() != own]
    spec = importlib.util.spec_from_file_location("trtserve", own.parent / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules["trtserve"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    utils = importlib.import_module("trtserve.stub.backend_utils")
    sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = utils


if sys.version_info < _OLDEST:
    sys.exit("this is Python " + sys.version.split()[0] + ", and a model needs 3.8 or later")
if importlib.util.find_spec("numpy") is None:
    sys.exit(
        "this interpreter has no NumPy. Install it: " + sys.executable + " -m pip install numpy"
    )
_import_package()

if __name__ == "__main__":
    importlib.import_module("trtserve.stub.host").main(int(sys.argv.pop()))
