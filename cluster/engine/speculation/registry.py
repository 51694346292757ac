"""The drafters that `--draft` can name. Any other value names a draft model."""

from cluster.config.parts import MTP, NGRAM
from cluster.engine.speculation import drafter, mtp, ngram

DRAFTERS: dict[str, type[drafter.Drafter]] = {
    NGRAM: ngram.NgramDrafter,
    MTP: mtp.MtpDrafter,
}
