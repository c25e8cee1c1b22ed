"""Work off the notebook's thread, of which only the latest matters."""

import threading
from collections.abc import Callable, Iterator, Sequence

Job = Iterator[None]


class Worker:
    """A job is a generator. At each `yield` it is dropped if a later one has come, and stands back while the workers
    that this one comes `after` are busy."""

    def __init__(self, on_error: Callable[[Exception], None], after: Sequence["Worker"] = ()) -> None:
        self._on_error, self._after = on_error, after
        self._lock = threading.Lock()
        self._next: Job | None = None
        self._idle = threading.Event()
        self._idle.set()

    def submit(self, job: Job) -> None:
        with self._lock:
            self._next = job
            if self._idle.is_set():
                self._idle.clear()
                # Not a daemon: one that is inside the solver when Python exits would abort the process.
                threading.Thread(target=self._run, name="explorer").start()

    def cancel(self) -> None:
        with self._lock:
            self._next = None if self._idle.is_set() else iter(())

    def wait(self) -> None:
        self._idle.wait()

    def _run(self) -> None:
        while True:
            with self._lock:
                job, self._next = self._next, None
                if job is None:
                    self._idle.set()
                    return
            try:
                for _ in job:
                    for other in self._after:
                        other.wait()
                    if self._next is not None or not threading.main_thread().is_alive():
                        break
            except Exception as error:
                self._on_error(error)
