"""What a context tells about its plans and its memory."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Explanation:
    """The plan that a call takes, and why.

    `plan` starts with unfused, fused or overlapped, and `reason` with pinned, tuned, reserved or default.
    """

    plan: str
    reason: str

    def __str__(self) -> str:
        return f"{self.plan} ({self.reason})"


@dataclass(frozen=True)
class DeviceMemory:
    """The bytes that a context holds on its GPU or NPU, outside PyTorch's allocator. On the CPU all are 0.

    `workspace` holds intermediate results, and `buffers` are those that peers reach. `libraries` is an estimate of
    what the vendor's libraries took. `tensors` are prepared weights, and `spare` is kept for reuse.
    """

    workspace: int = 0
    buffers: int = 0
    libraries: int = 0
    tensors: int = 0
    spare: int = 0

    @property
    def total(self) -> int:
        return self.workspace + self.buffers + self.libraries + self.tensors + self.spare
