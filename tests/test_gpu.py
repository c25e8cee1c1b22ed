"""Run these with `make test-gpu` on a machine with CUDA. They replay a saved plan, so they need no solver."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import explorer
from explorer.runtime import attention

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
PLAN = Path(__file__).parent / "data" / "plan-v1.json"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("masked", [False, True])
def test_fused_attention_and_its_backward(dtype, masked):
    q, k, v = (torch.randn(2, heads, 50, 32, device="cuda", dtype=dtype, requires_grad=True) for heads in (4, 2, 2))
    mask = torch.rand(2, 1, 50, 50, device="cuda") < 0.8 if masked else None
    options = {"dropout_p": 0.0, "is_causal": not masked, "scale": None}
    expected = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)
    grad = torch.randn_like(expected)
    with torch.no_grad():
        out, lse = attention.attention(q, k, v, mask, **options)
        grads = attention.attention_backward(grad, q, k, v, mask, out, lse, False, **options)
    tolerance = 1e-3 if dtype == torch.float32 else 5e-2
    torch.testing.assert_close(
        [out, *grads], [expected, *torch.autograd.grad(expected, (q, k, v), grad)], atol=tolerance, rtol=tolerance
    )


def test_one_gpu_plays_one_rank():
    run = explorer.run_on_gpus(explorer.load(PLAN), mode="one_rank")
    assert run.device == torch.cuda.get_device_name() and run.tf32 and run.step_time > 0


@pytest.mark.skipif(torch.cuda.device_count() < 4, reason="needs four CUDA GPUs")
def test_all_ranks_over_nccl():
    assert explorer.run_on_gpus(explorer.load(PLAN), check=True).max_error < 2e-2  # the plan uses tf32
