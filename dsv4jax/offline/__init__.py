"""`dsv4jax offline` runs a JSON Lines file of requests into a file of results, and resumes where a run stopped.

`requests` reads the input, `results` owns the output, and `batch` passes the one through the server's `Service` into
the other. `fingerprint` identifies a checkpoint, so that a resumed run cannot mix the answers of two. Only `__main__`
and `fingerprint` know about models.
"""
