"""`python -m serving` is the `stagecoach` command, for a checkout that is not installed."""

from serving.cli import main

main()
