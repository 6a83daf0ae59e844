"""Turns a line of Triton's flags into settings, in this process."""

import argparse

from trtserve.cli import triton
from trtserve.config.flags import load_server_config


def translated(line):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    triton.add_flags(parser)
    parser.add_argument("--load")
    return triton.translate(parser.parse_args(line.split()))


def settings(line="", path=None, environ=()):
    found = translated(line)
    config = load_server_config(path, found.settings, dict(environ), found.defaults)
    return found.finish(config)
