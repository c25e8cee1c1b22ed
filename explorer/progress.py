"""A progress bar for work that turns out to be slow, in a notebook or a terminal."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

DELAY = 2.0  # seconds of work before the bar appears
_REFRESH = 0.25
_shown = threading.Lock()  # held by the outermost work, which alone has a bar


class Progress:
    def __init__(self) -> None:
        self.done = 0
        self.stage = ""

    def advance(self, stage: str = "") -> None:
        self.done += 1
        self.stage = stage


@contextmanager
def progress(title: str, total: int) -> Iterator[Progress]:
    """A thread draws the bar, so that it appears and ticks during one long step too."""
    state, finished = Progress(), threading.Event()
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not watched or threading.current_thread() is not threading.main_thread() or not _shown.acquire(blocking=False):
        yield state
        return
    drawer = threading.Thread(target=_draw, args=(title, total, state, finished), daemon=True)
    try:
        drawer.start()
        yield state
    finally:
        finished.set()
        _shown.release()
        drawer.join()


def _draw(title: str, total: int, state: Progress, finished: threading.Event) -> None:
    began = time.time()
    if finished.wait(DELAY):
        return
    from tqdm.auto import tqdm

    form = "{desc} {bar} {n_fmt}/{total_fmt} [{elapsed}{postfix}]"
    bar: Any = tqdm(desc=title, total=total, leave=False, bar_format=form)
    bar.start_t = began
    while not finished.is_set():
        bar.n = min(state.done, total)
        bar.set_postfix_str(state.stage)
        finished.wait(_REFRESH)
    bar.n = total  # a notebook keeps an unfinished bar, in red
    bar.close()
