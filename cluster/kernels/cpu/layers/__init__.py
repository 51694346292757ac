"""Whole layers and blocks of experts, each in one call."""
