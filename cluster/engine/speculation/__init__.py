"""Speculative decoding: draft tokens go down the chain right behind the last real token.

`speculator.py` sends and verifies them, and `policy.py` says how many are worth it. They come from
a `Drafter`: one of `registry.py`, or the draft model of `model.py`.
"""
