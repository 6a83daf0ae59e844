"""One enqueued inference: where its tensors are, and what it does when its turn comes."""

import ctypes
import threading
from contextlib import ExitStack

import numpy as np
from fake_gpu import memory, streams
from fake_gpu.device import gpu

from fake_trt.calls import CallError, Held, call_back
from fake_trt.interfaces import Dims, ErrorCodeTRT

SCRIBBLE = np.uint8(0xA5)
SHAPE_ERROR = "Internal Error (IShuffleLayer: reshape would change volume 6 to 8.)"


class Run:
    """Holds no reference to its context, so that queued work does not keep one alive."""

    def __init__(self, model, profile, shapes, values, addresses, allocators):
        self.model, self.profile, self.shapes, self.values = model, profile, shapes, values
        self.output_shapes = model.output_shapes(shapes, values)
        self.addresses, self.allocators = addresses, dict(allocators)
        self.results, self.temporaries = None, []
        for name in model.tensors:
            if not addresses.get(name) and allocators.get(name) is None:
                raise gpu.misuse(f"an enqueue with no address for {name}")
        self.inputs = {
            name: self.locate(name, addresses[name], shapes[name])
            for name in model.inputs
            if name not in values
        }

    def locate(self, name, address, shape):
        size = self.model.tensors[name].nbytes(shape)
        return memory.find(address, size, f"the tensor {name}") if size else None

    def first_value(self):
        name, span = next(iter(self.inputs.items()), (None, None))
        return span and span.read().view(self.model.inputs[name].dtype)[0]

    def compute(self):
        arrays = {}
        for name, tensor in self.model.inputs.items():
            if span := self.inputs.get(name):
                flat = span.read().view(tensor.dtype)
            else:
                flat = np.array(self.values.get(name, []), tensor.dtype)
            if gpu.fault_on_value is not None and flat[:1].tolist() == [gpu.fault_on_value]:
                gpu.fault(700)
            if self.model.data_dependent and flat[:1].tolist() == [gpu.refuse_on_value]:
                raise CallError(SHAPE_ERROR, ErrorCodeTRT.FAILED_EXECUTION)
            if flat[:1].tolist() == [gpu.hang_on_value]:
                threading.Event().wait()
            while flat[:1].tolist() == [gpu.freeze_on_value]:
                ctypes.PyDLL(None).pause()  # it keeps the GIL
            arrays[name] = flat.reshape(self.shapes[name])
        try:
            return self.model.run(arrays, self.profile)
        except CallError:  # Bad data, such as an index out of range. A device would not notice.
            gpu.count(undefined_runs=1)
            return {
                name: np.zeros([max(size, 0) for size in shape], self.model.outputs[name].dtype)
                for name, shape in self.output_shapes.items()
            }

    def compute_now(self, queue, allocator):
        """Sizes that depend on the data make the enqueue wait for the stream."""
        queue.drain()
        size = sum(span.stop - span.start for span in self.inputs.values() if span)
        with ExitStack() as held:
            temporaries = [Held(allocator, size + 256)]
            held.callback(temporaries[0].release)
            self.results = self.compute()
            found = sum(result.size for result in self.results.values())
            temporaries.append(Held(allocator, found * gpu.temporary_bytes_per_value + 256))
            held.callback(temporaries[1].release)
            spans = [each.span for each in temporaries]
            others = filter(None, [spans[0], *self.inputs.values()])
            if any(spans[1].overlaps(other) for other in others):
                raise gpu.misuse("a temporary overlaps other memory of its run")
            for span in spans:
                span.write(SCRIBBLE)
            self.temporaries = spans
        gpu.need_health()
        self.output_shapes = {name: result.shape for name, result in self.results.items()}

    def place(self, name, queue):
        address, shape = self.addresses.get(name, 0), self.output_shapes[name]
        if (allocator := self.allocators.get(name)) is not None:
            request = (name, address, max(self.model.outputs[name].nbytes(shape), 1), 512)
            if hasattr(allocator, "reallocate_output_async"):
                address = call_back(allocator, "reallocate_output_async", *request, queue.handle)
            else:
                address = call_back(allocator, "reallocate_output", *request)
            if not address:
                raise CallError(f"No memory for the output {name}.", ErrorCodeTRT.FAILED_ALLOCATION)
            if address % 512:
                raise gpu.misuse(f"the address of {name} is misaligned")
            gpu.count(output_allocations=1)
            dims = Dims(shape)
            call_back(allocator, "notify_shape", name, dims)
            dims._sizes = None  # It was only lent.
        return self.locate(name, address, shape)

    def bind(self, queue, activation, weights, persistent):
        self.activation = activation
        self.outputs = {name: self.place(name, queue) for name in self.model.outputs}
        self.addresses = self.allocators = None
        reads = [*filter(None, self.inputs.values()), *weights]
        writes = [*filter(None, self.outputs.values()), *persistent]
        if any(span.block.freed for span in [*reads, *writes, activation]):
            raise gpu.misuse("memory was freed while TensorRT held it")
        # The kernels that are still to come read the temporaries, though TensorRT has freed them.
        reads += [span for span in self.temporaries if not span.block.freed]
        for index, span in enumerate(spans := [activation, *writes]):
            if any(span.overlaps(other) for other in [*reads, *spans[:index]]):
                raise gpu.misuse("a run's activation block, inputs and outputs overlap")
        return streams.Work("run", self.execute, reads, spans)

    def execute(self):
        self.activation.write(SCRIBBLE)
        for name, result in (self.results or self.compute()).items():
            if result.shape != self.output_shapes[name]:
                gpu.misuse(f"the double cannot foresee the shape of {name}: the data decides it")
            elif (span := self.outputs[name]) and name != gpu.unwritten_output:
                span.write(np.ascontiguousarray(result).reshape(-1).view(np.uint8))
