"""The pieces of PromQL that the panels share."""

INSTANCE = 'instance=~"$instance"'
DEVICE = f'{INSTANCE}, device=~"$device"'
MODEL = f'{INSTANCE}, model=~"$model"'  # requests and loads are counted for no one device
MODEL_ON_DEVICE = f'{DEVICE}, model=~"$model"'
FAILED = f'{MODEL}, outcome!="success"'
# Ranked once, over the whole range. Ranked at each step, any number of models could be drawn.
WHOLE_RANGE = "[$__range] @ end()"


def device(figure: str) -> str:
    return f"trtserve_device_memory_{figure}_bytes{{{DEVICE}}}"


def held(figure: str, level: str = "model") -> str:
    return f"trtserve_{level}_memory_{figure}_bytes{{{MODEL_ON_DEVICE}}}"


def rate(counter: str, labels: str = MODEL, by: str = "") -> str:
    total = f"sum by ({by}) " if by else "sum"
    return f"{total}(rate(trtserve_{counter}{{{labels}}}[$__rate_interval]))"


def lately(counter: str, labels: str, by: str) -> str:
    """How often a rare thing has happened. At each step, a rate would be a tiny fraction."""
    return f"round(sum by ({by}) (increase(trtserve_{counter}{{{labels}}}[15m])))"


def most_counted(counter: str, labels: str = MODEL, by: str = "model") -> str:
    return f"topk(10, sum by ({by}) (increase(trtserve_{counter}{{{labels}}}{WHOLE_RANGE})) > 0)"


def most_held(gauge: str, by: str = "model") -> str:
    return f"topk(10, sum by ({by}) (sum_over_time({gauge}{WHOLE_RANGE})) > 0)"


def top_levels(gauge: str, by: str = "model") -> str:
    return f"sum by ({by}) ({gauge}) and {most_held(gauge, by)}"


def top_rates(counter: str, labels: str = MODEL, by: str = "model") -> str:
    return f"{rate(counter, labels, by)} and {most_counted(counter, labels, by)}"


def percentile(percent: int, histogram: str, by: str = "le") -> str:
    return f"histogram_quantile({percent / 100}, {rate(f'{histogram}_bucket', by=by)})"
