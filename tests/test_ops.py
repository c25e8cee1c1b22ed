"""Each layer keeps its own table of ops. None may lack one."""

from pathlib import Path

import torch

import explorer
from explorer.graph import ops
from explorer.hardware.work import WORK
from explorer.runtime.kernels.dispatch import KERNELS
from explorer.sharding.signature import RULES

TABLES = {"a signature": RULES, "a price": WORK, "a kernel": KERNELS}


def missing():
    named = ops.OWN | {op for table in TABLES.values() for op in table if op.startswith("explorer.")}
    lacks = [f"{op} lacks {what}" for op in named for what, table in TABLES.items() if op not in table]
    lacks += [f"{op} lacks a constant in graph/ops.py" for op in named - ops.OWN]
    # torch's ops bring their own kernels, and those with no FLOPs to count are priced by their memory traffic.
    lacks += [f"{op} lacks a price" for op in ops.CONTRACTIONS - ops.OWN - WORK.keys()]
    theirs = [op for op in RULES if op.startswith("aten.")]
    return sorted(lacks + [f"{op} lacks a kernel" for op in theirs if not hasattr(torch.ops.aten, op.split(".")[1])])


def test_every_op_has_a_signature_a_price_and_a_kernel():
    assert missing() == []


def test_an_op_that_is_left_out_of_a_table_shows(monkeypatch):
    monkeypatch.delitem(WORK, ops.PICK)
    monkeypatch.setattr(ops, "OWN", ops.OWN | {"explorer.new"})
    assert missing() == [*(f"explorer.new lacks {what}" for what in sorted(TABLES)), "explorer.pick lacks a price"]


def test_our_ops_are_named_only_by_their_constants():
    sources = [path for path in Path(explorer.__file__).parent.rglob("*.py") if path.name != "ops.py"]
    assert [(path.name, op) for path in sources for op in ops.OWN if f'"{op}"' in path.read_text("utf-8")] == []
