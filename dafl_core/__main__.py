import os
import sys
from typing import NoReturn

from dafl_core.jobs.process import run_process


def run_cli() -> NoReturn:
    if not sys.stderr.isatty():
        # The libraries' download bars would write carriage returns. tqdm reads this on import.
        os.environ["TQDM_DISABLE"] = "1"
    from dafl_core.cli.parser import main  # noqa: PLC0415

    run_process(main)


if __name__ == "__main__":
    run_cli()
