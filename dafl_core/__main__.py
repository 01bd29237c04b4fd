from typing import NoReturn

from dafl_core.cli.parser import main
from dafl_core.jobs.process import run_process


def run_cli() -> NoReturn:
    run_process(main)


if __name__ == "__main__":
    run_cli()
