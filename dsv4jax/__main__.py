"""The `dsv4jax` command. Each subcommand is also a module of its own, as in `python -m dsv4jax.serve`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import dsv4jax

# A subcommand is imported only when it is chosen: most need JAX, and several define flags of the same name.
_COMMANDS = {
    "serve": ("dsv4jax.serve", "Serve a model over the OpenAI and Anthropic protocols."),
    "check": ("dsv4jax.check.__main__", "Check a node's kernels and collectives, and a checkpoint's answers."),
    "convert": ("dsv4jax.convert", "Convert a checkpoint to Orbax or safetensors."),
    "diagnose": ("dsv4jax.diagnose.__main__", "Profile the decode step, and say what limits it."),
    "offline": ("dsv4jax.offline.__main__", "Run a JSON Lines file of requests."),
    "plan": ("dsv4jax.plan.__main__", "Predict a deployment's capacity, speed and cost, without a GPU."),
    "quality": ("dsv4jax.quality.__main__", "Compare settings of a model on your own text."),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the subcommand that the arguments name, and exits with its status.

    Args:
        argv: The arguments, without the program's name. The default is the command line.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="dsv4jax", description="DeepSeek-V4 in JAX.", epilog="`dsv4jax COMMAND --help` lists a command's flags."
    )
    parser.add_argument("--version", action="version", version=f"dsv4jax {dsv4jax.__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in _COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    name = parser.parse_args(words[:1]).command

    from dsv4jax.cli.command import run  # after the parser, so that --help and --version import nothing more

    module = importlib.import_module(_COMMANDS[name][0])
    run(module.main, [f"dsv4jax {name}", *words[1:]])


if __name__ == "__main__":
    main()
