"""Where each difference in docs/reference/triton-differences.md shows, by its id there.

A rule is two globs: of a request's name, and of a line `place: Triton's -> ours`. Each rule must
match in every run.
"""


def each(names, *lines):
    return [(name, line) for name in names.split("|") for line in lines]


def status(names, theirs, ours):
    """A number is HTTP's, and a name is gRPC's."""
    protocol, quote = ("http", "") if isinstance(theirs, int) else ("grpc", '"')
    line = f"status: {quote}{theirs}{quote} -> {quote}{ours}{quote}"
    return [(f"{protocol} {name}", line) for name in names.split("|")]


KNOWN = {
    "out-of-range": status("out of range *", 200, 400)
    + status("typed out of range", "OK", "INVALID_ARGUMENT"),
    "ragged": status("ragged data", 200, 400),
    "not-utf8": status("not UTF-8 to JSON", 200, 400),
    "no-body": status("empty body|* request, corrupt", 200, 400),
    "extra-raw": status("raw entry extra", "OK", "INVALID_ARGUMENT"),
    "padded-json": status("padded to 64 MiB", 200, 413),
    "timeout": status("timeout that the config doesn't allow", 200, 503)
    + status("timeout that the config doesn't allow", "OK", "UNAVAILABLE"),
    "version-names": status("* version 01", 200, 404)
    + status("stats version 01", 200, 400)
    + status("stats version x", 404, 400)
    + status("* version x|* version -1", "INVALID_ARGUMENT", "NOT_FOUND")
    + status("ready version x|ready version -1", "INVALID_ARGUMENT", "OK"),
    "half-floats": status("?[PF]16 in JSON|?[PF]16 to JSON|classification of FP16", 400, 200),
    "parameters": status("parameter nested|parameter triton_*", 400, 200)
    + status("parameter triton_*", "INVALID_ARGUMENT", "OK"),
    "nulls": status("null *", 500, 200),
    "empty-tensors": status("batch of 0", 400, 200)
    + status("typed empty", "INVALID_ARGUMENT", "OK"),
    "raw": status("raw, BYTES of any length|raw, optional input", 400, 200),
    "paths": status("server /v2/", 404, 200) + status("path with escapes", 400, 200),
    "head": status("method HEAD", 405, 200),
    "malformed": status("malformed *|classification -1|classification '2'", 500, 400)
    + status("parameter priority *|parameter timeout *|generate * a string", 500, 400),
    "required-input": status("optional alone", 500, 400),
    "failed-load": status("load of nothing|load of bad_config|load with a* config*", 500, 400)
    + status("load of nothing|load of bad_config", "INTERNAL", "INVALID_ARGUMENT"),
    "override": status("infer without the override", 200, 400),
    "readiness": status("server ready after failed loads", 400, 200)
    + each("grpc server ready after failed loads", "body.ready: absent -> true"),
    "index": each("* index*", "body.*bad_config.state: absent -> *UNAVAILABLE*")
    + each("* index*", "body.*bad_config.reason: absent -> *")
    + each("http index after an unload|grpc index", "body.*bad_file: * -> absent")
    + each("http index after an unload|grpc index", 'body.*bad_file/1: absent -> *"unloaded"*'),
    "default-encoding": each("http Accept-Encoding gzip, deflate*", 'encoding: "gzip" -> absent'),
    "health-bodies": each(
        "http server /v2/health/*|http *ready*",
        "body: absent -> {*: true}",
        'type: absent -> "application/json"',
    )
    + each(
        "http server live after a failed start", "body: absent -> {*: true}", "type: absent -> *"
    )
    + each("http server ready after a failed start", 'body: absent -> {"error": *'),
    "v1-errors": each("http path /v1", 'body.error: "Not Found" -> {*"message": "Not Found*'),
    "server-name": each("* server *", 'body.name: "triton" -> "trtserve"'),
    "metadata-keys": each(
        "http metadata *",
        *(
            f"body.{key}: absent -> *"
            for key in ("batching", "optional_inputs", "precision", "profiles")
        ),
    )
    + each(
        "http pipeline metadata *",
        *(f"body.{key}: absent -> *" for key in ("batching", "optional_inputs", "profiles")),
    ),
    "generate-errors": status("generate count* [03]", 200, 400)
    + status("generate_stream raises", 400, 500),
    "step-datatype": status("pipeline starts_lying", 400, 500),
    "step-timeout": each("http pipeline telling much", "body.outputs.y.data: * 9000000, * -> *"),
    "ensemble-parameters": each("* pipeline *", 'body.parameters: {"sequence_end": * -> absent')
    + each("* pipeline *|http generate*", "body.*sequence_*: * -> absent"),
    "stream-end": each("grpc pipeline stream * and the end", 'body.?.model_version: absent -> "1"'),
    "pipeline-stats": each("http pipeline stats *", "body.*.compute_*put.ns: * -> 0")
    + each("http pipeline stats failing", "body.*.fail.count: 2 -> 1")
    + each(
        "http pipeline stats raises",
        *(f"body.*.{key}: * -> *" for key in ("batch_stats", "execution_count", "last_inference")),
    ),
    "instances": each(
        "* config *",
        "body.*instance_group.0.count: * -> *",
        'body.*instance_group.0.name: "ranked_0" -> "ranked"',
    ),
    "merging": each("http config unbatched", "body.dynamic_batching: absent -> *"),
    "pinned-memory": each("* config *", "body.*optimization: *input_pinned_memory* -> absent")
    + each("http metrics *", "body.nv_pinned_memory_pool_*: * -> absent"),
    "full-queue": each("http metrics after a full queue", '*reason="OTHER"*: 0.0 -> 1.0'),
    "stream-errors": each(
        "grpc stream past *", 'body.1.parameters: absent -> {"triton_final_response": *'
    ),
    "shared-memory": status("shared memory, * unregister", 200, 501)
    + status("shared memory, register", 500, 501)
    + status("shared memory, output", 404, 501)
    + status("shared memory, * unregister", "OK", "UNIMPLEMENTED")
    + each("* server *", "body.extensions.*_shared_memory: true -> absent"),
    "trace-logging": status("trace *|logging *", 200, 501)
    + status("trace *|logging *", "OK", "UNIMPLEMENTED")
    + each("* server *", *(f"body.extensions.{x}: true -> absent" for x in ("trace", "logging"))),
    "upload": status("load with a file", 500, 501),
    "backend": each("* metadata *|* config *", 'body.*platform: * -> "onnxruntime_onnx"')
    + each(
        "* config *",
        'body.*backend: "python" -> "onnxruntime"',
        'body.*default_model_filename: "model.py" -> "model.onnx"',
    )
    + each("* stats *", "body.*.memory_usage: * -> *byte_size*"),
    "old-ready": status("ready *", 400, 404) + status("ready unloaded version", 400, 503),
    "old-outputs": status("outputs twice", 200, 400)
    + status("outputs twice", "OK", "INVALID_ARGUMENT"),
    "old-header": each("http header length x", "body.error: lacks 'input byte size mismatch'"),
    "old-stream": status("stream that ends at an error", "OK", "INVALID_ARGUMENT"),
    "old-config": each("http pipeline config *", "body.*.max_inflight_requests: absent -> 0"),
    "old-metrics": each("http metrics *", "body.nv_model_load_duration_secs: absent -> *"),
}
