"""No caller gets a label from a file that doesn't have one line for each class."""

import pytest

from tests.support.harness import run_command, serving, tensor, write_model
from tests.support.triton_models import NEGATE, SEQUENCES

FOUR, FIVE = "a\nb\nc\nd\n", "background\na\nb\nc\nd\n"
# By name: the model, its labels, its output's dims, and the label of class 1 in a row of four.
MODELS = {
    "right": (NEGATE, FOUR, None, "b"),
    "blank_ending": (NEGATE, FOUR + "\n \n", None, "b"),
    "old_mac": (NEGATE, FOUR.replace("\n", "\r"), None, "b"),
    "long": (NEGATE, FIVE, None, None),
    "short": (NEGATE, "b\nc\nd\n\n", None, None),
    "open_config": (NEGATE, FIVE, [-1], None),
    "open_right": (SEQUENCES, FOUR, None, "b"),
    "open_long": (SEQUENCES, FIVE, None, None),
    "varying": (SEQUENCES, FOUR + "e\n", [-1], "b"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    for name, (model, labels, dims, _) in MODELS.items():
        write_model(folder, name, model, {"outputs": {"y": {"labels": "l.txt", "dims": dims}}})
        (folder / name / "l.txt").write_bytes(labels.encode())
    return folder


def test_labels_come_only_from_a_file_that_fits(folder):
    row = tensor("x", "FP32", [1, 4], [0, -1, 0, 0])
    outputs = [{"name": "y", "parameters": {"classification": 1}}]
    with serving(folder) as server:
        for name, (*_, label) in MODELS.items():
            (found,) = server.post(name, row, outputs=outputs).json()["outputs"][0]["data"]
            assert found == (f"1.000000:1:{label}" if label else "1.000000:1"), name
        assert "has 5 labels, and 'y' has 4 classes" in "".join(server.log)


def test_check_gives_both_counts(folder):
    result = run_command("check", folder)
    assert result.returncode == 1
    for name, count in {"long": 5, "short": 3, "open_config": 5}.items():
        assert f"{name}/l.txt has {count} labels, and 'y' has 4 classes" in result.stdout
    assert result.stdout.count(": invalid") == 3
