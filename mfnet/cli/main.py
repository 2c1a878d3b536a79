"""The two programs: mfnet and export-engine."""

from collections.abc import Callable

import typer

from mfnet.cli.benchmark import benchmark
from mfnet.cli.evaluate import evaluate
from mfnet.cli.export import export
from mfnet.cli.info import info
from mfnet.cli.predict import predict
from mfnet.cli.process import run
from mfnet.cli.train import train
from mfnet.cli.video import video


def application(*commands: Callable[..., None]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in commands:
        app.command()(command)
    return app


def mfnet() -> None:
    run(application(export, predict, video, evaluate, benchmark, train, info))


def export_engine() -> None:
    run(application(export))
