"""Digests of files, and the folders in which Stagecoach caches what it can make again."""
