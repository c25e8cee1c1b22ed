"""What import-linter can't hold, and what a move of files would break without a word."""

import ast
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch

import explorer
from explorer import deferred
from explorer.runtime.collectives.redistribute import Collectives
from explorer.runtime.launch import watchdog
from tests.helpers import Step


def test_no_two_classes_have_one_name():
    modules = [ast.parse(path.read_text("utf-8")) for path in Path(explorer.__file__).parent.rglob("*.py")]
    names = Counter(node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_deferred_name_is_where_the_stub_says():
    assert {name: getattr(deferred, name).__module__ for name in deferred._homes()} == deferred._homes() != {}
    with pytest.raises(AttributeError):
        deferred.solve  # noqa: B018


def test_a_node_names_the_models_line_and_not_ours_or_the_callers():
    graph = explorer.capture(Step(lambda m, x: m.fc(x).sum(), fc=torch.nn.Linear(4, 4)), torch.ones(2, 4))
    assert {node.source.split(":")[0] for node in graph.nodes if node.is_op} == {"test_layout.py"}
    graph = explorer.capture(torch.nn.Linear(4, 4), torch.ones(2, 4))
    assert {node.source.split(":")[0] for node in graph.nodes if node.is_op} == {"linear.py"}


def test_a_hang_report_shows_a_thread_that_is_in_a_collective():
    entered, done = threading.Event(), threading.Event()

    class Stuck:
        def around(self, kind, nbytes):
            entered.set()
            done.wait(30)
            raise SystemExit

    def reduce():
        with pytest.raises(SystemExit):
            Collectives.all_reduce(Stuck(), (0,), torch.ones(1))

    (thread := threading.Thread(target=reduce)).start()
    assert entered.wait(30)
    report = watchdog._stacks()
    done.set()
    thread.join()
    assert "in all_reduce" in report
