"""diffusers' models against one device, and their files against the library's own readers and writers."""

import json
import random
import shutil
import warnings
from functools import partial

import diffusers
import huggingface_hub
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import explorer
from explorer.runtime.checkpoint.weights import Wanted, Weights
from tests.diffusion import MODELS, ROWS, batch, build, loss_of, with_lora
from tests.helpers import Step, h100s, random_plan, tight_plan
from tests.training import (
    assert_close,
    assert_same_state,
    assert_same_step,
    call,
    check_on,
    from_file,
    programs_of,
    whole,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

PLANS = {
    "fsdp": lambda graph: explorer.solve(graph, h100s(2), recipe="fsdp"),
    "tensor": lambda graph: explorer.solve(graph, h100s(1, 2), recipe="fsdp+tp"),
    "searched": lambda graph: tight_plan(graph, h100s(2)),
    "random": lambda graph: random_plan(graph, h100s(2), random.Random(1)),
}


def planned(model, name, kind, folder):
    return from_file(PLANS[kind](explorer.capture(model, kwargs=batch(name), loss_fn=loss_of)), folder)


def train_both(model, reference, name):
    warnings.filterwarnings("ignore", "this call is not the captured one")  # its outputs exceed a tight budget
    tolerance = 1e-3 if name == "svd" else 1e-4  # the gradient of its one-element mix_factor is a sum that cancels
    for seed in (1, 2):
        assert_same_step(model, reference, lambda each, seed=seed: loss_of(call(each, **batch(name, seed))), tolerance)
    assert len(programs_of(model)) == 1  # it is traced once
    for each in (model, reference):
        torch.optim.SGD(each.parameters(), 0.01).step()


def round_trip(name, plan, folder):
    model = explorer.parallelize(on_meta := build(name, "meta"), plan, checkpoint=folder / name)
    assert all(buffer.is_meta for buffer in on_meta.buffers())
    train_both(model, reference := build(name), name)
    for size, files in ((9000, ".safetensors.index.json"), ("5GB", ".safetensors")):  # the second replaces the first
        tuned = explorer.export(model, folder / "tuned", max_shard_size=size)
        assert (tuned / f"diffusion_pytorch_model{files}").exists()
        assert_same_state(model, type(reference).from_pretrained(tuned))
    assert len(list(tuned.iterdir())) == 2


def from_scratch(name, plan):
    on_meta = build(name, "meta")
    torch.manual_seed(3)
    model = explorer.parallelize(on_meta, plan)
    torch.manual_seed(3)
    assert_same_state(model, type(on_meta)(**MODELS[name][1]))


def adapted(name, plan, folder):
    model = explorer.parallelize(with_lora(build(name, "meta")), plan, checkpoint=folder / name)
    reference = with_lora(build(name))
    reference.load_state_dict({key: whole(x) for key, x in model.state_dict().items() if "lora" in key}, strict=False)
    train_both(model, reference, name)
    lora, merged = explorer.export(model, folder / "lora", trainable_only=True), explorer.export(model, folder / "all")
    (loaded := build(name)).load_lora_adapter(lora, prefix=None, weight_name="pytorch_lora_weights.safetensors")
    for each in (loaded, type(reference).from_pretrained(merged)):
        assert_close(each(**batch(name))[0], reference(**batch(name))[0])
    resumed = explorer.parallelize(with_lora(build(name, "meta")), plan, checkpoint=[folder / name, lora])
    assert all(map(torch.equal, map(whole, resumed.parameters()), map(whole, model.parameters())))


def checks_of(name, kind, folder):
    build(name).save_pretrained(folder / name, max_shard_size=20000)
    plan = planned(build(name, "meta"), name, kind, folder)
    return [partial(round_trip, name, plan, folder), partial(from_scratch, name, plan)]


def lora_check(name, folder):
    return partial(adapted, name, planned(with_lora(build(name, "meta")), name, "fsdp", folder), folder)


@pytest.mark.sweep
def test_they_load_train_and_export(tmp_path):
    check_on(2, *(checks_of(name, "fsdp", tmp_path)[0] for name in ("dit", "flux", "unet")))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", PLANS)
@pytest.mark.parametrize("name", MODELS)
def test_every_class_under_every_kind_of_plan(name, kind, tmp_path):
    check_on(2, *checks_of(name, kind, tmp_path))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["flux", "sdxl", "sd3", "wan"])
def test_lora(name, tmp_path):
    build(name).save_pretrained(tmp_path / name)
    check_on(2, lora_check(name, tmp_path))


def _denoise(m, pixels, noise, timestep, prompt):
    latents = m.vae.encode(pixels).latent_dist.mode() * m.vae.config.scaling_factor
    return F.mse_loss(m.unet(m.scheduler.add_noise(latents, noise, timestep), timestep, prompt).sample, noise)


def latent_diffusion(device):
    unet, vae = build("unet", device), build("vae", device).requires_grad_(False)
    unet.enable_gradient_checkpointing()
    return Step(_denoise, unet=unet.train(), vae=vae, scheduler=diffusers.DDPMScheduler())


def images(seed):
    given = batch("unet", seed)
    return torch.randn(ROWS, 3, 16, 16), given["sample"], given["timestep"], given["encoder_hidden_states"]


def whole_step(plan, folder):
    model = explorer.parallelize(latent_diffusion("meta"), plan, checkpoint={n: folder / n for n in ("unet", "vae")})
    reference = latent_diffusion("cpu")
    for seed in (1, 2):
        assert_same_step(model, reference, lambda each, seed=seed: call(each, *images(seed)))
    assert len(programs_of(model)) == 1
    narrow = explorer.export(model.unet, folder / "tuned", dtype=torch.float16)
    assert_same_state(type(reference.unet).from_pretrained(narrow).half(), reference.unet.half())


@pytest.mark.sweep
def test_a_unet_beside_a_frozen_vae_and_a_scheduler(tmp_path):
    for name in ("unet", "vae"):
        build(name).save_pretrained(tmp_path / name)
    plan = PLANS["fsdp"](explorer.capture(latent_diffusion("meta"), images(0)))
    check_on(2, partial(whole_step, from_file(plan, tmp_path), tmp_path))


def assert_loads(checkpoint, model):
    state = model.state_dict()
    weights = Weights(checkpoint, {name: Wanted(tuple(x.shape), x.dtype) for name, x in state.items()}, model=model)
    weights.require()
    assert not weights.cautions()
    assert all(torch.equal(weights.read(name), x) for name, x in state.items())


@pytest.mark.parametrize("size", [9000, "5GB"])
def test_variants_and_subfolders(size, tmp_path, monkeypatch):
    folder, full, rounded = tmp_path / "pipeline" / "vae", build("vae"), build("vae").half()
    rounded.save_pretrained(folder, variant="fp16", max_shard_size=size)
    assert_loads(folder, rounded)  # the only one
    full.save_pretrained(folder, variant="ema", max_shard_size=size)
    with pytest.raises(explorer.ExplorerError, match=r"several variants.*ema.*fp16"):
        assert_loads(folder, full)
    full.save_pretrained(folder, max_shard_size=size)
    rounded.save_pretrained(folder, variant="fp16", max_shard_size=size)
    assert_loads(folder, full)
    variant = "diffusion_pytorch_model." + ("safetensors.index.fp16.json" if size == 9000 else "fp16.safetensors")
    assert_loads(folder / variant, rounded.float())
    (folder.parent / "model_index.json").write_text(json.dumps({"vae": ["diffusers", "AutoencoderKL"]}))
    with pytest.raises(explorer.ExplorerError, match="subfolder of one of its models: vae"):
        assert_loads(folder.parent, full)

    def download(repository, file):
        if repository != "owner/pipeline" or not (folder.parent / file).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(file)
        (tmp_path / "cache" / file).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(folder.parent / file, tmp_path / "cache" / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_loads("owner/pipeline/vae", full)
    assert_loads(f"owner/pipeline/vae/{variant}", rounded)
    with pytest.raises(explorer.ExplorerError, match="A subfolder or a variant's file goes after the name"):
        assert_loads("owner/pipeline", full)


def test_the_keys_of_old_attention_blocks(tmp_path):
    (model := build("vae")).save_pretrained(tmp_path)
    state = load_file(file := tmp_path / "diffusion_pytorch_model.safetensors")
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        state = {key.replace(new, old): x.clone() for key, x in state.items()}
    save_file(state, file)
    assert_loads(tmp_path, model)
