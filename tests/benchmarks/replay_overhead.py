"""A replayed step on one CPU rank against eager PyTorch's: `python -m tests.benchmarks.replay_overhead [MODEL ...]`.

Both run in one process on one thread, turn by turn, with the same weights and a fused AdamW. The target is 1.1.
"""

import statistics
import sys
import time
from functools import partial

import torch
import transformers
from torch import nn

import explorer
from explorer.runtime.launch.spawn import on_ranks
from explorer.runtime.replay.stepper import Stepper
from tests.helpers import Step, mlp

TARGET, ROUNDS = 1.1, 11


def _language(kind, config):
    tokens = torch.randint(config.vocab_size, (4, 128))
    return kind(config), (), {"input_ids": tokens, "labels": tokens}


def llama():
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(vocab_size=4096, num_hidden_layers=4, use_cache=False, **sizes)
    return _language(transformers.LlamaForCausalLM, config)


def gpt2():
    config = transformers.GPT2Config(vocab_size=4096, n_embd=256, n_layer=4, n_head=8, use_cache=False)
    config.update(dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0))
    return _language(transformers.GPT2LMHeadModel, config)


def bert_with_dropout():
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 8}
    config = transformers.BertConfig(vocab_size=4096, num_hidden_layers=4, **sizes)
    return _language(transformers.BertForMaskedLM, config)


def resnet():
    config = transformers.ResNetConfig(depths=[2] * 4, hidden_sizes=[32, 64, 128, 256], layer_type="basic")
    inputs = {"pixel_values": torch.randn(8, 3, 128, 128), "labels": torch.randint(2, (8,))}
    return transformers.ResNetForImageClassification(config), (), inputs


def encoder():
    layer = nn.TransformerEncoderLayer(256, 8, 1024, dropout=0.0, batch_first=True)
    model = Step(lambda m, x: m.net(x).square().mean(), net=nn.TransformerEncoder(layer, 4))
    return model, (torch.randn(4, 128, 256),), {}


def perceptron():
    return mlp(*[1024] * 7, bias=True, device="cpu"), (torch.randn(512, 1024),), {}


MODELS = {make.__name__: make for make in (llama, gpt2, bert_with_dropout, resnet, encoder, perceptron)}


def _times(name, device):
    torch.set_num_threads(1)
    model, args, kwargs = MODELS[name]()
    plan = explorer.solve(explorer.capture(model, args, kwargs), explorer.Cluster("h100", {"x": 1}), recompute="none")
    stepper, optimizer = Stepper(plan, device), torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def eager():
        optimizer.zero_grad()
        output = model(*args, **kwargs)
        getattr(output, "loss", output).backward()
        optimizer.step()

    def replay():
        stepper.forward_and_backward()
        stepper.update()

    times = {eager: [], replay: []}
    for _ in range(ROUNDS + 1):
        for step, found in times.items():
            start = time.process_time()
            step()
            found.append(time.process_time() - start)
    return [found[1:] for found in times.values()]


def _all_times(names, device):
    return [_times(name, device) for name in names]


def main(names):
    from tests.benchmarks import replay_overhead as importable  # the ranks can't import __main__

    worst = 0
    print(f"{'model':<20}{'eager':>10}{'replay':>10}{'ratio':>8}")
    for name, (eager, replay) in zip(names, on_ranks(partial(importable._all_times, names), "cpu", 1, 1), strict=True):
        ratio = statistics.median(ours / theirs for ours, theirs in zip(replay, eager, strict=True))
        worst = max(worst, ratio)
        print(
            f"{name:<20}{statistics.median(eager) * 1e3:7.0f} ms{statistics.median(replay) * 1e3:7.0f} ms{ratio:8.2f}"
        )
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(MODELS)))
