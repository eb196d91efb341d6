"""`training.startup_autotune`: the search for the largest batch that fits."""

from pydantic import model_validator

from dragon_ms.config.loader.section import BadKey, Count, Natural, Switched


class Autotune(Switched):
    """Sets `batch_size` before the first step, from real updates in processes of their own."""

    target_device_memory_mb: Natural = 0
    """The peak that a batch must stay within, in MiB. On CPU it is the resident memory of the whole process."""
    min_batch_size: Count = 1
    """The first size that is tried."""
    max_batch_size: Count | None = None
    """The last. Unset: `runner_config.batch_size`."""
    probe_steps: Count = 1
    """Updates in each probe."""
    binary_search: bool = True
    """After doubling, bisects between the last size that fits and the first that does not."""

    @model_validator(mode="after")
    def _check_range(self) -> "Autotune":
        if self.enabled and not self.target_device_memory_mb:
            raise BadKey("target_device_memory_mb", "is missing; give the memory that a step may take, in MiB")
        if self.max_batch_size and self.max_batch_size < self.min_batch_size:
            raise BadKey("max_batch_size", f"is {self.max_batch_size}, below min_batch_size ({self.min_batch_size})")
        return self
