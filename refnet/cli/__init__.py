"""The `refnet` command: one file a subcommand, which parses, calls the library and prints."""

import typer

from refnet.cli.activations import activations
from refnet.cli.bench import bench
from refnet.cli.check import check
from refnet.cli.export import export
from refnet.cli.generate import generate
from refnet.cli.grade import grade
from refnet.cli.handout import handout
from refnet.cli.info import info
from refnet.cli.parity import parity
from refnet.cli.profile import profile
from refnet.cli.run import OPTIONS_COME_FIRST, run
from refnet.cli.show import show
from refnet.cli.terminal import with_exit_status_2
from refnet.cli.train import train
from refnet.cli.verify import verify

app = typer.Typer(
    help="Neural-network layers in readable NumPy and in tuned CUDA kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
COMMANDS = (
    *(train, generate, show, handout, grade),
    *(parity, check, export, verify, activations),
    *(profile, bench, info),
)
for command in COMMANDS:
    app.command()(with_exit_status_2(command))
app.command(context_settings=OPTIONS_COME_FIRST)(run)
