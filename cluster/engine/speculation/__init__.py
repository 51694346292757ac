"""Guess tokens ahead, and send them down the pipe behind the true one.

`engine.py` sends and judges guesses, `policy.py` says how many are worth it, and `ngram.py` and
`model.py` each make them, behind the interface in `drafter.py`.
"""
