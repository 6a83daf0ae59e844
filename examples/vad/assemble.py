"""Completes the repository in models/ from the silero-vad wheel that is installed in .silero/.

Silero's model has its batch on axis 1 of the state, and leaves it to the caller to put the end of
the last chunk before each new one. The server batches on axis 0, and keeps only what a model gives
back. So this puts a few nodes around the graph, and changes nothing inside it.
"""

import sys
from pathlib import Path

import onnx
import onnx.parser

HERE = Path(__file__).parent
ORIGINAL = HERE / ".silero/silero_vad/data/silero_vad.onnx"
WRAPPED = HERE / "models/vad/1/model.onnx"

# The original's nodes go in place of `Silero`, whose arguments have the original's names.
WRAPPER = """
vad (float[batch, 512] audio, float[batch, 64] context, float[batch, 2, 128] memory)
=> (float[batch, 1] speech, float[batch, 64] next_context, float[batch, 2, 128] next_memory)
{
    sr = Constant <value = int64 {16000}> ()
    input = Concat <axis = 1> (context, audio)
    state = Transpose <perm = [1, 0, 2]> (memory)

    output, stateN = Silero (input, state, sr)

    speech = Identity (output)
    next_memory = Transpose <perm = [1, 0, 2]> (stateN)
    last_64 = Constant <value = int64[1] {-64}> ()
    chunk_end = Constant <value = int64[1] {512}> ()
    time_axis = Constant <value = int64[1] {1}> ()
    next_context = Slice (audio, last_64, chunk_end, time_axis)
}
"""


def wrap(original: onnx.ModelProto) -> onnx.ModelProto:
    wrapper = onnx.parser.parse_graph(WRAPPER)
    nodes = [
        each
        for node in wrapper.node
        for each in (original.graph.node if node.op_type == "Silero" else [node])
    ]
    graph = onnx.helper.make_graph(
        nodes, wrapper.name, wrapper.input, wrapper.output, original.graph.initializer
    )
    return onnx.helper.make_model(
        graph, ir_version=original.ir_version, opset_imports=original.opset_import
    )


def main() -> None:
    if not ORIGINAL.is_file():
        sys.exit(f"{ORIGINAL} is missing. `make example-vad` installs it.")
    model = wrap(onnx.load(ORIGINAL))
    onnx.checker.check_model(model)
    WRAPPED.parent.mkdir(exist_ok=True)
    onnx.save(model, WRAPPED)


if __name__ == "__main__":
    main()
