"""A server that starts when it is first called. Its port is tried in `test_encryption`."""

import contextlib
import subprocess
import urllib.request

import psutil

from cluster.runtime.ray_env import dormant
from cluster.runtime.transport.net import free_port
from tests.support.live import wait_until

SERVER = """
import http.server, pathlib, sys
pathlib.Path(__file__).with_name(sys.argv[1]).touch()
place = "127.0.0.1", int(sys.argv[1])
http.server.HTTPServer(place, http.server.SimpleHTTPRequestHandler).serve_forever()
"""


def test_the_call_that_wakes_a_server_is_answered_and_wakes_another(tmp_path):
    (script := tmp_path / "server.py").write_text(SERVER)
    first, second = (("127.0.0.1", free_port()) for _ in range(2))
    with contextlib.ExitStack() as stack:
        for own, *woken in [second], [first, second]:
            command = *dormant.command(own, *woken), script, str(own[1])
            server = stack.enter_context(subprocess.Popen(command, cwd=tmp_path))
            stack.callback(server.kill)
            wait_until(psutil.Process(server.pid).net_connections)
        assert list(tmp_path.iterdir()) == [script]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{first[1]}/server.py", timeout=60) as answer:
            assert answer.read().decode() == SERVER
        wait_until((tmp_path / str(second[1])).exists)
