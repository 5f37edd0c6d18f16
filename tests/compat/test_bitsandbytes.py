"""Nothing that oslo does makes bitsandbytes look on the Hub."""

import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, kernels
asked = []
kernels.get_kernel = lambda name, **_: asked.append(name)
ctypes.CDLL.has_avx512bf16_cpu = lambda self: True
{action}
import bitsandbytes
print(len(asked))
"""
ACTIONS = {
    "a plain import": ("", 1),
    "LoRA": (
        "import oslo, peft; from tests.support.models import plain\n"
        "oslo.get_peft_model(plain('LlamaForCausalLM'), peft.LoraConfig())",
        0,
    ),
    "offline": ("from oslo.compat.bitsandbytes import *; import_bitsandbytes_offline()", 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ACTIONS)
def test_the_hub_is_not_asked_for_a_kernel(name):
    action, requests = ACTIONS[name]
    ran = subprocess.run([sys.executable, "-c", PROGRAM.format(action=action)], capture_output=True, text=True)
    assert ran.stdout.split()[-1:] == [str(requests)], ran.stderr
