"""The package's public names: each has an example that runs, and all that was released is still there."""

import doctest
import inspect
import json
from pathlib import Path

import pytest
import torch.distributed as dist

import explorer

RELEASED = json.loads((Path(__file__).parent / "data" / "interface-0.1.0.json").read_text())


@pytest.mark.filterwarnings("ignore::explorer.ExplorerWarning")
@pytest.mark.parametrize("name", [name for name in explorer.__all__ if name != "__version__"])
def test_the_example_in_its_docstring_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(getattr(explorer, name).__doc__, {}, name, None, 0)
    try:
        failed, attempted = doctest.DocTestRunner().run(example)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    assert attempted and not failed


def parameters_of(function):
    return [[p.name, p.kind.name, repr(p.default)] for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_name_takes_its_arguments_as_it_did(path):
    owner, _, member = path.partition(".")
    thing = getattr(explorer, owner)
    assert not member or member in {*dir(thing), *getattr(thing, "__dataclass_fields__", ())}
    if RELEASED[path] is not None:
        now, then = parameters_of(getattr(thing, member) if member else thing), RELEASED[path]
        assert [each for each in now if each in then] == then
        positional = [each for each in then if each[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional
        assert all(
            default != repr(inspect.Parameter.empty) for *_, default in (each for each in now if each not in then)
        )
