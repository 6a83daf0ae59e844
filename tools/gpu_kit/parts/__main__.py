"""Runs one part: FUNCTION FINDINGS_FILE DEADLINE."""

import faulthandler
import pkgutil
import sys
from pathlib import Path

from gpu_kit.findings import Findings

function, path, deadline = sys.argv[1:]
findings = Findings(Path(path), float(deadline))
faulthandler.enable()
# Just before the runner's kill, so that the log says where a part hung.
faulthandler.dump_traceback_later(max(findings.seconds_left - 1, 1))
with findings.attempt("the rest of the part"):
    pkgutil.resolve_name(function)(findings)
