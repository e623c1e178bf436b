"""The host's side of the devices: compiles the programs, packs their inputs and reads their outputs."""
