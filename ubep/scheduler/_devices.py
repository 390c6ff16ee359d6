"""What the scheduler knows about each kind of device."""

from dataclasses import dataclass

from ubep.scheduler._roles import Costs


@dataclass(frozen=True)
class Profile:
    line_bytes: int  # alignment of everything that is polled
    flag_bytes: int
    atomic_bytes: int  # the aligned block that the link writes whole, or 0
    protocol: str  # the fastest
    workers: int | None  # by default; None takes all that the device has
    quants: tuple[str, ...]
    costs: Costs


PROFILES = {
    # A thread copies about 10 GB/s, and counting is a few nanoseconds an expert.
    "cpu": Profile(
        line_bytes=64,
        flag_bytes=8,
        atomic_bytes=0,
        protocol="tff",
        workers=1,
        quants=("int8", "fp8"),
        costs=Costs(per_expert=0.002, per_byte=1e-4, metadata_start=0.2, send_start=0.2),
    ),
    # The 512-byte block and the choice of protocol are the UBEP paper's. The costs are estimates from the
    # published rates of one vector core, not measurements.
    "ascend": Profile(
        line_bytes=512,
        flag_bytes=32,
        atomic_bytes=512,
        protocol="sp",
        workers=None,
        quants=("int8",),
        costs=Costs(per_expert=0.2, per_byte=5e-5, metadata_start=3.0, send_start=3.0),
    ),
}
