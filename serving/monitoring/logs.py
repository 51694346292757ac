"""The form of a server's log lines."""

import logging

LOG_TIME = "%Y-%m-%d %H:%M:%S"


def log_to(handler: logging.Handler, who: str = "") -> None:
    handler.setFormatter(logging.Formatter(f"%(asctime)s {who}%(message)s", LOG_TIME))
    logger = logging.getLogger("stagecoach")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
