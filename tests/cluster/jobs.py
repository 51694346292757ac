"""Use the test hosts' cluster from its head, as a user would, and see what is left running."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks.processes import frozen
from tests.support.hosts import DISK
from tests.support.live import assert_like_transformers, events, wait_until

PROJECT = f"{DISK}/project"
PROMPT = [5, 200, 17, 99]


def ray_api(head, path):
    headers = {"Authorization": f"Bearer {head.environment['RAY_AUTH_TOKEN']}"}
    url = f"http://127.0.0.1:8265/api/{path}"
    return head.call(httpx.get, url, headers=headers, timeout=60, trust_env=False).json()


def ask(head, path, body=None):
    method, url = "POST" if body else "GET", f"http://127.0.0.1:8000{path}"
    return head.call(httpx.request, method, url, json=body, timeout=120, trust_env=False)


def submit(head, name, *arguments):
    options = "--address=http://127.0.0.1:8265", f"--submission-id={name}", "--no-wait"
    command = "python", "-m", "serving", *arguments
    head.run("ray", "job", "submit", *options, "--working-dir", ".", "--", *command, cwd=PROJECT)


def submit_server(head):
    """Returns the job's name. The job notices faults and moves its layers quickly."""
    name = f"server-{len(ray_api(head, 'jobs/'))}"
    flags = "--stages=2", "--link=collective", "--node-wait=200", "--spares=0"
    hurry = "--stage-timeout=6", "--recovery-wait=3", "--rebalance-after=1"
    submit(head, name, "serve", "model", *flags, *hurry)
    return name


def running_jobs(head):
    jobs = ray_api(head, "jobs/")
    return [j["submission_id"] for j in jobs if j["submission_id"] and j["status"] == "RUNNING"]


def stop_job(head, name):
    head.run("ray", "job", "stop", "--address=http://127.0.0.1:8265", "--no-wait", name)
    wait_until(lambda: name not in running_jobs(head))


def homes(head):
    """The addresses of the stages, or False unless the pipeline is ready."""
    state = ask(head, "/v1/pipeline").json()
    return state["state"] == "ready" and sorted(stage["address"] for stage in state["stages"])


def log_with(head, name, words):
    def look():
        ended = ray_api(head, f"jobs/{name}")["status"] not in ("PENDING", "RUNNING")
        log = ray_api(head, f"jobs/{name}/logs")["logs"]
        assert words in log or not ended, log
        time.sleep(0.5)
        return words in log and log

    return wait_until(look, 300)


def stagecoach(head, *arguments, code=0):
    return head.run("python", "-m", "serving", *arguments, code=code, cwd=PROJECT)


def living(head, kind):
    rows = ray_api(head, f"v0/{kind}?limit=1000")["data"]["result"]["result"]
    return [row for row in rows if row["state"] not in ("DEAD", "REMOVED")]


def assert_all_is_freed(head, worker):
    wait_until(lambda: not living(head, "placement_groups"))
    ours = "StageWorker", "Owner", "Probe", "Pipeline"
    wait_until(lambda: not any(a["class_name"].endswith(ours) for a in living(head, "actors")))
    wait_until(lambda: not any(host.processes("StageWorker") for host in (head, worker)))


def assert_serves(head, prefix, model):
    body = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "logprobs": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    [choice] = ask(head, f"{prefix}/v1/completions", body).json()["choices"]
    logprobs = [[value] for value in choice["logprobs"]["token_logprobs"]]
    assert_like_transformers(model, PROMPT, choice["token_ids"], logprobs)


@contextlib.contextmanager
def open_streams(head, worker):
    """Frozen stages hold them up until the block ends, and then they must finish."""
    body = {"prompt": PROMPT, "max_tokens": 100, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True}
    with ThreadPoolExecutor(20) as pool:
        with frozen(head.processes("StageWorker") + worker.processes("StageWorker")):
            replies = []
            # Serve hands the question to the idlest replica, so each needs a stream.
            while not ask(head, "/v1/pipeline").json()["requests_running"]:
                assert len(replies) < 20
                replies.append(pool.submit(ask, head, "/v1/completions", body))
                time.sleep(0.5)
            yield
        for reply in replies:
            assert "error" not in (chunks := events(reply.result()))[-1], chunks[-1]
            assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks) == 100
