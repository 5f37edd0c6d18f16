"""What a command has imported is left out of later collections, and what is made afterwards is not."""

import subprocess
import sys

PROGRAM = """import gc, weakref
from oslo.imports import importing_libraries
with importing_libraries():
    import json
assert not gc.get_freeze_count()
with importing_libraries():
    assert not gc.isenabled()
    import asyncio, email.mime.multipart, http.server, numpy, unittest.mock
assert gc.isenabled() and gc.get_freeze_count()

class Cycle:
    def __init__(self):
        self.own = self

later = weakref.ref(Cycle())
gc.collect()
assert later() is None
"""


def test_only_a_large_import_is_frozen_and_later_cycles_are_collected():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=100)
