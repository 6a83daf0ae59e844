"""Writes request bodies, and counts the steps that a codec takes over them."""


def body_with(data, datatype="INT8", count=2, rest=""):
    entry = f'"name":"x","datatype":"{datatype}","shape":[{count}],"data":{data}'
    return f'{{"inputs":[{{{entry}}}]{rest}}}'.encode()


def run(steps):
    """Its result, and how many steps it took."""
    count = 0
    try:
        while True:
            count += 1
            next(steps)
    except StopIteration as end:
        return end.value, count
