"""A reward function that the user names as `module:function`."""

import importlib
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from dragon_ms.errors import ConfigError, DataError
from dragon_ms.train.methods.gdpo.prompts import Prompt


class Reward:
    """Calls `function(prompt, continuation, **fields)`, with those of a prompt's fields that the function takes."""

    def __init__(self, key: str, name: str) -> None:
        self._label = f"training.gdpo.{key} ({name})"
        self._function = self._load(*name.split(":"))
        parameters = inspect.signature(self._function).parameters
        self._takes_any_field = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._fields = list(parameters)[2:]

    def __call__(self, prompt: Prompt, continuation: str) -> float:
        fields = {key: value for key, value in prompt.fields.items() if self._takes_any_field or key in self._fields}
        case = f"the prompt {prompt.text!r} with the continuation {continuation!r}"
        try:
            reward = self._function(prompt.text, continuation, **fields)
        except Exception as error:
            raise DataError(f"{self._label} failed on {case}: {_explain(error)}") from error
        if not isinstance(reward, Real | np.bool_) or not math.isfinite(reward):
            raise DataError(f"{self._label} must return a number, but gave {reward!r} for {case}.")
        return float(reward)

    def _load(self, module: str, attribute: str) -> Callable[..., Any]:
        if os.getcwd() not in sys.path:  # the `dragon` command does not put it there
            sys.path.append(os.getcwd())
        try:
            function = getattr(importlib.import_module(module), attribute, None)
        except Exception as error:
            raise ConfigError(
                f"{self._label} cannot be imported: {_explain(error)}. "
                "Modules are looked for on PYTHONPATH and in the current folder."
            ) from error
        if not callable(function):
            raise ConfigError(f"{self._label} names no function: {module} has none called {attribute}.")
        return function


def _explain(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_users = frame.filename != __file__ and os.path.isfile(frame.filename)
    return f"{type(error).__name__}: {error}" + (f" ({frame.filename}, line {frame.lineno})" if is_users else "")
