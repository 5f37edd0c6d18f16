"""A model that is loaded without a launcher opens nothing to the network."""

import os

import psutil

from tests.support import models
from tests.support.models import Layout
from tests.support.ranks import in_new_process


def sockets_after_loading():
    models.sharded("GPT2LMHeadModel", Layout(1, 1))
    addresses = {one.laddr.ip for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN}
    return os.environ.get("GLOO_SOCKET_IFNAME"), addresses


def test_a_group_of_one_listens_on_loopback():
    interface, addresses = in_new_process(sockets_after_loading)
    assert interface == "lo" and addresses <= {"127.0.0.1"}
