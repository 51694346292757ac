"""`ray start`, but waiting for the node's agents for as long as a busy machine needs."""

import os
import sys
import time

import psutil
from ray.scripts.scripts import start

from cluster.runtime.ray_env.compat import agents_on
from cluster.runtime.ray_env.local import agent_ports
from cluster.runtime.ray_env.variables import AGENT_WAIT


def listening():
    return {c.laddr.port for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN}


if __name__ == "__main__":
    os.environ.update(AGENT_WAIT)
    with agent_ports() as ports, agents_on(ports):
        start.main(sys.argv[1:], standalone_mode=False)
        while not listening().issuperset(ports.values()):
            time.sleep(0.2)
