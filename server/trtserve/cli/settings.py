"""The flags that stand for server settings."""

import argparse

# Each flag's placeholder and help. Values stay text here: config/server.py checks them.
SETTINGS = {
    "host": ("ADDRESS", "where to listen (default: 127.0.0.1)"),
    "port": ("N", "the HTTP port; 0 picks a free one (default: 8000)"),
    "grpc_port": ("N", "serve gRPC too, on this port"),
    "metrics_port": ("N", "serve /metrics on this port too"),
    "workers": (
        "N",
        "front-end processes, beside one for the models; 0: all in one process (default: auto, "
        "which has some on a GPU with four cores or more)",
    ),
    "device": ("DEVICE", "cpu, cuda:N, or auto: a GPU if one is usable (default: auto)"),
    "backend": (
        "NAME",
        "onnxruntime, tensorrt, tensorrt-rtx or tensorrt-lean (default: by device)",
    ),
    "preset": (
        "NAME",
        "default, high_performance, memory_optimized or debug: defaults for the other settings",
    ),
    "strategy": (
        "NAME",
        "static, on_profile_change or user_managed: how contexts get their memory, for profiles "
        "and models that name none (default: user_managed)",
    ),
    "memory_budget": (
        "SIZE",
        "the most to hold on the device, such as 2GiB, 2GB or 80%% (default: 90%% of what is free)",
    ),
    "streams": (
        "N",
        "how many batches run at once (default: 4; on a CPU at most its cores)",
    ),
    "load": (
        "MODE",
        "all: at start-up; on-demand: at the first request, evicting as needed; explicit: at the "
        "load call (default: all)",
    ),
    "exit_on_error": ("BOOL", "false: if a model fails at start-up, the rest serve"),
    "idle_timeout": ("TIME", "with on-demand, unload a model unused for this long, such as 10min"),
    "max_request_size": (
        "SIZE",
        "the largest request body (default: 64MiB, or less with under 2GiB of memory)",
    ),
    "api_keys": ("FILE", "lines of `infer KEY` or `admin KEY`; all but health then needs one"),
    "allow_remote_admin": ("", "with no keys, take load, unload and shared memory on any address"),
    "allow_client_shm": ("", "take tensors in system shared memory, from those who may load"),
    "allowed_hosts": ("NAME", "further Host names that a loopback server with no keys answers"),
    "peers": ("HOST", "a fleet's replicas, which load, unload and the index then cover"),
    "tls_cert": ("FILE", "a PEM certificate chain, for HTTP and gRPC"),
    "tls_key": ("FILE", "its private key"),
    "read_timeout": ("TIME", "the time that a caller has to send a request (default: 60s)"),
    "load_timeout": ("TIME", "for each step of a load, such as its build (default: 1h)"),
    "watchdog": ("TIME", "a longer run ends the server, as a failed device (default: 5min)"),
    "grace_period": ("TIME", "for accepted requests to finish, after SIGTERM (default: 30s)"),
    "cache_dir": ("DIR", "where compiled models are kept (default: the user's cache folder)"),
    "max_cache_size": ("SIZE", "above this, the build cache drops unused entries (default: 20GiB)"),
    "max_export_memory": ("SIZE", "for a hub model's export (default: 2GiB and 8 times its files)"),
    "triton_metrics": ("", "export Triton's nv_* metrics too"),
    "log_format": ("FORMAT", "plain or json (default: plain)"),
    "log_file": ("FILE", "append the log to this file, in place of standard error"),
    "log_level": ("LEVEL", "debug, info, warning or error (default: info)"),
}
_SWITCHES = ("triton_metrics", "allow_remote_admin", "allow_client_shm")
# Those that `trtserve triton` takes too: Triton has no flag for them.
BESIDE_TRITON = [
    "workers",
    "device",
    "backend",
    "preset",
    "strategy",
    "memory_budget",
    "streams",
    "load",
    "idle_timeout",
    "max_request_size",
    "cache_dir",
    "max_cache_size",
    "log_level",
    "api_keys",
    "allow_remote_admin",
    "allowed_hosts",
    "peers",
    "tls_cert",
    "tls_key",
    "read_timeout",
    "load_timeout",
    "watchdog",
]


def add_settings(parser: argparse.ArgumentParser, names: list[str]) -> None:
    for name in names:
        placeholder, text = SETTINGS[name]
        flag = f"--{name.replace('_', '-')}"
        if name in _SWITCHES:
            parser.add_argument(flag, action="store_const", const="true", help=text)
        elif name in ("allowed_hosts", "peers"):
            parser.add_argument(flag, metavar=placeholder, nargs="+", action="extend", help=text)
        else:
            parser.add_argument(flag, metavar=placeholder, help=text)
