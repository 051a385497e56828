"""Write the generated folder for a plan."""

import argparse

from codegen.check.preflight import default_folder, emit_checked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN", help="the plan file")
    parser.add_argument("-o", "--output", metavar="DIR", help="where to write (default: generated/ beside the plan)")


def run(args: argparse.Namespace) -> int:
    folder = emit_checked(args.plan, args.output or default_folder(args.plan))
    print(f"{folder} is up to date with {args.plan}")
    return 0
