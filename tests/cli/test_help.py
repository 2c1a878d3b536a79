import pytest

import mfnet
from mfnet.cli.main import COMMANDS, application

PROGRAM = application(*COMMANDS)
# Without one of these, nothing takes its place: the file is not written, or the step is skipped.
NO_DEFAULT = {"baseline", "clips", "html", "json_file", "peer", "teacher", "triton"}


def shows_default(option):
    if option.default is not None:
        return option.show_default
    return isinstance(option.show_default, str) or "default" in option.help.lower()


@pytest.mark.parametrize("name", PROGRAM.commands)
def test_every_option_has_help_and_shows_its_default(name):
    parameters = PROGRAM.commands[name].params
    assert [p.name for p in parameters if not p.help] == []
    optional = [p for p in parameters if not p.required and p.name not in NO_DEFAULT]
    assert [p.name for p in optional if not shows_default(p)] == []


@pytest.mark.parametrize("program", [PROGRAM, application(COMMANDS[0])])
def test_version_and_short_help(program, capsys):
    for option in ("--version", "-h"):
        with pytest.raises(SystemExit, match="0"):
            program([option])
    first, usage = capsys.readouterr().out.split("\n", 1)
    assert first == f"mfnet-deploy {mfnet.__version__}" and "--version" in usage


def test_short_help_of_a_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        PROGRAM(["benchmark", "-h"])
    assert "[default: 0.15" in " ".join(capsys.readouterr().out.split())
