"""Links and their rendezvous, with the two ends on two threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from cluster.errors import PipelineError
from cluster.messages import Batch
from cluster.plan.devices import devices_of
from cluster.plan.nodes import Node
from cluster.runtime.executor.chain_config import link_between
from cluster.runtime.transport.activations import GlooLink, InlineLink
from cluster.runtime.transport.messages import STEP_MESSAGES, BatchMessage
from cluster.runtime.transport.peer import encoder
from cluster.runtime.transport.process_groups import Rendezvous

CPU = torch.device("cpu")
BOUNDARY = {
    "hidden": torch.randn(5, 3).bfloat16().T,
    "residual": np.arange(6, dtype=np.float32).reshape(2, 3),
    "indices": torch.tensor([[7, -1]]),
    "nothing": torch.empty(0, 4),
}


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def over_a_socket(activations):
    message = BatchMessage(0, Batch(0, []), activations=activations)
    return STEP_MESSAGES.decode(encoder.encode(message)).activations


def collective_ends():
    host = Rendezvous("127.0.0.1", 0, 30)
    with ThreadPoolExecutor(2) as pool:
        places = enumerate([host, Rendezvous(*host.address, 30)])
        groups = list(pool.map(lambda place: place[1].join("link", place[0], 2, CPU), places))
    return [GlooLink(group, pytest.fail) for group in groups]


@pytest.mark.parametrize("ends", [lambda: (InlineLink(), InlineLink()), collective_ends])
def test_named_tensors_arrive_in_order_and_a_send_does_not_wait(ends):
    sender, receiver = ends()
    announced, boundaries = [], [BOUNDARY, {}, {"hidden": torch.randn(2048, 2048)}, BOUNDARY]
    for boundary in boundaries:
        sender.send(boundary, lambda sent: announced.append(over_a_socket(sent)))
    waits = [receiver.receive(activations) for activations in announced]
    for boundary, wait in zip(boundaries, waits, strict=True):
        arrived = {
            name: torch.tensor(value) if isinstance(value, np.ndarray) else value
            for name, value in wait().items()
        }
        sent = {name: torch.as_tensor(value) for name, value in boundary.items()}
        torch.testing.assert_close(arrived, sent, rtol=0, atol=0)


def test_closing_a_rendezvous_frees_whoever_waits_on_it():
    host = Rendezvous("127.0.0.1", 0, 30)
    with ThreadPoolExecutor(2) as pool:
        places = enumerate([host, Rendezvous(*host.address, 30)])
        groups = list(pool.map(lambda place: place[1].join("link", place[0], 2, CPU), places))
        waits = [
            pool.submit(groups[0].recv([torch.zeros(1)], 1, 0).wait),
            pool.submit(host.join, "nobody comes", 0, 2, CPU),
        ]
        host.close()
        assert [type(wait.exception(20)) for wait in waits] == [RuntimeError, PipelineError]


def test_a_rendezvous_is_bounded():
    with pytest.raises(PipelineError, match="link 1 did not form in 1 s"):
        Rendezvous("127.0.0.1", 0, 1).join("link 1", 0, 2, CPU)


def test_the_collective_link_is_the_default_between_gpus():
    def device(gpus, stages=1):
        return devices_of(Node("a", "a", 1, 10**11, gpus=gpus), [1] * stages)[0]

    cpu, gpu, shared = device(0), device(1), device(1, stages=2)
    pairs = (gpu, gpu), (cpu, gpu), (cpu, cpu), (shared, shared)
    assert [link_between(*pair, "auto") for pair in pairs] == ["nccl"] + ["inline"] * 3
    assert [link_between(*pair, "collective") for pair in pairs] == ["nccl"] + ["gloo"] * 3
    assert link_between(gpu, gpu, "ray") == "inline"
