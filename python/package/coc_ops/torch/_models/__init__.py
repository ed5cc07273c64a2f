"""Sharding transformers' models. Importing it does not import transformers.

`plan` decides what to shard, on the evidence of `probes`. `parallelize` carries that out with the modules of
`layers` and `model`, and `load` does so with weights from a checkpoint.
"""
