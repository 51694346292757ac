"""Check the address of a server whose front is in its replica, on the machine that will listen."""

import contextlib

from cluster.config.parts import ServerSettings
from cluster.errors import ConfigError, PipelineError
from cluster.runtime.membership import client
from cluster.runtime.membership.view import AskView, LendPort
from cluster.runtime.transport import net
from serving.deploy.certificate import check_certificate

_loans = contextlib.ExitStack()  # They last as long as this process.


def claim_port(settings: ServerSettings) -> None:
    """A member's front gives its port up for this, unless it serves a model."""
    check_certificate(settings)
    with contextlib.suppress(ConfigError, PipelineError), contextlib.ExitStack() as stack:
        line = stack.enter_context(client.daemon())
        if (
            line.ask(AskView()).address.get("port", ServerSettings.model_construct().port)
            == settings.port
        ):
            line.ask(LendPort())
            _loans.push(stack.pop_all())
    if reason := net.why_not_listen(settings.host, settings.port):
        raise ConfigError(f"cannot listen on {settings.host} port {settings.port}: {reason}")
