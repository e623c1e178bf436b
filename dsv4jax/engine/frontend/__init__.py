"""Turns prompts into requests, and sampled tokens into results. Nothing here imports JAX.

`intake` prepares a request on its caller's thread, and `output` makes its results on the stepping thread. Grammars are
compiled by `grammar`, after a trial in another process, and `mask_queue` computes their masks on threads of its own.
`collector` gathers the results of a call that blocks.
"""
