"""The ways to run a range of layers, and the compilers that choose one for each device."""
