"""TensorRT on a GPU: the only package that imports tensorrt, pycuda, cuda-bindings or NVML."""
