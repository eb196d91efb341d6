"""Training methods: what a job may do around the update. A new one subclasses `Method`, and is listed here."""

from dragon_ms.config import Config
from dragon_ms.train.methods.base import Method
from dragon_ms.train.methods.continual_backprop import ContinualBackprop
from dragon_ms.train.methods.gdpo.policy import Gdpo

METHODS = (Gdpo, ContinualBackprop)


def methods_of(config: Config) -> list[type[Method]]:
    return [method for method in METHODS if getattr(config.training, method.name).enabled]
