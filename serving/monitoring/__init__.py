"""Metrics, request logs, the timeline and the status page."""
