"""Keeps the sockets of ranks that are all on one machine out of the network's reach.

Left alone, gloo and NCCL listen on the machine's outward address, and ask no one who connects for a password.
"""

import sys

_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
# Each group reads these from the environment when it is made. Windows has no such name for its interface.
LOOPBACK = {} if sys.platform == "win32" else dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _INTERFACE)
