import pytest

from reshard.cli import main


@pytest.fixture
def run(capsys):
    """Run a command that must work, and return the lines that it prints."""

    def run(command, *more):
        assert main([*command.split(), *map(str, more)]) == 0, capsys.readouterr().err
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.fixture
def refused(capsys, tmp_path):
    """Run a command that must fail in one line and write nothing, and return that line."""

    def refused(command):
        before = sorted(tmp_path.rglob("*"))
        assert main(command.split()) == 1
        assert sorted(tmp_path.rglob("*")) == before
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return refused
