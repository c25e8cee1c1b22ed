"""`plan --script`: the script that it writes, under torchrun."""

import json
import os
import re
import subprocess
import sys

import peft
import pytest
import torch
import transformers

from explorer.cli import main
from tests.helpers import needs
from tests.trainers import model, texts, tokenizer

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
JOB = ["--gpu", "h100", "--mesh", "dp=2", "--recipe", "fsdp", "--batch-size", "2", "--script", "train.py"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Of a small model. Its name is no Python."""
    monkeypatch.chdir(tmp_path)
    for part in (model(), tokenizer()):
        part.save_pretrained(name := 'it\'s "a" $model\\')
    return name


def losses_of(rows, *options):
    """Start the script from another folder."""
    os.mkdir("run")
    with open("run/data[1].jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_CACHE": os.path.abspath("cache")}
    done = subprocess.run(
        [*command, "../train.py", "data[1].jsonl", *options], cwd="run", env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "ExplorerWarning" not in done.stderr, done.stderr[-5000:]
    return [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", done.stdout)]


@pytest.mark.sweep
def test_the_script_fine_tunes_smollm2(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    try:
        words, base = (
            kind.from_pretrained(SMOL) for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
        )
    except OSError:
        needs(False, "the Hugging Face Hub")
    assert main(["plan", SMOL, *JOB, "--seq-len", "16"]) == 0
    assert "torchrun --nproc-per-node 2 train.py DATA.jsonl" in capsys.readouterr().out
    rows = [{"text": "The ferry to Quillbrook leaves at nine."}, {"text": "Quillbrook has one bakery."}]
    losses = losses_of(rows, "--max-steps", "3", "--learning-rate", "1e-4")
    assert len(losses) == 3 and losses[2] < 0.7 * losses[0]

    tuned = transformers.AutoModelForCausalLM.from_pretrained("run/tuned")
    batch = words([row["text"] + words.eos_token for row in rows], padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    with torch.no_grad():
        before, after = (each.float()(**batch, labels=labels).loss.item() for each in (base, tuned))
    assert losses[0] == pytest.approx(before, rel=1e-3) and after < losses[2]
    assert transformers.AutoTokenizer.from_pretrained("run/tuned").chat_template == words.chat_template


@pytest.mark.sweep
def test_the_script_follows_the_plans_options(folder):
    options = ["--lora", "2", "--quantize", "nf4", "--frozen", "up_proj", "--packed", "4", "--compute-dtype", "bf16"]
    assert main(["plan", folder, *JOB, "--seq-len", "16", "--grad-accum", "2", "--tf32", *options]) == 0
    losses = losses_of(texts(8, longest=7), "--max-steps", "6", "--learning-rate", "0.02")
    assert len(losses) == 6 and losses[-1] < losses[0]
    tuned = peft.PeftModel.from_pretrained(model(), "run/tuned")
    moved = {name.split(".")[-4] for name, weight in tuned.named_parameters() if "lora_B" in name and weight.any()}
    assert moved == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "down_proj"}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (None, ["--pipeline", "dp"], "can't train a pipeline"),
        (None, ["--forward-only"], "plans no backward"),
        (None, ["--compute-dtype", "fp16"], "--compute-dtype bf16"),
        (None, ["--plan", "train.py"], "--plan and --script are the same file"),
        ("llama3-8b", [], "only a shape"),
        ("bert", [], "another task"),
    ],
)
def test_a_script_that_could_not_run_is_not_written(folder, name, options, message, capsys):
    transformers.BertConfig().save_pretrained("bert")
    assert main(["plan", name or folder, *JOB, "--seq-len", "16", *options]) == 1
    assert message in capsys.readouterr().err and not {"train.py", "plan.json"} & set(os.listdir())
