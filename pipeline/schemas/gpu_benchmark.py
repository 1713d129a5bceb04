"""The planner's measurements on a GPU, and the settings that follow from them."""

from dataclasses import dataclass
from typing import Any, Self

# Smaller gains are within the noise of a one-second measurement.
_MIN_SPEEDUP = 1.1


@dataclass(frozen=True, kw_only=True)
class GpuBenchmark:
    """Rates are training episodes per second of the space's reference."""

    device_name: str
    eager_rate: float
    captured_rate: float | None
    """None if capture was not tried, failed, or gave other weights than eager execution."""
    capture_error: str | None
    uses_capture: bool
    fused_rate: float | None = None
    """None if the fused kernels were not tried, failed, or were less accurate than torch's."""
    fusion_error: str | None = None
    uses_fused_kernels: bool = False
    total_rates: dict[int, float]
    """Summed over the trials on one GPU, by their number. Only numbers that fit in memory."""

    @property
    def trials_per_gpu(self) -> int:
        """The smallest number of trials that comes close to the highest total rate."""
        best_rate = max(self.total_rates.values())
        return min(
            count for count, rate in self.total_rates.items() if _MIN_SPEEDUP * rate >= best_rate
        )

    def to_json(self) -> dict[str, Any]:
        """Serialize for plan.json."""
        return {
            "device": self.device_name,
            "eager_rate": self.eager_rate,
            "captured_rate": self.captured_rate,
            "capture_error": self.capture_error,
            "uses_capture": self.uses_capture,
            "fused_rate": self.fused_rate,
            "fusion_error": self.fusion_error,
            "uses_fused_kernels": self.uses_fused_kernels,
            "total_rates": {str(count): rate for count, rate in self.total_rates.items()},
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Invert `to_json`."""
        return cls(
            device_name=stored["device"],
            eager_rate=stored["eager_rate"],
            captured_rate=stored["captured_rate"],
            capture_error=stored["capture_error"],
            uses_capture=stored["uses_capture"],
            fused_rate=stored.get("fused_rate"),
            fusion_error=stored.get("fusion_error"),
            uses_fused_kernels=stored.get("uses_fused_kernels", False),
            total_rates={int(count): rate for count, rate in stored["total_rates"].items()},
        )
