"""Speculative decoding: draft tokens go down the chain right behind the last real token.

`scheduler.py` sends and verifies them, `policy.py` says how many are worth it, and `ngram.py` and
`model.py` each propose them, behind the interface in `drafter.py`.
"""
