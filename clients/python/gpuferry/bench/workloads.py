"""The six workloads. Each is some tensors of equal rows, and a way of choosing rows to move."""

from dataclasses import dataclass, replace

KIB = 1024


@dataclass(frozen=True)
class Workload:
    """The tensors that each side holds, and how many of their rows one transfer moves."""

    name: str
    row_bytes: int
    #: Rows of each tensor.
    rows: tuple[int, ...]
    #: Rows that one transfer takes from each tensor, shuffled on both sides. 0: all, in order.
    picks: int
    repeats: int

    @property
    def nbytes(self) -> int:
        """Bytes in one transfer."""
        return self.row_bytes * (self.picks * len(self.rows) or sum(self.rows))

    @property
    def footprint(self) -> int:
        """Bytes that each side holds."""
        return self.row_bytes * sum(self.rows)

    def shrunk(self, factor: int) -> "Workload":
        """The same workload with `factor` times fewer rows."""
        rows = tuple(-(-count // factor) for count in self.rows)
        return replace(self, rows=rows, picks=self.picks and max(1, self.picks // factor))


def _llama_8b() -> tuple[int, ...]:
    """Llama-3.1-8B in bf16, in rows of 4,096 elements."""
    attention, feed_forward, norms = (4096, 1024, 1024, 4096), (14336,) * 3, (1, 1)
    return (128_256, *(attention + feed_forward + norms) * 32, 1, 128_256)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("small", 4 * KIB, (65_536,), picks=1, repeats=5000),
        Workload("bulk", 8 * KIB, (131_072,), picks=0, repeats=30),
        Workload("kv", 32 * KIB, (65_536,), picks=32_768, repeats=30),
        Workload("fine", 4 * KIB, (65_536,), picks=32_768, repeats=30),
        Workload("tokens", 2 * KIB, (16_384,) * 64, picks=8192, repeats=30),
        Workload("weights", 8 * KIB, _llama_8b(), picks=0, repeats=10),
    )
}
