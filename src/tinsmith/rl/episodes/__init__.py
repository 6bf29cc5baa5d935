"""Episodes of several turns, in which the user's tools or environment class answer the model.

`play.py` runs them, with `partners.py` to answer each turn and `template.py` for the tokens between turns. The user's
code runs in other processes: `processes.py` starts `host.py`, which runs it through `user_side.py`.
"""
