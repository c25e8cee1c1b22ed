"""Reading slices of checkpoints, against the tensors that were saved."""

import itertools
import json
import os
import pickle
from unittest.mock import patch

import pytest
import safetensors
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


def test_unusable_paths_and_damaged_files_are_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe.safetensors")
    os.mkfifo(tmp_path / "pipe.json")
    for name in ("x" * 300, "loop", "pipe.safetensors", "pipe.json", "pipe.json/below"):
        with pytest.raises(explorer.ExplorerError, match=r"can't read|not an index"):
            Weights(tmp_path / name, WANTED)
    maps = ["[]", "{}", '{"a": 1}', '{"a": ""}', '{"a": "\\u0000"}', '{"a": "../b"}', '{"a": ["b"]}', "[" * 10**5]
    for text in maps:
        (tmp_path / "index.json").write_text(f'{{"weight_map": {text}}}')
        with pytest.raises(explorer.ExplorerError):
            Weights(tmp_path / "index.json", WANTED).require()

    data = (path := one_file(tmp_path)).read_bytes()
    header, refused = 8 + int.from_bytes(data[:8], "little"), 0
    for at, byte in itertools.product(range(header), b"9\xff"):
        path.write_bytes(data[:at] + bytes([byte]) + data[at + 1 :])
        try:
            (weights := Weights(path, WANTED)).require()
            torch.testing.assert_close({name: weights.read(name) for name in STATE}, STATE)
        except explorer.ExplorerError:
            refused += 1
    assert refused > header


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_every_dropped_weight_is_named(tmp_path):
    more = STATE | {f"layers.{i}.gate": torch.zeros(1) for i in range(11)} | {"head": torch.zeros(2)}
    named = "dropped: head, layers.{0,1,2,3,4,5,6,7,8,9,10}.gate."
    (caution,) = Weights(one_file(tmp_path, more), WANTED).cautions()
    assert named in caution
    dcp.save(
        {"model": dict(sorted(more.items())), "optimizer": {"moment": torch.ones(1)}}, checkpoint_id=tmp_path / "d"
    )
    (caution,) = Weights(tmp_path / "d", WANTED).cautions()
    assert "model.head" in caution and "moment" not in caution
    assert not Weights(one_file(tmp_path), WANTED, skipped=["scale"]).cautions()


@pytest.mark.slow
def test_a_saved_mask_is_no_weight(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=32))
    model._keys_to_ignore_on_load_unexpected = {r"\.attn\.bias", "extra"}
    wanted = {name: Wanted(tuple(p.shape), p.dtype) for name, p in model.named_parameters()}
    unused = {key: torch.ones(2) for key in ("transformer.h.0.attn.bias", "extra.weight", "extra.bias")}
    (caution,) = Weights(one_file(tmp_path, dict(model.named_parameters()) | unused), wanted, model=model).cautions()
    assert "dropped: extra.bias, extra.weight." in caution


SAVES = {
    ".metadata": lambda state, path: dcp.save({"model": state}, checkpoint_id=path.parent),
    "model.safetensors": save_file,
    "model.safetensors.index.json": lambda state, path: (
        save_file(state, path.with_name("shard.safetensors")),
        path.write_text(json.dumps({"weight_map": dict.fromkeys(state, "shard.safetensors")})),
    ),
    "trainable.safetensors": save_file,
    "pytorch_model.bin": torch.save,
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint")
@pytest.mark.parametrize(("older", "newer"), list(itertools.permutations(SAVES, 2)))
def test_a_folder_with_two_saves_never_gives_the_older_silently(tmp_path, older, newer):
    SAVES[older](STATE, tmp_path / older)
    for file in tmp_path.iterdir():
        os.utime(file, (0, 0))
    SAVES[newer](STATE, tmp_path / newer)
    assert not Weights(tmp_path, WANTED).cautions()  # they agree

    SAVES[newer](later := STATE | {"scale": torch.tensor(4.0)}, tmp_path / newer)
    weights = Weights(tmp_path, WANTED)
    try:
        told = " ".join(weights.cautions())
    except explorer.ExplorerError as error:
        told = str(error)
    assert weights.read("scale") == later["scale"] or f"the newer {newer}" in told
    if not newer.endswith(".bin"):
        named = Weights(tmp_path / newer, WANTED)
        assert named.read("scale") == later["scale"] and not named.cautions()


def test_an_index_whose_shards_are_gone_is_no_save(tmp_path):
    save_file(STATE, tmp_path / "model.safetensors")
    os.utime(tmp_path / "model.safetensors", (0, 0))
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"scale": "gone.safetensors"}}')
    assert not Weights(tmp_path, WANTED).cautions()


def test_a_header_is_not_parsed_again_for_each_tensor(tmp_path):
    state = {f"layers.{i}.weight": torch.full((2,), float(i)) for i in range(200)}
    with patch.object(safetensors, "safe_open", wraps=safetensors.safe_open) as opened:
        weights = Weights(one_file(tmp_path, state), dict.fromkeys(state, Wanted((2,), torch.float32)))
        torch.testing.assert_close({name: weights.read(name) for name in state}, state)
    assert opened.call_count == 2
    torch.testing.assert_close(pickle.loads(pickle.dumps(weights)).read("layers.7.weight"), state["layers.7.weight"])
