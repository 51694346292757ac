"""The heads that a `StageSpec` can name."""

from cluster.model.heads.base import Head
from cluster.model.heads.lm import LmHead
from cluster.model.heads.mtp import MtpHead

HEADS: dict[str, type[Head]] = {"lm": LmHead, "mtp": MtpHead}
