"""The programs that each DP rank runs, and the named inputs, outputs and state that they work on.

The functions here are traced inside `shard_map`, so their shapes are those of one rank.
"""
