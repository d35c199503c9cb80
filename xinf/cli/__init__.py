"""The `xinf` command. Commands import what they need when they run, so `--help` stays quick."""

import sys

import click

from xinf.cli import terminal
from xinf.cli.adapters import adapters
from xinf.cli.batch import batch
from xinf.cli.cache import cached, remove_cache
from xinf.cli.engines import engines
from xinf.cli.estimate import cal_model_mem
from xinf.cli.keys import keys
from xinf.cli.logins import login, logout
from xinf.cli.logs import logs
from xinf.cli.models import launch, list_models, scale, terminate, workers
from xinf.cli.offers import engine
from xinf.cli.registrations import register, registrations, unregister
from xinf.cli.serve import serve, supervisor, worker
from xinf.cli.stack import apply
from xinf.cli.talk import chat, generate, run
from xinf.errors import XinfError

INTERRUPTED = 130  # what a shell reports for a command that Ctrl-C ended


@click.group(
    commands=[
        serve,
        supervisor,
        worker,
        launch,
        apply,
        list_models,
        scale,
        terminate,
        adapters,
        workers,
        logs,
        keys,
        login,
        logout,
        engine,
        engines,
        register,
        unregister,
        registrations,
        cached,
        remove_cache,
        cal_model_mem,
        chat,
        generate,
        run,
        batch,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(None, "--version", "-v", package_name="xinf", message="%(prog)s %(version)s")
def xinf() -> None:
    """Serve many models behind one OpenAI-compatible API."""


def main() -> None:
    """Run a command, and turn each kind of mistake into one line and an exit status."""
    try:
        xinf.main(prog_name="xinf", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "xinf"
        terminal.error(f"{error.format_message()} See `{command} --help`.")
        sys.exit(error.exit_code)
    except XinfError as error:
        terminal.error(error.message)
        sys.exit(1)
    except click.Abort:
        sys.exit(INTERRUPTED)
