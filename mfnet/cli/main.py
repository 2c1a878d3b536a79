"""The two programs: mfnet and export-engine."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from mfnet import __version__
from mfnet.cli.benchmark import benchmark
from mfnet.cli.evaluate import evaluate
from mfnet.cli.export import export
from mfnet.cli.info import info
from mfnet.cli.predict import predict
from mfnet.cli.process import run
from mfnet.cli.train import train
from mfnet.cli.video import video


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mfnet-deploy {__version__}")
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_version,
            is_eager=True,
            expose_value=False,
            help="Show the version and exit.",
        ),
    ] = False,
) -> None:
    """Typer reads options from a function, and takes a program's own only if it has subcommands."""


def _program(*commands: Callable[..., None], summary: str | None = None) -> Any:
    app = typer.Typer(
        help=summary,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in commands:
        app.command()(command)
    return typer.main.get_command(app)


def application(*commands: Callable[..., None], summary: str | None = None) -> Any:
    """A program with -h and --version. With one command, it is that command."""
    program = _program(*commands, summary=summary)
    program.params += _program(_common_options).params
    return program


COMMANDS = export, predict, video, benchmark, evaluate, train, info


def mfnet() -> None:
    run(application(*COMMANDS, summary="Export a segmentation network, prove it, and run it."))


def export_engine() -> None:
    run(application(export))
