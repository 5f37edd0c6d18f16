"""Says what a job is about to do, before a step that is silent for seconds."""

import os
import sys


def announce(activity: str) -> None:
    """Writes a line such as "Loading gpt2..." on the first rank, to standard error, since the output may be data."""
    if os.environ.get("RANK", "0") == "0":
        print(f"{activity}...", file=sys.stderr, flush=True)
