"""Starts the package's processes as forks of templates that have made their imports already.

The tests start thousands of compiles, servers and commands, and imports are most of what each
costs. A fork is still a process of its own, with the caller's environment, folder and streams,
and it runs the same entry point. It differs from a fresh start in two ways: its parent is the
template, and it can't show a fault in the order of imports. A test that depends on either passes
`env` to the harness or calls `subprocess`. `pytest --fresh-processes` forks nothing.

This file is also the template's program, so it imports only the standard library.
"""

import gc
import importlib
import json
import os
import pkgutil
import resource
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_ENTRY_POINTS = {"trtserve": "trtserve.cli.main:main", "trtserve.child": "trtserve.child:_main"}
# For the command, and for each module whose functions run in a child: what it goes on to import.
# A child's memory is capped, so its template holds no more than it would. None of these may
# import NVIDIA's libraries, which each test chooses for itself.
TEMPLATES = {
    "trtserve": ["trtserve.cli.main", "trtserve.cli.serve", "trtserve.cli.build"],
    "trtserve.backends.onnxruntime.environment": [],
    "trtserve.backends.tensorrt.bindings": [
        "onnxruntime",
        "trtserve.backends.onnx.edits",
        "trtserve.backends.tensorrt.task",
    ],
    "trtserve.compiler.rewriting": [],
    "trtserve.tuner.cpu_runs": [],
}
# An interpreter reads these as it starts, so a fork can't take new values of them.
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "TMPDIR")

_sockets = None  # their folder, while there are templates
_startup = None  # what the templates were started under


def _startup_conditions(environ):
    names = [name for name in environ if name.startswith(_READ_AT_START) and name != "PYTHONPATH"]
    return {name: environ[name] for name in names}, resource.getrlimit(resource.RLIMIT_FSIZE)


def _use_templates_in(folder):
    from trtserve import child

    global _sockets, _startup
    _sockets, _startup = folder, _startup_conditions(os.environ)
    child.Popen = popen if folder else subprocess.Popen


@contextmanager
def templates():
    """Each imports nothing until it is first used. They end with this process, at the latest."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ExitStack() as running:  # a short path
        for name in TEMPLATES:
            with socket.create_server(f"{folder}/{name}", family=socket.AF_UNIX) as listener:
                template = subprocess.Popen(
                    [sys.executable, "-P", __file__, str(listener.fileno())],
                    stdin=subprocess.PIPE,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
            running.enter_context(template)
        _use_templates_in(folder)
        try:
            yield
        finally:
            _use_templates_in(None)


def popen(command, **options):
    """As `subprocess.Popen`, which it falls back on for whatever a fork can't stand for."""
    words = [str(word) for word in command if word != "-P"]
    if _sockets and words[:2] == [sys.executable, "-m"] and words[2] in _ENTRY_POINTS:
        name = words[3].partition(":")[0] if words[2] == "trtserve.child" else words[2]
        if name in TEMPLATES and _startup_conditions(options.get("env", os.environ)) == _startup:
            return Fork(f"{_sockets}/{name}", words, **options)
    return subprocess.Popen(command, **options)


class Fork:
    """The part of `subprocess.Popen` that the package and the harness use."""

    def __init__(self, address, args, *, env=None, text=False, start_new_session=True, **streams):
        self.args, self.returncode = args, None
        self._template = socket.socket(socket.AF_UNIX)
        self._template.connect(address)
        self._reports = self._template.makefile("rb", buffering=0)
        with ExitStack() as far_ends:
            descriptors = [
                self._open(name, number, streams.pop(name, None), text, far_ends)
                for number, name in enumerate(("stdin", "stdout", "stderr"))
            ]
            assert not streams, f"a fork can't take {list(streams)}"
            socket.send_fds(self._template, [b"\n"], descriptors)
        request = {"words": args[2:], "environ": dict(env or os.environ), "cwd": str(Path.cwd())}
        self._template.sendall(json.dumps(request).encode() + b"\n")
        self.pid = self._next_report()

    def _open(self, name, number, wanted, text, far_ends):
        """Sets our end of that stream, and returns the fork's."""
        setattr(self, name, None)
        if wanted != subprocess.PIPE:
            return wanted.fileno() if wanted else number
        reading, writing = os.pipe()
        ours, theirs, mode = (reading, writing, "r") if number else (writing, reading, "w")
        setattr(self, name, os.fdopen(ours, mode if text else f"{mode}b"))
        far_ends.callback(os.close, theirs)
        return theirs

    def _next_report(self):
        line = self._reports.readline()
        assert line, "the template has ended. Its error is in the first test's stderr"
        return int(line)

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            waiting = select.poll()
            waiting.register(self._template, select.POLLIN)
            if not waiting.poll(timeout and 1000 * timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._next_report()
            self._reports.close()
            self._template.close()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        for stream in filter(None, (self.stdout, self.stderr, self.stdin)):
            stream.close()
        self.wait()


def _serve(listener):
    """Tells each caller its fork's id, and later its status. It returns only in a fork."""
    callers, (woken, waking) = {}, socket.socketpair()
    waking.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waking.fileno())
    while sys.stdin not in (ready := select.select([listener, woken, sys.stdin], [], [])[0]):
        if woken in ready:
            woken.recv(4096)
            while callers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with callers.pop(ended[0]) as caller, suppress(OSError):
                    caller.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))
        if listener in ready:
            caller = listener.accept()[0]
            _import_for(Path(listener.getsockname()))
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for each in (listener, woken, waking, *callers.values()):
                    each.close()
                return caller
            callers[pid] = caller
            with suppress(OSError):
                caller.sendall(b"%d\n" % pid)
    for pid in callers:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    os._exit(0)


def _import_for(address):
    if not _sockets:
        for module in (address.name, *TEMPLATES[address.name]):
            importlib.import_module(module)
        if "onnxruntime" in address.name:
            _register_operators()
        _use_templates_in(address.parent)  # for a server's own children
        gc.freeze()


def _register_operators():
    """A process's first environment does that, in most of the time that a small compile takes."""
    from trtserve.backends.onnxruntime.c_api import Api
    from trtserve.backends.onnxruntime.environment import create_env

    create_env(Api(), 1)


def _become(caller):
    """Does what the interpreter's start would have done, and then what was asked."""
    with caller, caller.makefile("rb") as lines:
        descriptors = socket.recv_fds(caller, 1, 3)[1]
        request = json.loads(lines.readline())
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.setsid()
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environ"])
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = added = [each for each in folders if each and each not in sys.path]
    for path in [x for each in added if (x := Path(each, "sitecustomize.py")).exists()][:1]:
        runpy.run_path(str(path))
    sys.argv = request["words"]
    sys.exit(pkgutil.resolve_name(_ENTRY_POINTS[sys.argv[0]])())


if __name__ == "__main__":
    _become(_serve(socket.socket(fileno=int(sys.argv[1]))))
