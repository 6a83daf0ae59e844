"""Sends pictures to the `ocr` pipeline, prints their lines, and compares them with rapidocr's own.

Run it with `make example-ocr`, which gives it a server for as long as it needs one.
"""

import argparse
import http.client
import json
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR

MODELS = Path(__file__).parent / "models"
LINES = [
    "Reading a page on the server",
    "A Python step decodes the picture and scales it.",
    "The detector finds where the lines are.",
    "A second Python step cuts them out,",
    "and calls two more engines to read them.",
    "Only the file goes in, and only text comes back.",
    "Invoice 2048: 17 items, $365.90 in all",
]


def draw_page(path):
    page = Image.new("RGB", (1000, 760), "white")
    font = ImageFont.load_default(size=36)
    ImageDraw.Draw(page).text((70, 70), "\n".join(LINES), fill="black", font=font, spacing=56)
    page.save(path)
    return path


@contextmanager
def serving(program):
    """Starts a server on a free port of this machine, and yields its address once it is ready."""
    command = [program, "serve", MODELS, "--port", "0", "--log-format", "json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log, url = [], None
            for line in server.stderr:
                record = json.loads(line) if line.startswith("{") else {"message": line.rstrip()}
                log.append(record["message"])
                url = record.get("url", url)
                if record["message"].startswith("ready"):
                    break
            else:
                sys.exit("\n".join(["the server didn't start:", *log]))
            threading.Thread(target=server.stderr.read).start()  # or a full pipe would stop it
            yield url
        finally:
            server.terminate()


def ask(url, picture):
    """Returns the outputs by name, and the sizes of the request's body and the response's."""
    # The protocol's binary form: JSON, and then the tensor, in which a length leads each element.
    data = len(picture).to_bytes(4, "little") + picture
    tensor = {"name": "picture", "datatype": "BYTES", "shape": [1]}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]})
    body, headers = head.encode() + data, {"Inference-Header-Content-Length": len(head)}

    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=300)
    try:
        connection.request("POST", "/v2/models/ocr/infer", body, headers)
        response = connection.getresponse()
        answer = response.read()
    except OSError as error:
        sys.exit(f"no answer from {url}: {error}\nIs `make serve-ocr` running, and ready?")
    if response.status != 200:
        sys.exit(f"the server answered {response.status}: {json.loads(answer)['error']}")
    return {x["name"]: x["data"] for x in json.loads(answer)["outputs"]}, len(body), len(answer)


def compare(url, library, path):
    outputs, sent, received = ask(url, path.read_bytes())
    for score, text in zip(outputs["scores"], outputs["texts"], strict=True):
        print(f"{score:4.2f}  {text}")
    print(f"{path.name}: sent {sent:,} bytes, and received {received:,}")
    expected = list(library(path).txts or ())
    if outputs["texts"] != expected:
        sys.exit("\n".join(["but rapidocr itself reads:", *expected]))
    print(f"rapidocr itself reads the same {len(expected)} lines")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="*", type=Path, help="by default, a page that it draws")
    parser.add_argument("--url", help="a running server, such as 127.0.0.1:8000")
    parser.add_argument("--trtserve", default="trtserve", help="what to start, without --url")
    options = parser.parse_args()
    if missing := [path for path in options.pictures if not path.is_file()]:
        parser.error(f"{missing[0]} is not a file")

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # rapidocr imports ONNX Runtime at its first picture
    library = RapidOCR(params={"Global.log_level": "error"})
    server = nullcontext(options.url) if options.url else serving(options.trtserve)
    with server as url, tempfile.TemporaryDirectory() as folder:
        for path in options.pictures or [draw_page(Path(folder, "page.png"))]:
            compare(url, library, path)


if __name__ == "__main__":
    main()
