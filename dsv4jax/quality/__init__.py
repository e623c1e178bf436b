"""`dsv4jax quality` measures how far one way of loading a model moves its predictions from another's.

`inputs` reads the settings and the text, `metrics` compares two models on it, and `__main__` prints the table.
"""
