"""Settings. Users give flat keys, and each component takes only the parts that it needs."""

from cluster.config.settings import PipelineSettings, Settings, load_settings

__all__ = ["PipelineSettings", "Settings", "load_settings"]
