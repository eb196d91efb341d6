"""What a run's newest weights show: a sample, and with a text, their activity and their graph."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from dragon_ms import runtime
from dragon_ms.analysis.activity import Activity
from dragon_ms.analysis.neuron_graph import Wiring, study_wiring
from dragon_ms.analysis.probe import record_activity
from dragon_ms.analysis.runs import Run
from dragon_ms.checkpoint import StoredModel, open_model
from dragon_ms.checkpoint.merge import bdh_settings
from dragon_ms.checkpoint.tensors import LazyTensor, stored_whole
from dragon_ms.config.generation import GenerationSettings
from dragon_ms.data import Tokenizer
from dragon_ms.errors import DragonError
from dragon_ms.inference.generation import Generator
from dragon_ms.inference.loading import instantiate, tokenizer_of
from dragon_ms.model.capacity import check_model_fits

logger = logging.getLogger(__name__)

_SAMPLE_TOKENS = 300
_SAMPLE_TEMPERATURE = 0.8


@dataclass(frozen=True)
class Questions:
    """What is asked of every model."""

    prompt: str | None = None
    """None: no sample."""
    text: str | None = None
    """None: no neurons."""
    tokens: int = 4096
    threshold: float | None = None


@dataclass
class Findings:
    step: int | None = None
    heads: int = 1
    sample: tuple[str, str] | None = None
    """The prompt as the model read it, and what it wrote."""
    pieces: list[str] = field(default_factory=list)
    """The text of each token. It is empty where a character goes on in the next one."""
    activity: Activity | None = None
    wiring: Wiring | None = None
    notes: list[str] = field(default_factory=list)
    """What could not be shown, and why."""


def examine(run: Run, questions: Questions) -> Findings:
    """A model that cannot answer leaves a note, and the rest of the report stands."""
    findings = Findings()
    if questions.prompt is None and questions.text is None:
        return findings
    with _noting(run, findings, "Nothing is shown of the weights"):
        if run.no_model:
            raise DragonError(run.no_model)
        runtime.configure()
        stored, tokenizer = _load_newest(run)
        findings.step, findings.heads = stored.step, stored.settings.n_head
        if questions.prompt is not None:
            with _noting(run, findings, "There is no sample"):
                findings.sample = _sample(stored, tokenizer, questions.prompt)
        if questions.text is not None and stored.settings.model_type != "bdh":
            findings.notes.append(f"Neurons are shown for BDH alone, and this model is {stored.settings.model_type}.")
        elif questions.text is not None:
            with _noting(run, findings, "There is no activity"):
                ids = _ids(tokenizer, questions.text)[: questions.tokens]
                findings.pieces = list(map(tokenizer.stream_decoder().push, ids))
                findings.activity = record_activity(
                    instantiate(stored, stored.settings.replace(fused_kernels=False)), ids
                )
            with _noting(run, findings, "There is no graph"):
                encoder = stored.read("encoder") * bdh_settings(stored).gating.own_token_gains(stored.read)[:, None]
                findings.wiring = study_wiring(stored.read("decoder"), encoder, questions.threshold)
    return findings


def _load_newest(run: Run) -> tuple[StoredModel, Tokenizer]:
    """Reads it all at once, because a run in progress deletes its old checkpoints. If that was now, it tries again."""
    while True:
        stored = open_model(run.path)
        check_model_fits(stored.settings)
        try:
            weights = {name: LazyTensor.of(weight) for name, weight in stored.weights.items()}
            return replace(stored, source=stored_whole(stored.path, weights)), tokenizer_of(stored)
        except (DragonError, OSError):
            if stored.path.exists():
                raise


def _sample(stored: StoredModel, tokenizer: Tokenizer, prompt: str) -> tuple[str, str]:
    settings = GenerationSettings(max_tokens=_SAMPLE_TOKENS, temperature=_SAMPLE_TEMPERATURE)
    generator = Generator(stored.settings, tokenizer, settings, stream_length=stored.stream_length)
    prompts = [generator.encode(prompt)]
    opening, *rest = (text for _, text in generator.stream(instantiate(stored), prompts))
    return opening, "".join(rest)


def _ids(tokenizer: Tokenizer, text: str) -> np.ndarray:
    ids = tokenizer.encode(text)
    if len(ids) == 0:
        raise DragonError(f"The text gives no tokens with this model's tokenizer ({tokenizer}).")
    return ids


@contextmanager
def _noting(run: Run, findings: Findings, consequence: str) -> Iterator[None]:
    try:
        yield
    except DragonError as error:
        findings.notes.append(f"{consequence}. {error}")
        logger.warning("%s: %s", run.name, findings.notes[-1])
