"""`python -m codegen`. Exit codes: 0 fine, 1 a finding, 2 bad usage or unreadable input."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import codegen
from codegen.plan.errors import CodegenError, PlanError
from codegen.plan.findings import printable

_COMMANDS = {
    "freeze": "derive a plan from a model",
    "emit": "write the generated folder of a plan",
    "check": "find drift and unsound plans, without torch",
    "verify": "start local ranks and compare them with one process",
    "explain": "show what a plan does, and what it costs",
    "trace": "list the operations of one step, without ranks or weights",
    "layouts": "estimate which layout fits on some ranks, and which is fastest",
    "bench-bw": "measure links and compute, and write the profile that install reads",
    "serve": "serve a model on several ranks, with OpenAI's HTTP API",
}
_HEAVY = ("torch", "numpy")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="python -m codegen", description=__doc__)
    parser.add_argument("--version", action="version", version=f"parallel-codegen {codegen.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in arguments[:1]:
            module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
            module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        status: int = module.run(options)
    except ModuleNotFoundError as error:
        if error.name not in _HEAVY:
            raise
        print(f"error: {options.command} needs {error.name}: install the `torch` extra", file=sys.stderr)
        return 2
    except (CodegenError, OSError) as error:
        print(*map(printable, f"error: {error}".split("\n")), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, PlanError | OSError) else 1
    except KeyboardInterrupt:
        return 130
    return status
