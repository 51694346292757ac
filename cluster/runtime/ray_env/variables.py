"""Settings of the Rays that we start. This imports no Ray, which reads some of them at import."""

import os
import sys
from pathlib import Path

# How long a raylet waits for its agents to register. Ray's default is 30 s.
AGENT_WAIT = {"RAY_agent_register_timeout_ms": "300000"}
# Ray's default is 15, at which any other busy process starves the stages.
NICENESS_VARIABLE = "RAY_worker_niceness"
# Serve kills a proxy that misses three such checks. A busy machine needs more than the default 5 s.
PATIENT_SERVE = {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20"}
_LOG_ROTATION = {"RAY_ROTATION_MAX_BYTES": str(8 << 20), "RAY_ROTATION_BACKUP_COUNT": "1"}
_MEMBERS_DEFAULTS = {
    # The daemons and the engine notice a silent machine. Ray must not drop one that is only busy.
    "RAY_health_check_failure_threshold": "20",
    "RAY_grpc_keepalive_timeout_ms": "60000",
    # A worker is forked in less time than a driver takes to ask for it.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


def for_any_ray() -> dict[str, str]:
    return {
        NICENESS_VARIABLE: os.environ.get(NICENESS_VARIABLE, "0"),
        **AGENT_WAIT,
        **_LOG_ROTATION,
    }


def for_members(is_alone: bool) -> dict[str, str]:
    """For the Ray of `up` and `join`. One that `is_alone` listens only on loopback."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if is_alone else "1",
        "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
        "RAY_enable_metrics_collection": "0",  # Its agent is dormant, and has no TLS.
        # For jobs.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        **{name: os.environ.get(name, value) for name, value in _MEMBERS_DEFAULTS.items()},
        **for_any_ray(),
        **PATIENT_SERVE,
    }
