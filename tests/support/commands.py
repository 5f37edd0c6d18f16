"""The `oslo` command, in this process."""

import contextlib
import io

from oslo.cli import main


def printed_by(arguments, folder="."):
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        main(list(map(str, arguments)))
    return output.getvalue()
