"""Reading slices of checkpoints, against the tensors that were saved."""

import json
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file

import explorer
from explorer.runtime.checkpoint.weights import Wanted, Weights, wanted_by

STATE = {"a.weight": torch.arange(35.0).view(7, 5), "a.bias": torch.arange(7.0), "scale": torch.tensor(3.0)}
WANTED = {name: Wanted(tuple(tensor.shape), torch.float32) for name, tensor in STATE.items()}
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def one_file(folder, state=STATE):
    save_file(state, folder / "weights.safetensors")
    return folder / "weights.safetensors"


def many_files(folder):
    files = {name: f"part-{index}.safetensors" for index, name in enumerate(STATE)}
    for name, file in files.items():
        save_file({name: STATE[name].bfloat16()}, folder / file)
    return files


def indexed(folder):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": many_files(folder)}))
    save_file({"a.bias": torch.zeros(7)}, folder / "stale.safetensors")
    return folder


def distributed(folder):
    dcp.save({"model": STATE, "ema": {name: -x for name, x in STATE.items()}, "step": 3}, checkpoint_id=folder)
    return folder


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "write",
    [
        one_file,
        indexed,
        distributed,
        lambda folder: many_files(folder) and str(folder),
        lambda folder: [folder / file for file in many_files(folder).values()],
        lambda folder: one_file(folder, {f"_orig_mod.{name}": x for name, x in STATE.items()}),
    ],
)
def test_every_format_gives_the_saved_slices(tmp_path, write):
    weights = pickle.loads(pickle.dumps(Weights(write(tmp_path), WANTED)))
    weights.require()
    for name, tensor in STATE.items():
        torch.testing.assert_close(weights.read(name), tensor)
    for box in [(slice(2, 6), slice(1, 3)), (slice(7, 7), slice(0, 5))]:
        part = weights.read("a.weight", box)
        torch.testing.assert_close(part, STATE["a.weight"][box])
        assert part.untyped_storage().nbytes() == part.nbytes


def test_missing_and_misshapen_tensors_are_named(tmp_path):
    path = one_file(tmp_path, {"a.weight": torch.zeros(5, 7), "a.bais": torch.zeros(7), "scale": torch.ones(())})
    with pytest.raises(
        explorer.ExplorerError, match=r"(?s)a.weight is \[7, 5\], but was saved as \[5, 7\].*a.bias is mi"
    ):
        Weights(path, WANTED).require()


def test_transforms_apply_in_order_to_the_whole_tensor(tmp_path):
    path = one_file(tmp_path, STATE | {"a.weight": STATE["a.weight"].t().contiguous()})
    weights = Weights(path, WANTED, {"*.weight": [torch.t, lambda w: w - w.mean(0)]})
    weights.require()
    expected = STATE["a.weight"] - STATE["a.weight"].mean(0)
    torch.testing.assert_close(weights.read("a.weight", (slice(4, 7), slice(0, 5))), expected[4:])
    with pytest.raises(explorer.ExplorerError, match=r"a.weight is \[7, 5\], but its transforms gave \[5, 7\]"):
        Weights(path, WANTED, {"a.weight": torch.neg}).read("a.weight")
    with pytest.raises(explorer.ExplorerError, match=r"Nearest: 'a\.weight'"):
        Weights(path, WANTED, {"a.wieght": [torch.t]})


def test_bad_files_say_what_to_do(tmp_path):
    cut = one_file(tmp_path)
    cut.write_bytes(cut.read_bytes()[:-9])
    (tmp_path / "empty").mkdir()
    torch.save(STATE, tmp_path / "old.pt")
    (tmp_path / "lost.json").write_text('{"weight_map": {"a.bias": "gone.safetensors"}}')
    (tmp_path / "config.json").write_text("{}")
    cases = {
        "weights.safetensors": "can't read .* as safetensors",
        "empty": "has no .safetensors file",
        "old.pt": "Convert it once",
        "lost.json": "gone.safetensors",
        "config.json": "not an index",
        "nowhere": "no file or folder",
    }
    for name, message in cases.items():
        with pytest.raises(explorer.ExplorerError, match=message):
            Weights(str(tmp_path / name), WANTED)
    with pytest.raises(explorer.ExplorerError, match="takes a path"):
        Weights(STATE, WANTED)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("MixtralForCausalLM", transformers.MixtralConfig(**SMALL, vocab_size=32, num_key_value_heads=2)),
        ("ViTForImageClassification", transformers.ViTConfig(**SMALL, image_size=16)),
        ("GPT2LMHeadModel", transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=32)),
    ],
)
def test_keys_that_transformers_renames_or_fuses(tmp_path, kind, config):
    model = getattr(transformers, kind)(config)
    (model.transformer if "GPT2" in kind else model).save_pretrained(tmp_path)
    weights = Weights(tmp_path, wanted_by(explorer.capture_hf(config, batch_size=2, seq_len=4)))
    weights = pickle.loads(pickle.dumps(weights))
    weights.require()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(weights.read(name), parameter)
