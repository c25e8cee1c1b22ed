"""What differs between a GPU and a CPU: the background stream, the clock, and the tf32 switch."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Work = Callable[[], dict[int, Tensor]]  # gives tensors by buffer


class Background:
    """Runs work in order beside the compute: on a CUDA stream, or on a thread.

    On CUDA no tensor needs `record_stream`. Each piece of work first waits for the compute stream, so memory that
    was freed there is idle by then; and the program frees a source only after the compute stream has waited for it.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1)

    def start(self, work: Work) -> Work:
        """Returns the function that waits for the result."""
        if self._stream is None:
            return self._thread.submit(_on_thread, work, torch.is_inference_mode_enabled()).result
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = work()
            done = self._stream.record_event()

        def wait() -> dict[int, Tensor]:
            torch.cuda.current_stream().wait_event(done)
            return result

        return wait


def _on_thread(work: Work, inference: bool) -> dict[int, Tensor]:
    """Each thread has its own autograd mode."""
    with torch.inference_mode(inference), torch.no_grad():
        return work()


class Clock:
    """Marks on the current stream, read once the device has caught up."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"

    def mark(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, start: Any, end: Any) -> float:
        if not self._cuda:
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000


@contextmanager
def tf32_set_to(enabled: bool) -> Iterator[None]:
    """Uses `fp32_precision` alone: torch raises on reading `allow_tf32` once the two have been mixed."""
    switches: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "tf32" if enabled else "ieee"
        yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value
