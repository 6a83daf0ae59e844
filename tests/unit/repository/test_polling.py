"""Polling: what counts as a change, and that one is taken only when it has come to rest."""

import mmap
import shutil
import time
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx.external_data_helper import set_external_data

from tests.support.harness import parse_model, write_model
from tests.support.triton_tools import NEGATE, adding, until, write_triton_model
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, OutOfMemoryError
from trtserve.repository import loader
from trtserve.repository.catalog import Catalog
from trtserve.repository.polling import Poller
from trtserve.repository.watch import QUIET_S

WIDTH = 1 << 16
ONES = np.ones((1, WIDTH), np.float32)


@pytest.fixture
def device():
    return "cpu"


class Polls:
    """A poller on a clock that is stepped by hand. It loads nothing."""

    def __init__(self, *sources):
        self.errors = {}  # by name, what its load raises
        self.readings = {}
        self._calls, self._now_s = [], 0
        catalog = Catalog(list(map(str, sources)), ServerConfig(), None)
        self._poller = Poller(catalog, self._load, self._remove, lambda: self._now_s)

    def after(self, seconds):
        """Returns what one poll loads, and led by a minus what it unloads."""
        self._calls.clear()
        self._now_s += seconds
        self._poller.poll()
        return list(self._calls)

    def __call__(self):
        """Likewise once a change has rested. At first sight of it nothing may happen."""
        assert self.after(1) == []
        return self.after(QUIET_S)

    def _load(self, name, reading, check_files):
        self._calls.append(name)
        self.readings[name] = reading
        done, error = Future(), self.errors.get(name)
        done.set_exception(error) if error else done.set_result(None)
        return done

    def _remove(self, name):
        self._calls.append(f"-{name}")
        (done := Future()).set_result(None)
        return done


def write_graph(path, location="weights.bin"):
    """Writes a model that multiplies by external weights, and returns where those belong."""
    model = parse_model(f"g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{y = Mul(x, w)}}")
    weights = onnx.numpy_helper.from_array(ONES[0], "w")
    set_external_data(weights, location)
    weights.ClearField("raw_data")
    model.graph.initializer.append(weights)
    (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path.parent / location


def polling_version_1(folder):
    """Returns a poller that has taken version 1, and the path of version 2's weights."""
    write_graph(folder / "m/1/model.onnx").write_bytes(ONES.tobytes())
    poll = Polls(folder)
    assert poll() == ["m"]
    return poll, write_graph(folder / "m/2/model.onnx")


def test_a_model_is_tried_again_only_when_it_has_changed(tmp_path):
    write_model(tmp_path, "bad", NEGATE)
    write_triton_model(tmp_path, "good", NEGATE, "max_batch_size: 2")
    poll = Polls(tmp_path)
    poll.errors["bad"] = ConfigError("it is no model")
    assert [poll(), poll()] == [["bad", "good"], []]
    write_model(tmp_path, "bad", adding(1))
    assert [poll(), poll()] == [["bad"], []]
    (tmp_path / "good" / "config.pbtxt").write_text("max_batch_size: 3")
    assert [poll(), poll()] == [["good"], []]
    shutil.rmtree(tmp_path / "good")
    assert [poll(), poll()] == [["-good"], []]
    shutil.rmtree(tmp_path / "bad")
    assert [poll(), poll()] == [["-bad"], []]


def test_what_did_not_fit_loads_once_another_model_has_gone(tmp_path):
    for name in ("new", "old"):
        write_model(tmp_path, name, NEGATE)
    poll = Polls(tmp_path)
    poll.errors["new"] = OutOfMemoryError("it doesn't fit")
    assert [poll(), poll()] == [["new", "old"], []]
    shutil.rmtree(tmp_path / "old")
    assert [poll(), poll()] == [["-old", "new"], []]


@pytest.mark.parametrize(
    ("model", "location"),
    [
        ("m/1/model.onnx", "weights/0.bin"),
        ("m/1/model.onnx/model.onnx", "weights.bin"),
        ("m/model.onnx", "weights.bin"),
        ("m.onnx", "any name"),
    ],
)
def test_weights_may_come_after_their_model(tmp_path, model, location):
    write_model(tmp_path, "other", NEGATE)
    weights = write_graph(tmp_path / model, location)
    poll = Polls(tmp_path)
    assert poll() == ["m", "other"]
    weights.write_bytes(b"1")
    assert [poll(), poll()] == [["m"], []]


@pytest.mark.parametrize("sizing", ["holes", "zeros"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 0, 2, 1)], ids=["in order", "in parallel"])
def test_weights_that_are_sized_first_wait_for_their_last_part(tmp_path, sizing, order):
    """The writer closes the file after each part, and pauses for longer than the usual wait."""
    poll, weights = polling_version_1(tmp_path)
    with weights.open("wb") as file:
        file.truncate(ONES.nbytes) if sizing == "holes" else file.write(bytes(ONES.nbytes))
    for part in order:
        assert [poll(), poll.after(6)] == [[], []]
        with weights.open("r+b") as file:
            file.seek(part * ONES.nbytes // 4)
            file.write(ONES.tobytes()[: ONES.nbytes // 4])
    assert poll() == ["m"]
    assert poll.readings["m"][0].version == "2"


def test_weights_that_are_truly_zeros_are_taken_later(tmp_path):
    poll, weights = polling_version_1(tmp_path)
    weights.write_bytes(bytes(ONES.nbytes))
    assert [poll(), poll.after(15)] == [[], ["m"]]


def test_a_file_that_is_mapped_for_writing_waits_however_long_its_writer_pauses(tmp_path, caplog):
    caplog.set_level("INFO")
    poll, weights = polling_version_1(tmp_path)
    weights.write_bytes(ONES.tobytes())
    with weights.open("r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
    with mapped:
        assert [poll(), poll.after(3600)] == [[], []]
    assert caplog.text.count("weights.bin is open for writing") == 1
    assert poll() == ["m"]


def test_writes_through_a_map_show_where_no_writer_can_be_seen(tmp_path, monkeypatch):
    """As with another user's file. Writes to a page that is already dirty change no time."""
    monkeypatch.setattr("trtserve.repository.writes._has_writer", lambda *_: False)
    poll, weights = polling_version_1(tmp_path)
    weights.write_bytes(ONES.tobytes())
    mapped = np.memmap(weights, np.float32, "r+")
    for value in (2, 3, 4):
        mapped[:] = value
        assert poll.after(QUIET_S) == []
    assert poll.after(QUIET_S) == ["m"]


@pytest.mark.parametrize("name", ["config.yaml", "config.pbtxt", "labels", "s", "tokenizer.json"])
def test_every_file_that_a_load_reads_is_waited_for(tmp_path, name):
    config = "{samples: s, outputs: {y: {labels: labels}}, text: {task: embed}}\n"
    write_model(tmp_path, "m", NEGATE, config)
    poll = Polls(tmp_path)
    assert poll() == ["m"]
    with (tmp_path / "m" / name).open("a") as file:
        file.write("\n")
        file.flush()
        assert [poll(), poll.after(3600)] == [[], []]
    assert poll() == ["m"]


def test_a_copy_that_goes_on_is_waited_for_but_a_log_is_not_for_ever(tmp_path):
    write_model(tmp_path, "m", NEGATE)
    poll, calls = Polls(tmp_path), []
    for step in range(8):
        (tmp_path / "m" / "other").write_text("x" * step)
        calls.append(poll.after(10))
    assert calls == [[]] * 6 + [["m"], []]


def test_a_model_that_is_being_replaced_is_not_unloaded(tmp_path):
    write_model(tmp_path, "m", NEGATE)
    poll = Polls(tmp_path)
    assert poll() == ["m"]
    shutil.rmtree(tmp_path / "m")
    assert poll.after(60) == []
    (tmp_path / "m").mkdir()
    assert poll() == ["m"]
    assert "expected one model file, found none" in str(poll.readings["m"])


@pytest.mark.parametrize("name", ["config.pbtxt", "config.yaml", "model.onnx", "7/model.onnx"])
def test_a_stray_file_in_the_root_touches_no_model(tmp_path, name):
    write_model(tmp_path, "a", NEGATE)
    (tmp_path / "b").mkdir()
    onnx.save(parse_model(NEGATE), tmp_path / "b/model.onnx")
    poll = Polls(tmp_path)
    assert poll() == ["a", "b"]
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("")
    assert poll() == {"model.onnx": ["model"], "7/model.onnx": ["7"]}.get(name, [])
    if name != "7/model.onnx":  # which at a restart is just what one model's folder looks like
        assert {"a", "b"} <= set(Polls(tmp_path)())


@pytest.mark.parametrize("has_config", [True, False])
def test_a_models_checkpoints_do_not_make_its_folder_a_repository(tmp_path, has_config):
    write_model(tmp_path / "bert", "checkpoints", NEGATE, version=500)
    onnx.save(parse_model(NEGATE), tmp_path / "bert/model.onnx")
    if has_config:
        (tmp_path / "bert/config.yaml").write_text("pinned: true")
    assert Polls(tmp_path / "bert")() == ["bert"]


@pytest.mark.parametrize("is_flat", [True, False])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("100/model.pt", ""),
        ("0/model.py", "class TritonPythonModel: ..."),
        ("train/100/model.pt", ""),
        ("train/100/model.py", "class Net: ..."),
    ],
)
def test_stray_code_and_checkpoints_are_no_models(tmp_path, name, content, is_flat):
    for model in "ab":
        if is_flat:
            onnx.save(parse_model(NEGATE), tmp_path / f"{model}.onnx")
        else:
            write_model(tmp_path, model, NEGATE)
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text(content)
    assert Polls(tmp_path)() == ["a", "b"]


def test_one_models_folder_stays_one(tmp_path):
    write_model(tmp_path, "m", NEGATE)
    poll = Polls(tmp_path / "m")
    assert poll() == ["m"]
    (tmp_path / "m/1").rename(tmp_path / "m/old")
    assert poll() == ["m"]
    assert isinstance(poll.readings["m"], ConfigError)


@pytest.mark.parametrize("away", ["absent", "empty", "emptied"])
def test_a_mount_that_is_away_unloads_nothing_and_holds_up_no_other_source(tmp_path, caplog, away):
    mount, other, names = tmp_path / "mount", tmp_path / "other", ["a", "b"]
    names = names if away == "emptied" else names[:1]
    for name in names:
        write_model(mount, name, NEGATE)
    other.mkdir()
    poll = Polls(mount, other)
    assert poll() == names
    if away == "emptied":
        for name in names:
            shutil.rmtree(mount / name)
    else:
        mount.rename(tmp_path / "away")
    if away == "empty":
        (mount / "lost+found").mkdir(parents=True)
    write_model(other, "c", NEGATE)
    assert [poll(), poll()] == [["c"], []]
    assert caplog.text.count("can't be polled") == 1
    write_model(mount, "d", NEGATE)
    assert poll() == [*(f"-{name}" for name in names), "d"]


def test_a_folder_that_cannot_be_read_does_not_hide_the_models_beside_it(tmp_path, monkeypatch):
    """As `lost+found` on a volume. Permissions wouldn't stop a test that runs as root."""
    write_model(tmp_path, "m", NEGATE)
    (tmp_path / "lost+found").mkdir()
    iterdir = type(tmp_path).iterdir

    def guarded(path):
        if path.name == "lost+found":
            raise PermissionError(13, "Permission denied")
        return iterdir(path)

    monkeypatch.setattr(type(tmp_path), "iterdir", guarded)
    assert Polls(tmp_path)() == ["m"]


def test_changed_labels_are_swapped_in(host):
    pbtxt = 'output { name: "y" label_filename: "labels" }'
    write_triton_model(host.folder, "m", NEGATE, pbtxt, {"labels": "a\nb\nc\nd"})
    host.start(poll_interval="20ms")
    (host.folder / "m" / "labels").write_text("e\nf\ng\nh")
    until(lambda: host.model("m").view.outputs["y"].labels == tuple("efgh"))


def test_a_write_that_begins_during_a_load_is_not_served(host, monkeypatch):
    write_graph(host.folder / "m/1/model.onnx").write_bytes(ONES.tobytes())
    servable = host.start(poll_interval="20ms").repository.servables["m"]
    compile_source, weights = loader.compile_source, host.folder / "m/2/weights.bin"

    def overtaken(*arguments):
        monkeypatch.undo()
        weights.write_bytes(bytes(ONES.nbytes))
        return compile_source(*arguments)

    monkeypatch.setattr(loader, "compile_source", overtaken)
    write_graph(host.folder / "m/2/model.onnx").write_bytes((2 * ONES).tobytes())
    until(lambda: servable.status.has_failed)
    assert "weights.bin changed during the load" in servable.status.reason
    assert host.infer("m", x=ONES).outputs["y"].min() == 1
    weights.write_bytes((3 * ONES).tobytes())
    until(lambda: "2" in servable.sources)
    assert host.infer("m", x=ONES).outputs["y"].min() == 3


def test_start_up_waits_for_weights_that_are_being_written(host, monkeypatch):
    file = write_graph(host.folder / "m/1/model.onnx").open("wb")
    file.truncate(ONES.nbytes)
    poll = Poller.poll

    def finishing(poller):
        if not file.closed:
            with file:
                file.write(ONES.tobytes())
        poll(poller)

    monkeypatch.setattr(Poller, "poll", finishing)
    assert host.start(poll_interval="1h").infer("m", x=ONES).outputs["y"].min() == 1


def test_a_server_is_not_ready_while_a_model_waits_for_its_writer(host, monkeypatch):
    monkeypatch.setattr("trtserve.repository.startup._MAX_FILES_WAIT_S", 0)
    with write_graph(host.folder / "m/1/model.onnx").open("wb") as file:
        file.write(ONES.tobytes())
        file.flush()
        repository = host.start(poll_interval="20ms").repository
        assert repository.why_not_ready == "model 'm' waits for files that are being written"
    until(lambda: repository.why_not_ready is None)
    assert host.infer("m", x=ONES).outputs["y"].min() == 1


def test_a_rollback_does_not_wait_for_zeros_that_have_long_been_there(tmp_path, monkeypatch):
    poll, weights = polling_version_1(tmp_path)
    weights.write_bytes(bytes(ONES.nbytes))
    later = time.time() + 3600
    monkeypatch.setattr("trtserve.repository.watch.time", SimpleNamespace(time=lambda: later))
    assert poll() == ["m"]
