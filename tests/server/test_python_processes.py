"""A Python model's processes: their crashes, hangs, interpreters, reloads and ends."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support.harness import SERVE, TRTSERVE, Server, at_once, run_command, serving
from tests.support.python_models import (
    DOUBLE,
    ask,
    each_request,
    eventually,
    is_gone,
    logged,
    polling,
    write_python,
    y_in,
)

FAULTS = {
    "os._exit(7)": "exited with status 7",
    "import ctypes; ctypes.string_at(0)": "Segmentation fault",
    "time.sleep(1000)": "longer than the run_timeout of 1s",
    "sum(range(1 << 60))": "longer than the run_timeout of 1s",  # which never lets go of the GIL
    "os.write(int(sys.orig_argv[-1]), b'\\xff' * 64); time.sleep(9)": "can't be read",
    "os.fork() or time.sleep(1000); os._exit(2)": "exited with status 2",
}
PID = each_request("return answer([os.getpid()])")


def load(server, name, **parameters):
    return server.http.post(f"/v2/repository/models/{name}/load", json={"parameters": parameters})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_python(folder, "double", DOUBLE)
    return folder


@pytest.fixture(scope="module")
def server(folder):

    (folder / ".server.yaml").write_text("run_timeout: 1s\nload: explicit\npreload: [double]\n")
    with serving(folder, "--config", folder / ".server.yaml", logs_tracebacks=True) as server:
        yield server


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_the_request_in_hand_and_its_process_restarts(server, folder, fault):
    name = f"faulty{list(FAULTS).index(fault)}"
    path = write_python(folder, name, each_request(f"if x[0]:\n    {fault}\nreturn answer(x)"))
    load(server, name).raise_for_status()

    def send(role):
        time.sleep(0.1 * (role != "fault"))
        return ask(server, "double" if role == "other" else name, float(role == "fault"))

    failed, queued, other = at_once(send, ["fault", "queued", "other"])
    assert (failed.status_code, FAULTS[fault] in failed.text) == (500, True), failed.text
    assert (y_in(queued), y_in(other)) == ([0], [0])
    assert server.metric("process_restarts_total", model=name) == 1
    if "os.write" not in fault:
        assert f"model '{name}'" in logged(server, f'File "{path}", line')["message"]
    server.http.post(f"/v2/repository/models/{name}/unload").raise_for_status()
    children = server.core.children(recursive=True)
    assert len(children) == 1


def test_restarts_back_off_and_a_model_that_cant_start_says_so(server, folder):
    flag = folder / ".broken"
    start = f"def initialize(self, args):\n    assert not os.path.exists({str(flag)!r}), 'broken'\n"
    write_python(folder, "fragile", PID + start)
    load(server, "fragile").raise_for_status()
    flag.touch()
    os.kill(int(y_in(ask(server, "fragile", 0))[0]), 9)
    logged(server, "broken. It restarts in 0.4 s")
    response = ask(server, "fragile", 0)
    assert (response.status_code, "can't be started again" in response.text) == (503, True)
    assert server.http.get("/v2/models/fragile/ready").status_code == 400
    flag.unlink()
    eventually(lambda: ask(server, "fragile", 0).status_code == 200)
    server.http.post("/v2/repository/models/fragile/unload").raise_for_status()


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ("import no_such_package", "No module named 'no_such_package'"),
        ("def execute(self:", "SyntaxError"),
        ("pass", "has no method execute"),
        (DOUBLE + "def initialize(self, args):\n    1 / 0", "initialize failed: ZeroDivisionError"),
        (DOUBLE + "def initialize(self, args):\n    os._exit(3)", "status 3 during initialize"),
        (DOUBLE + "def auto_complete_config(config):\n    pass", "returned NoneType"),
        (
            DOUBLE
            + "def auto_complete_config(config):\n"
            + "    config.add_input({'name': 'x', 'data_type': 'TYPE_INT8', 'dims': [-1]})",
            "a conflicting TYPE_INT8",
        ),
    ],
)
def test_a_reload_that_fails_says_why_and_the_old_code_serves_on(server, folder, methods, cause):
    write_python(folder, "mended", DOUBLE, memory="1MiB")
    load(server, "mended").raise_for_status()
    write_python(folder, "mended", methods, memory="1MiB")
    response = load(server, "mended")
    assert (response.is_error, cause in response.text) == (True, True), response.text
    assert str(folder.parent) not in response.text
    assert y_in(ask(server, "mended", 2)) == [4]
    server.http.post("/v2/repository/models/mended/unload").raise_for_status()
    assert len(server.core.children()) == 1
    assert server.memory()["devices"][0]["committed_bytes"] == 0


def test_a_reload_runs_the_new_code_even_with_the_old_size_and_time(server, folder):
    methods = each_request("import helper\nreturn answer([helper.N, os.getpid()])")
    finalize = f"def finalize(self):\n    open({str(folder / '.finalized')!r}, 'w').close()\n"
    helper = write_python(folder, "changing", methods + finalize).with_name("helper.py")
    answers = []
    for number in (1, 1, 2):
        if [number] != [each[0] for each in answers[-1:]]:
            helper.write_text(f"N = {number}")
            os.utime(helper, (0, 0))
        load(server, "changing").raise_for_status()
        answers.append(y_in(ask(server, "changing", 0)))
    assert [number for number, _ in answers] == [1, 1, 2]
    assert answers[0][1] == answers[1][1] != answers[2][1]
    eventually((folder / ".finalized").exists)
    server.http.post("/v2/repository/models/changing/unload").raise_for_status()


def test_each_version_runs_its_own_code(server, folder):
    for version in (1, 2):
        methods = each_request(f"return answer([{version}])")
        write_python(folder, "versions", methods, version, versions="all")
    load(server, "versions").raise_for_status()
    paths = ["versions/versions/1", "versions/versions/2", "versions"]
    assert [y_in(ask(server, path, 0)) for path in paths] == [[1], [2], [2]]
    server.http.post("/v2/repository/models/versions/unload").raise_for_status()


def test_a_warm_up_runs_before_it_serves_and_may_fail_the_load(server, folder):
    methods = "count = 0\n" + each_request(
        "self.count += 1\nreturn answer([self.count, 6 // len(x)])"
    )
    write_python(folder, "warm", methods, warmup=[{"count": 3, "inputs": {"x": {"dims": [2]}}}])
    load(server, "warm").raise_for_status()
    assert y_in(ask(server, "warm", 0)) == [4, 6]
    write_python(folder, "warm", methods, warmup=[{"inputs": {"x": {"dims": [0]}}}])
    assert "warmup[0]: ZeroDivisionError" in load(server, "warm").text
    server.http.post("/v2/repository/models/warm/unload").raise_for_status()


@pytest.mark.parametrize(
    "fields",
    [
        {"default_model_filename": "other.py"},
        {"parameters": {"EXECUTION_ENV_PATH": {"string_value": "$$TRITON_MODEL_DIRECTORY/env"}}},
        {"backend": "pytorch", "default_model_filename": "model.py"},
    ],
)
def test_a_load_calls_config_cant_choose_what_runs(server, folder, fields):
    mark = folder / ".ran"
    path = write_python(folder, "guarded", DOUBLE)
    path.with_name("other.py").write_text(f"open({str(mark)!r}, 'w')")
    (program := folder / "guarded/env/bin/python").parent.mkdir(parents=True, exist_ok=True)
    program.write_text(f"#!/bin/sh\ntouch {mark}")
    program.chmod(0o755)
    response = load(server, "guarded", config=json.dumps({"backend": "python"} | fields))
    assert (response.status_code, "Only the repository can say" in response.text) == (400, True)
    assert load(server, "guarded", **{"file:1/model.py": "cGFzcw=="}).status_code == 501
    assert not mark.exists()


def test_a_load_calls_config_may_change_the_rest(server, folder):
    start = "def initialize(self, args):\n    self.own = json.loads(args['model_config'])\n"
    methods = each_request("return answer([float(self.own['parameters']['n']['string_value'])])")
    write_python(folder, "tuned", methods + start)
    config = {"backend": "python", "parameters": {"n": {"string_value": "5"}}}
    load(server, "tuned", config=json.dumps(config)).raise_for_status()
    assert y_in(ask(server, "tuned", 0)) == [5]
    server.http.post("/v2/repository/models/tuned/unload").raise_for_status()


@pytest.mark.parametrize("source", ["hf://someone/something/model.py", "1/model.py"])
def test_code_never_comes_from_a_source(tmp_path, source):
    write_python(tmp_path, "m", DOUBLE, backend="python", source=source)
    result = run_command("check", tmp_path)
    assert (result.returncode, "never from a `source` or a download" in result.stdout) == (1, True)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A virtual environment with NumPy, and nothing else of the server's."""
    root = tmp_path_factory.mktemp("environments") / "my env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root], check=True)
    (packages,) = root.glob("lib/*/site-packages")
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / path.name).symlink_to(path)
    (packages / "only_here.py").write_text("N = 42")
    with (root / "bin/activate").open("a") as script:
        script.write("\nexport ACTIVATED=1\n")
    return root


@pytest.mark.parametrize("form", ["interpreter", "folder", "archive"])
def test_it_runs_in_the_users_interpreter(server, folder, environment, form):
    methods = each_request("""
        import importlib.util, only_here
        has_server = importlib.util.find_spec("pydantic") is not None
        return answer([only_here.N, has_server, "ACTIVATED" in os.environ])
    """)
    name = f"own-{form}"
    if form == "archive":
        write_python(folder, name, methods)
        with tarfile.open(folder / name / "env.tar.gz", "w:gz") as archive:
            archive.add(environment, ".")
        value = '{ string_value: "$$TRITON_MODEL_DIRECTORY/env.tar.gz" }'
        text = f'parameters {{ key: "EXECUTION_ENV_PATH" value {value} }}'
        (folder / name / "config.pbtxt").write_text(text)
    else:
        path = environment / "bin/python" if form == "interpreter" else environment
        write_python(folder, name, methods, python=str(path))
    load(server, name).raise_for_status()
    assert y_in(ask(server, name, 0)) == [42, 0, form != "interpreter"]
    load(server, name, config='{"backend": "python"}').raise_for_status()  # which names none
    assert y_in(ask(server, name, 0))[0] == 42
    server.http.post(f"/v2/repository/models/{name}/unload").raise_for_status()


def test_an_interpreter_that_wont_do_is_named_with_the_cause(tmp_path, environment):
    shutil.copytree(environment, bare := tmp_path / ".bare", symlinks=True)
    shutil.rmtree(next(bare.glob("lib/*/site-packages")))
    (tmp_path / ".notes").write_text("no program")
    with tarfile.open(tmp_path / ".escapes.tar", "w") as archive:
        archive.add(tmp_path / ".notes", "../../../escaped")
    causes = {
        ".bare/bin/python": "has no NumPy",
        ".absent": "doesn't exist",
        ".notes": "neither a program nor a tar archive",
        ".bare/lib": "has no bin/python",
        ".escapes.tar": "outside the destination",
    }
    for index, path in enumerate(causes):
        write_python(tmp_path, f"m{index}", DOUBLE, python=f"../{path}")
    result = run_command("check", tmp_path, "--json", "--cache-dir", tmp_path / ".cache")
    errors = [each["error"] for each in json.loads(result.stdout)["models"]]
    assert [x for x, cause in zip(errors, causes.values(), strict=True) if cause not in x] == []
    assert list(tmp_path.rglob("escaped")) == []


def test_polling_follows_its_modules_and_not_what_it_writes_itself(tmp_path):
    start = """
def initialize(self, args):
    open(os.path.join(pb_utils.get_model_dir(), "state.txt"), "w").write(str(os.getpid()))
"""
    methods = each_request("import helper\nreturn answer([helper.N])") + start
    helper = write_python(tmp_path, "m", methods).with_name("helper.py")
    helper.write_text("N = 1")
    with serving(tmp_path, "--config", polling(tmp_path)) as server:
        helper.write_text("N = 2")
        eventually(lambda: y_in(ask(server, "m", 0)) == [2] and "loaded model" in server.log[-1])
        time.sleep(3.5)  # for a change to come to rest
        assert server.metric("model_loads_total", model="m") == 2


def test_after_kill_9_nothing_is_left(tmp_path):
    methods = each_request("""
        import subprocess
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
        print("busy now")
        sum(range(1 << 60))
    """)
    write_python(tmp_path, "m", methods)
    command = [*TRTSERVE, *SERVE, str(tmp_path), "--log-format", "json"]
    named_before = set(Path("/dev/shm").iterdir())
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server(process)
            server.wait_for_log("ready")
            x = {"name": "x", "datatype": "FP32", "shape": [10**5], "data": [0] * 10**5}
            with pytest.raises(Exception, match="timed out"), server.http:
                server.http.post("/v2/models/m/infer", json={"inputs": [x]}, timeout=0.5)
            server.wait_for_log("model 'm': busy now")
            children = server.core.children(recursive=True)
            assert "memfd:trtserve" in Path(f"/proc/{children[0].pid}/maps").read_text()
        finally:
            process.kill()
    assert len(children) == 2
    eventually(lambda: all(map(is_gone, children)))
    assert [x for x in set(Path("/dev/shm").iterdir()) - named_before if "trtserve" in x.name] == []


def test_a_stop_finalizes_each_process(tmp_path):
    finalize = f"def finalize(self):\n    open({str(tmp_path)!r} + f'/.end{{os.getpid()}}', 'w')\n"
    start = (
        "def initialize(self, args):\n    threading.Thread(target=time.sleep, args=(99,)).start()\n"
    )
    write_python(tmp_path, "m", DOUBLE + finalize + start, instances=2)
    with serving(tmp_path) as server:
        children = server.core.children()
    assert sorted(each.name for each in tmp_path.glob(".end*")) == sorted(
        f".end{each.pid}" for each in children
    )
    assert len(children) == 2
    assert all(map(is_gone, children))
