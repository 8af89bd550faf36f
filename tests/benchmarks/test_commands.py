import importlib
import pkgutil

import pytest

import benchmarks

MODULES = [importlib.import_module(f"benchmarks.{x.name}") for x in pkgutil.iter_modules(benchmarks.__path__)]


@pytest.mark.parametrize("module", [x for x in MODULES if hasattr(x, "main")], ids=lambda x: x.__name__)
def test_each_command_starts_and_gives_its_help(module, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["benchmark", "--help"])
    with pytest.raises(SystemExit, match="0"):
        module.main()
    assert "usage:" in capsys.readouterr().out
