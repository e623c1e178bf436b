"""Reads and writes checkpoints.

`load` and `save` are the entry points. Both move weights from a `source.Source` to somewhere else, as `layout`
describes them.

- Sources: `stored` (safetensors), `orbax`, `seeded` (random), and `resident` (a loaded model). `quantize` and `placed`
  wrap another source.
- To the devices: `assemble`, with `stream` as its fast path and `packing` as its device programs. `tables` brings
  Engram's tables there, or to host memory.
- To files: `export` (safetensors) and `orbax`, inside a `folder`.
- Adapters: `adapter` converts them, `peft` holds their files, and `adapter_names` names their modules.
- Before any weight is read: `hub`, `metadata`, `encoder`, `safetensors`, `names`, `matrices` and `foreign`.
"""
