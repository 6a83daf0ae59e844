"""A context's CUDA graph: when it is captured, and when it is dropped."""

from collections.abc import Callable

from trtserve.backends.tensorrt.calls import Calls
from trtserve.backends.tensorrt.capture_gate import GATE
from trtserve.backends.tensorrt.driver import Graph
from trtserve.backends.tensorrt.shared import Shared

# TensorRT needs one after any change. The second shows that nothing is allocated any more.
_PLAIN_RUNS_BEFORE_CAPTURE = 2
_MAX_FAILED_CAPTURES = 3  # in a row


class Replay:
    """It keeps no reference to TensorRT's context, which must go when its owner lets it."""

    def __init__(self, shared: Shared, *, is_wanted: bool) -> None:
        self.graph: Graph | None = None
        self._shared = shared
        self._is_wanted = is_wanted
        self._plain_runs = 0  # since the last change
        self._has_tried = False  # likewise

    @property
    def is_due(self) -> bool:
        is_warm = self._is_wanted and self._plain_runs >= _PLAIN_RUNS_BEFORE_CAPTURE
        return is_warm and not self._has_tried and self.graph is None and self._shared.captures

    def count_plain_run(self, *, has_allocated: bool) -> None:
        # A graph would replay with the addresses of memory that this run took and gave back.
        self._plain_runs = 1 if has_allocated else self._plain_runs + 1

    def capture(
        self, stream_handle: int, can_capture: bool, enqueue: Callable[[], bool], calls: Calls
    ) -> None:
        """It is put off while another thread would break it."""
        with GATE.capturing() as may_capture:
            if may_capture:
                self._capture(stream_handle, can_capture, enqueue, calls)

    def _capture(
        self, stream_handle: int, can_capture: bool, enqueue: Callable[[], bool], calls: Calls
    ) -> None:
        """A failure leaves no graph, and no trace in `calls`."""
        shared, draw, self._has_tried = self._shared, calls.draw, True
        reservation, draw.reservation = draw.reservation, None  # nothing may be allocated in it
        if can_capture:
            self.graph = Graph.capture(
                stream_handle, lambda: enqueue() and not (calls.reports or draw.missing_bytes)
            )
        shared.failed_captures = 0 if self.graph else shared.failed_captures + 1
        if shared.failed_captures >= _MAX_FAILED_CAPTURES:
            cause = calls.reports[0].text if calls.reports else "it can't be captured"
            shared.stop_capturing(cause)
        calls.reports.clear()
        draw.reservation, draw.missing_bytes = reservation, 0

    def drop(self) -> None:
        """After any change of profile, shape or address."""
        if self.graph:
            self.graph.close()
        self.graph, self._plain_runs, self._has_tried = None, 0, False
