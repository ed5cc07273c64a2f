"""The tasks of `gpu_check_torch.py`. Each is one rank's part of a step."""
