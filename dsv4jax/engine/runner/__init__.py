"""The host's side of the devices: it compiles the programs, packs their inputs, launches them and reads their outputs.

`DeviceRunner` is the entry point. It holds an executor, which runs programs on this host's devices; a transport, which
makes every host run the same ones; and, if the engine drafts, a proposer.
"""
