"""Slow work shows a bar, and stops when it is interrupted."""

import gc
import io
import os
import signal
import sys
import threading
import time

import highspy
import pytest

import explorer
from explorer import progress
from tests.helpers import h100s, mlp_graph


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_only_slow_work_shows_a_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setattr(progress, "DELAY", 1000)
    with progress.progress("Quick", 2):
        pass
    monkeypatch.setattr(progress, "DELAY", 0)
    with progress.progress("Slow", 2) as bar, progress.progress("Inner", 5):
        bar.advance("second half")
        deadline = time.monotonic() + 60
        while "second half" not in screen.getvalue() and time.monotonic() < deadline:
            time.sleep(0.05)
    shown = screen.getvalue()
    assert "Slow" in shown and "1/2" in shown and "Quick" not in shown and "Inner" not in shown


def test_an_interrupt_stops_highs_and_the_next_solve_works(monkeypatch):
    run, statuses = highspy.Highs.run, []

    def interrupted(solver):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        result = run(solver)
        statuses.append(solver.getModelStatus())
        return result

    graph = mlp_graph(512, *[512] * 4)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(highspy.Highs, "run", interrupted)
        explorer.solve(graph, h100s(2, 2, 2), exhaustive=True)
    assert statuses == [highspy.HighsModelStatus.kTimeLimit] and gc.isenabled()
    assert explorer.solve(mlp_graph(8, 8, 8), h100s(2)).step_time > 0
