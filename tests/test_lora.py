"""LoRA there and back, and exports, against peft and transformers on one device."""

import os
from functools import partial
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import explorer
from explorer import ExplorerError
from explorer.training.staging import StagedFiles
from tests.helpers import Step, h100s, mlp
from tests.training import (
    LLAMA,
    assert_close,
    assert_same_state,
    assert_same_step,
    call,
    check_on,
    llama,
    tokens,
    whole,
)

pytestmark = pytest.mark.slow

CLUSTER = h100s(2, 2)
ADAPTERS = {
    "plain": {"target_modules": ["q_proj", "v_proj", "down_proj"]},
    "dora": {"target_modules": ["o_proj"], "use_dora": True, "modules_to_save": ["norm"]},
    "tied": {"target_modules": ["embed_tokens", "lm_head"], "init_lora_weights": "gaussian"},
}


def base(kind, device, dtype):
    return llama(device, dtype, tie_word_embeddings=kind == "tied")


def adapted(kind, device, dtype):
    return peft.get_peft_model(base(kind, device, dtype), peft.LoraConfig(r=4, task_type="CAUSAL_LM", **ADAPTERS[kind]))


def there_and_back(plan, kind, dtype, folder):
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    model = explorer.parallelize(adapted(kind, "meta", dtype), plan, checkpoint=folder / "base")
    assert {p.dtype for name, p in model.named_parameters() if "lora_" in name} == {torch.float32}
    reference, batch = adapted(kind, "cpu", dtype), tokens(0)
    with torch.no_grad():
        assert_close(call(model, **batch).loss, base(kind, "cpu", dtype)(**batch).loss, tolerance)
        for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
            if "lora_" in name and "magnitude" not in name:  # drawn as peft draws them
                assert whole(ours).std().item() == pytest.approx(theirs.std().item(), rel=0.3), name
                theirs.copy_(whole(ours))
            assert_close(ours, theirs, tolerance)

    optimizers = [torch.optim.SGD(each.parameters(), lr=1.0) for each in (model, reference)]
    for _ in range(3):
        assert_same_step(model, reference, lambda m: call(m, **batch).loss, 3 * tolerance)
        for optimizer in optimizers:
            optimizer.step()
    with torch.no_grad():
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            theirs.copy_(whole(ours))
        expected = reference(batch["input_ids"]).logits
        assert (expected - base(kind, "cpu", dtype)(batch["input_ids"]).logits).abs().max() > 0.05
        with model.disable_adapter():
            assert_close(call(model, **batch).loss, base(kind, "cpu", dtype)(**batch).loss, tolerance)

    explorer.export(model, folder / "adapter", trainable_only=True)
    explorer.export(model, folder / "merged", max_shard_size="20KB")
    assert_same_state(model, reference)  # the merge changed nothing here
    resumed = explorer.parallelize(adapted(kind, "meta", dtype), plan, checkpoint=[folder / "base", folder / "adapter"])
    with torch.no_grad():
        assert_close(call(resumed, **batch).loss, call(model, **batch).loss)
    assert_same_state(resumed, reference)
    with pytest.raises(ExplorerError, match="holds an adapter"):
        explorer.export(model, folder / "adapter")
    return expected


def check_adapters(tmp_path, cases, *others):
    checks = []
    for kind, dtype, recipe in cases:
        base(kind, "cpu", dtype).save_pretrained(tmp_path / kind / "base")
        graph = explorer.capture(adapted(kind, "meta", dtype), (), tokens(0))
        checks.append(
            partial(there_and_back, explorer.solve(graph, CLUSTER, recipe=recipe), kind, dtype, tmp_path / kind)
        )
    for (kind, dtype, _), expected in zip(cases, check_on(4, *checks, *others), strict=False):
        load, ids = transformers.AutoModelForCausalLM.from_pretrained, tokens(0)["input_ids"]
        assert sorted(os.listdir(tmp_path / kind / "adapter")) == ["adapter_config.json", "adapter_model.safetensors"]
        again = peft.PeftModel.from_pretrained(load(tmp_path / kind / "base"), tmp_path / kind / "adapter")
        torch.testing.assert_close(again(ids).logits, expected)
        merged, report = load(tmp_path / kind / "merged", output_loading_info=True)
        assert merged.dtype == dtype and not any(report.values())
        torch.testing.assert_close(
            merged(ids).logits, again.merge_and_unload()(ids).logits if kind != "tied" else expected
        )


def plain():
    torch.manual_seed(0)
    net = mlp(5, 9, 9, 9, bias=True, device="cpu").net
    net[4].weight = net[2].weight
    net[0].requires_grad_(False)
    return Step(lambda m, x: m.net(x).sum(), net=net, count=torch.tensor([1, 2, 3], dtype=torch.int16))


def a_failed_export_keeps_the_old_files(plan, folder):
    reference = plain()
    model = explorer.parallelize(reference, plan)
    torch.testing.assert_close(load_file(explorer.export(model, folder / "one.safetensors")), reference.state_dict())
    trained = load_file(explorer.export(model, folder / "part", trainable_only=True) / "trainable.safetensors")
    assert sorted(trained) == ["net.2.bias", "net.2.weight", "net.4.bias", "net.4.weight"]

    def files():
        found = {path.name: path.read_bytes() for path in (folder / "out").iterdir()}
        dist.barrier()
        return found

    explorer.export(model, folder / "out", max_shard_size=400)
    before = files()
    assert len(before) > 3
    with torch.no_grad():
        model.net[0].weight.mul_(2)
    for owner, name in (
        (StagedFiles, "append"),
        (type(folder), "replace"),
    ):  # while writing, and while moving into place
        real, calls = getattr(owner, name), []

        def third_fails(*args, real=real, calls=calls):
            calls.append(args)
            if len(calls) == 3:
                raise OSError(28, "No space left on device")
            return real(*args)

        with patch.object(owner, name, third_fails), pytest.raises(ExplorerError, match="No space left"):
            explorer.export(model, folder / "out", max_shard_size=400)
        assert files() == before
    with pytest.raises(ExplorerError, match="can't write"):
        explorer.export(model, folder / "one.safetensors" / "below")
    explorer.export(model, folder / "out")
    assert list(files()) == ["model.safetensors"]  # no shard of the older export is left to be mistaken for it


def test_lora_there_and_back(tmp_path):
    plan = explorer.solve(explorer.capture(plain(), torch.ones(4, 5)), CLUSTER, recipe="fsdp+tp")
    failing = partial(a_failed_export_keeps_the_old_files, plan, tmp_path)
    check_adapters(tmp_path, [("plain", torch.bfloat16, "fsdp")], failing)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_adapters(tmp_path):
    cases = [("plain", torch.float32, None), ("dora", torch.float32, "fsdp+tp"), ("tied", torch.float32, "hsdp")]
    check_adapters(tmp_path, cases)


CONFIGS = {
    "CausalLM": transformers.MixtralConfig(**LLAMA, num_local_experts=4),
    "MaskedLM": transformers.BertConfig(**LLAMA),
    "Seq2SeqLM": transformers.T5Config(
        vocab_size=61, d_model=16, d_kv=4, d_ff=24, num_layers=1, decoder_start_token_id=0
    ),
    "ImageClassification": transformers.ViTConfig(**LLAMA, image_size=32),
}


def loads_steps_and_exports(plan, task, folder):
    auto = getattr(transformers, f"AutoModelFor{task}")
    reference = auto.from_pretrained(folder / "saved")
    with torch.device("meta"):
        model = auto.from_config(reference.config)
    assert explorer.parallelize(model, plan).state_dict().keys() == reference.state_dict().keys()
    model = explorer.parallelize(model, plan, checkpoint=folder / "saved")
    assert_same_state(model, reference)
    images = {"pixel_values": torch.linspace(-1, 1, 6 * 3072).view(6, 3, 32, 32), "labels": torch.arange(6) % 2}
    batch = images if "Image" in task else tokens(0, 6, 7)
    assert call(model, **batch).loss.isfinite()
    assert_same_step(model.eval(), reference, lambda m: call(m, **batch).loss, 3e-4)
    again, report = auto.from_pretrained(explorer.export(model, folder / "exported"), output_loading_info=True)
    assert not any(report.values())
    assert_same_state(again, reference)


@pytest.mark.sweep
def test_architectures_load_step_and_export(tmp_path):
    checks = []
    for task, config in CONFIGS.items():
        getattr(transformers, f"AutoModelFor{task}").from_config(config).save_pretrained(tmp_path / task / "saved")
        graph = explorer.capture_hf(tmp_path / task / "saved", batch_size=8, seq_len=10)
        checks.append(partial(loads_steps_and_exports, explorer.solve(graph, CLUSTER), task, tmp_path / task))
    check_on(4, *checks)
