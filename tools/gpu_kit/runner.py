"""Runs each part in a process of its own, within a time limit, and keeps the report up to date.

It needs only the standard library, and runs on an older Python than the parts do.
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from gpu_kit.findings import FAILED, MEASURED, PASSED, SKIPPED, WHOLE_PART, read_findings

STAND_IN = "the stand-in"
EXIT_STATUSES = {"passed": 0, "incomplete": 0, "failed": 1, "nothing ran": 3}
_LOG_TAIL_CHARACTERS = 8000
_DYING_S = 2  # a process that is stuck in the driver may outlive its kill


@dataclass
class Part:
    name: str
    function: str  # "module:name", which is called with a Findings
    share: float  # of the time that is left, against the shares of the parts after it
    runs_on: str  # what computes in it, as the report says
    environ: dict = field(default_factory=dict)
    skip_reason: str = ""


class Report:
    def __init__(self, path, *, is_rehearsal, kit):
        self.path = path
        self._started = time.monotonic()
        self._head = {"schema_version": 1, "rehearsal": is_rehearsal, "kit": kit}
        self.parts = {}

    @property
    def verdict(self):
        statuses = {part["status"] for part in self.parts.values()}
        judged = [part for name, part in self.parts.items() if name != "host"]
        if FAILED in statuses:
            return "failed"
        if all(part["status"] == SKIPPED for part in judged):
            return "nothing ran"
        return "incomplete" if statuses & {SKIPPED, "incomplete"} else "passed"

    def enter(self, part, findings, **more):
        entry = {"name": part.name, "runs_on": part.runs_on, "status": _status(findings)}
        entry |= {"findings": findings, **more}
        if part.runs_on.startswith(STAND_IN):  # the server's messages take it for the library
            entry = _renamed(entry)
        self.parts[part.name] = entry
        document = self._head | {
            "verdict": self.verdict,
            "seconds": round(time.monotonic() - self._started, 1),
            "parts": list(self.parts.values()),
        }
        partial = self.path.with_name(f"{self.path.name}.partial")
        partial.write_text(json.dumps(document, indent=1))
        partial.replace(self.path)

    def enter_unrun(self, part, status, reason):
        self.enter(part, [_finding(WHOLE_PART, status, reason)])

    def line(self, name):
        part = self.parts[name]
        counts = Counter(each["status"] for each in part["findings"])
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        return f"{name:<18} {part['status']:<12}{part.get('seconds', 0):>4.0f} s  {tally}"

    def summary(self):
        lines = []
        for status, title in ((SKIPPED, "Not tested"), (FAILED, "Broken")):
            grouped = {}  # the names of findings, by cause and by part
            for name, part in self.parts.items():
                for each in part["findings"]:
                    if each["status"] == status:
                        by_part = grouped.setdefault(_gist(each["detail"]), {})
                        by_part.setdefault(name, []).append(each["name"])
            lines += [f"\n{title}:"] if grouped else []
            for cause, by_part in grouped.items():
                lines += [f"  {', '.join(map(_subject, by_part.items()))}", f"    {cause}"]
        lead = "REHEARSAL, on no GPU. " if self._head["rehearsal"] else ""
        return "\n".join([*lines, f"\n{lead}Verdict: {self.verdict}. The report is {self.path}"])


def _subject(part_and_names):
    part, (first, *rest) = part_and_names
    others = f" and {len(rest)} more" if rest else ""
    return part if first == WHOLE_PART else f"{part} ({first}{others})"


def _gist(detail):
    """Its first line, and its last too if the first only leads up to a log."""
    first, *rest = detail.strip().split("\n")
    return (f"{first} {rest[-1]}" if rest and first.endswith(":") else first)[:300]


def _finding(name, status, detail):
    return {"name": name, "status": status, "detail": detail, "figures": {}}


def _status(findings):
    statuses = {each["status"] for each in findings}
    if FAILED in statuses:
        return FAILED
    if SKIPPED in statuses:
        return SKIPPED if statuses == {SKIPPED} else "incomplete"
    return PASSED if PASSED in statuses else MEASURED


def _renamed(value):
    if isinstance(value, dict):
        return {key: _renamed(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_renamed, value))
    if isinstance(value, str):  # but not in a path, which a traceback needs
        return re.sub(r"(?i)(?<![/.\w])tensorrt(?![/\w]|\.\w)", "[stand-in]", value)
    return value


def run_parts(parts, report, folder, deadline):
    """Time that a part leaves goes to those after it. `deadline` is in Unix time."""
    for part in parts:  # as the report stands if this process is killed
        report.enter_unrun(part, SKIPPED, part.skip_reason or "the kit was stopped before it")
    for index, part in enumerate(parts):
        if not part.skip_reason:
            own = 2 * part.share  # few parts hang, so a slow one may have more than its share
            later = sum(each.share for each in parts[index + 1 :] if not each.skip_reason)
            limit_s = (deadline - time.time()) * own / (own + later) - _DYING_S
            run_part(part, report, folder, max(limit_s, 0))
        print(report.line(part.name), flush=True)


def run_part(part, report, folder, limit_s):
    folder = folder / part.name
    folder.mkdir()
    found, log, started = folder / "findings.jsonl", folder / "log", time.time()
    report.enter_unrun(part, FAILED, "the kit was stopped during it")
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "gpu_kit.parts", part.function, found, str(started + limit_s)],
            cwd=folder,
            env=part.environ | {"TMPDIR": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        fault = _describe_exit(process.wait(limit_s))
    except subprocess.TimeoutExpired:
        fault = f"it was stopped at its limit of {limit_s:.0f} s. With --only it has longer"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any server that it has left
        with suppress(subprocess.TimeoutExpired):
            process.wait(_DYING_S)
    findings = read_findings(found)
    if fault or not findings:
        findings.append(_finding("the part's process", FAILED, fault or "it reported nothing"))
    more = {"seconds": round(time.time() - started, 1), "limit_s": round(limit_s, 1)}
    if _status(findings) == FAILED:
        more["log_tail"] = log.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]
    report.enter(part, findings, **more)


def _describe_exit(status):
    if status < 0:
        return f"it crashed: {signal.strsignal(-status)}"
    return f"it ended with status {status}" if status else ""
