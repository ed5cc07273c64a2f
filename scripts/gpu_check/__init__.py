"""The parts of `gpu-check`.

| File | Job |
|---|---|
| `report` | the verdicts and tables, as Markdown |
| `host` | the GPUs, and starting ranks on them within a deadline |
| `correctness`, `one_card`, `several_cards` | the steps, and what passes each |
| `worker` | one rank of the steps that use PyTorch, in a process of its own |
"""
