"""List the shipped configs, or print the path of one."""

import argparse

from ..shipped import find_config, shipped_configs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('name', nargs='?', default=None, metavar='NAME')


def run(args: argparse.Namespace) -> None:
    print(find_config(args.name).resolve() if args.name else '\n'.join(shipped_configs()))
