"""A stand-in for the `tensorrt` module, which launches small kernels. It is not TensorRT.

It has only what the adapter needs to load and run a prebuilt plan. A process gets it by having
`shadow/` on its path.
"""
