"""The ``mmdet-uncertainty`` command. Each subcommand's module imports its work only to run it."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from ..errors import InputError
from . import audit, calibrate, config, evaluate, export, fit, predict


def main(argv: Sequence[str] | None = None) -> int:
    sys.stdout.reconfigure(errors='replace')  # type: ignore[union-attr]  # not every locale has σ
    parser = argparse.ArgumentParser(
        prog='mmdet-uncertainty', description='Detectors whose boxes carry error bars.'
    )
    commands = parser.add_subparsers(required=True, metavar='COMMAND')
    for module in (fit, predict, evaluate, calibrate, audit, export, config):
        name, summary = module.__name__.rpartition('.')[2], module.__doc__
        command = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        module.add_arguments(command)
        command.set_defaults(command=module)
    args = parser.parse_args(argv)

    try:
        with warnings.catch_warnings():
            # MMDetection's own deprecations, which our users can do nothing about.
            warnings.filterwarnings('ignore', module='mm(det|cv|engine)[.]|torch|importlib')
            if args.command not in (config, evaluate):
                from mmengine.logging import MMLogger

                MMLogger.get_current_instance().setLevel('ERROR')
            args.command.run(args)
    except InputError as error:
        print(f'error: {error}', file=sys.stderr)
        return 1
    except OSError as error:
        cure = 'Check the path, its permissions and the free space.'
        print(f'error: {error}. {cure}', file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
