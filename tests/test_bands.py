import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import explorer
from explorer.graph import ops
from explorer.runtime.replay.reference import unsharded_step
from tests.helpers import Step, h100s

LENGTH = 700  # several blocks, and a short last one


def positions():
    return torch.arange(LENGTH)[:, None], torch.arange(LENGTH)[None]


def window(i, j):
    return (j <= i) & (j > i - 100)


@pytest.mark.parametrize(
    ("make_mask", "band"),
    [
        (lambda i, j, keep: window(i, j), (-99, 0)),
        (lambda i, j, keep: window(i, j) & keep[:, None, None], (-99, 0)),
        (lambda i, j, keep: (i - j).abs() <= 64, (-64, 64)),
        (lambda i, j, keep: (i - j < 30) & (i + 5 >= j), (-29, 5)),
        (lambda i, j, keep: torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(), (1 - LENGTH, 0)),
        (lambda i, j, keep: window(i, j) | (j < 4), None),  # the first tokens stay visible
        (lambda i, j, keep: ~window(i, j), None),
        (lambda i, j, keep: j <= 2 * i, None),
        (lambda i, j, keep: i + j < LENGTH, None),
        (lambda i, j, keep: keep[:, None, None], None),
    ],
)
def test_a_band_is_found_and_running_only_it_changes_no_gradient(make_mask, band):
    def step(m, x, keep):
        q, k, v = (t.unflatten(-1, (-1, 8)).transpose(1, 2) for t in m.qkv(x).split([32, 16, 16], -1))
        mask = make_mask(*positions(), keep)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).square().sum()

    model, x = Step(step, qkv=nn.Linear(8, 64, bias=False)), torch.randn(2, LENGTH, 8)
    keep = torch.arange(LENGTH) < torch.tensor([[LENGTH], [400]])
    graph = explorer.capture(model, (x, keep))
    assert {node.args.get("band") for node in graph.nodes if "attention" in node.op} == {band}
    results = {graph.nodes[node].op: tensor for node, tensor in unsharded_step(graph, torch.device("cpu")).items()}
    (loss := model(x, keep)).backward()
    torch.testing.assert_close(results["loss"], loss)
    torch.testing.assert_close(results["gradient"], model.qkv.weight.grad, rtol=1e-4, atol=1e-4)


def test_a_sliding_window_is_priced_by_its_width():
    def attention_time(length, sliding_window):
        config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=sliding_window)
        graph = explorer.capture_hf(config, batch_size=1, seq_len=length, compute_dtype="bf16")
        nodes = explorer.solve(graph, h100s(1), recipe="ddp", software=explorer.Software(attention="flash2")).nodes()
        return nodes.time[nodes.op.isin([ops.ATTENTION, ops.ATTENTION_BACKWARD])].sum()

    windowed = attention_time(32768, 2048)
    assert windowed / attention_time(16384, 2048) == pytest.approx(2, rel=0.1)
    # A mask takes the memory-efficient kernel, at half of FlashAttention-2's rate.
    assert windowed / attention_time(32768, None) == pytest.approx(2 * 2048 / 16384, rel=0.25)
