"""The section of a feature that is off by default."""

from collections.abc import Iterator

from dragon_ms.config.loader.section import Section


class Switched(Section):
    """While `enabled` is false, its other keys are listed as having no effect."""

    enabled: bool = False
    """Turns it on."""

    def unused(self) -> Iterator[str]:
        if not self.enabled:
            yield from (key for key in type(self).model_fields if key != "enabled")
