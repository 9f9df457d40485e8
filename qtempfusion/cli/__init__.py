"""The `qtf` command. It parses and prints; the work is in the library."""

import errno
import logging
import signal
import sys
from contextlib import nullcontext, redirect_stdout
from io import StringIO
from typing import Annotated

import typer

from qtempfusion import __version__
from qtempfusion.cli import deploy, detector, quantize, training
from qtempfusion.errors import QtfError
from qtf_calibration import ranks

_DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    quantize.demo,
    quantize.calibrate,
    quantize.qat,
    deploy.export,
    deploy.verify,
    deploy.bench,
    deploy.report,
):
    app.command()(command)
for name, other in detector.COMMANDS.items():
    app.command(name)(other)
app.command()(training.pretrain)
app.command()(training.train)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"qtf {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """From a camera-LiDAR 3D detector, or any PyTorch model, to a verified int8 TensorRT engine."""


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up each time, since a progress bar redirects it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def _system_error(error: OSError) -> str:
    remedy = " Free some space there, or in TMPDIR, and run it again." if error.errno in _DISK_FULL else ""
    return f"Error: {error.filename}: {error.strerror}.{remedy}" if error.filename else f"Error: {error}.{remedy}"


def main() -> None:
    # An exception, unlike the default action, runs the handlers that remove temporary files.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    for package in ("qtempfusion", "qtf_engines"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Stderr()], False
        logger.setLevel(logging.ERROR if ranks.rank() else logging.INFO)
    try:
        with redirect_stdout(StringIO()) if ranks.rank() else nullcontext():
            app(prog_name="qtf")
    except MemoryError:
        sys.exit("Error: There is not enough memory. Close other programs, or use a smaller model or batch.")
    except QtfError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(_system_error(error))
