"""What the fork server of `processes` imports, for all its children."""

from contextlib import suppress

from dragon_ms.errors import DragonError
from dragon_ms.parallel.cpu_cluster.membership import load_hooks
from dragon_ms.runtime import import_mindspore

with suppress(DragonError):  # without CANN a plan needs no C++ compiler, and a rank will report its absence
    load_hooks()
import_mindspore()
