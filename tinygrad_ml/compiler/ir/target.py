"""The CPU that code is generated for, and the memory sizes that generated code assumes."""

from dataclasses import dataclass
from functools import cache, cached_property

import llvmlite.binding as llvm

# Readable bytes after every buffer, so that an unmasked load may overrun it by one vector.
SLACK_BYTES = 128  # 16 lanes of 8 bytes


@dataclass(frozen=True)
class Target:
    """An LLVM target triple, CPU name and feature string, such as "+avx2,-avx512f"."""

    triple: str
    cpu: str
    features: str

    @cached_property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx" in features else 16

    @cached_property
    def register_count(self) -> int:
        """The number of vector registers."""
        return 16 if self.triple.startswith("x86") and self.vector_bytes < 64 else 32

    @cached_property
    def cache_line_bytes(self) -> int:
        """128 on Apple's Arm chips, under macOS or Linux, and otherwise 64."""
        is_macos_on_arm = self.triple.startswith(("arm64-apple", "aarch64-apple"))
        return 128 if is_macos_on_arm or self.cpu.startswith("apple") else 64

    # The cache sizes follow from the kind of CPU, not from the core that happens to compile, so
    # that a CPU with two kinds of cores gives the same schedules, and the same bits, every time.
    @cached_property
    def l1_bytes(self) -> int:
        """The smallest level 1 data cache that this kind of CPU has."""
        return (32 if self.triple.startswith("x86") else 64) << 10

    @cached_property
    def l2_bytes(self) -> int:
        """A core's level 2 cache, or its share of one."""
        if self.register_count == 32:
            return 1 << 20
        return (256 if self.cpu.endswith(("bridge", "well", "skylake")) else 512) << 10


@cache
def get_host_target() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
