import subprocess
import sys

import pytest

import explorer
from explorer.cli import main
from tests.architectures import small_config

pytestmark = pytest.mark.slow


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small_config("llama").save_pretrained("model")
    return ["plan", "model", "--gpu", "h100", "--mesh", "dp=2", "--batch-size", "4", "--seq-len", "16"]


def test_plan_then_replay(command, capsys, tmp_path):
    assert main([*command, "--memory-budget", "400KiB", "--tf32"]) == 0
    plan = explorer.load("plan.json")
    assert repr(plan) in capsys.readouterr().out and plan.tf32 and plan.peak_memory <= 400 * 1024
    assert "Step time" in (tmp_path / "report.html").read_text()
    assert main(["replay", "plan.json", "--device", "cpu", "--check", "--steps", "1"]) == 0
    alone = capsys.readouterr().out
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run(
        [*torchrun, "-m", "explorer", "replay", "plan.json", "--device", "cpu"], capture_output=True, text=True
    )
    (loss,) = [line for line in alone.splitlines() if "Loss" in line]
    assert done.returncode == 0 and done.stdout.count(loss) == 1, done.stderr


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--memory-budget", "1KiB"], "the smallest needs"),
        (["--mesh", "4x2"], "dp=4,tp=2"),
        (["--mesh", "a=2,a=2"], "its own name"),
        (["--gpu", "h1000"], "Nearest"),
        (["--report", "plan.json"], "the same file"),
    ],
)
def test_bad_input_prints_an_error_and_writes_nothing(command, capsys, tmp_path, extra, message):
    assert main([*command, *extra]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_importing_a_folder_does_not_hide_the_function_of_its_name():
    code = "import sys, explorer; assert 'torch' not in sys.modules\n"
    code += "from explorer.capture.hf.capture import *; print(explorer.capture.__name__)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "capture\n"
