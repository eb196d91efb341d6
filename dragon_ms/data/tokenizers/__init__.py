"""Tokenizers: bytes, characters, plain ids, SentencePiece, and Hugging Face's."""

from dragon_ms.data.tokenizers.base import SpecialIds, StreamDecoder, Tokenizer
from dragon_ms.data.tokenizers.hugging_face import HuggingFaceTokenizer
from dragon_ms.data.tokenizers.loading import load_tokenizer
from dragon_ms.data.tokenizers.sentence_piece import SentencePieceTokenizer
from dragon_ms.data.tokenizers.simple import ByteTokenizer, CharTokenizer, PretokenizedTokenizer
from dragon_ms.data.tokenizers.text_loss import MAX_TEXT_LOSS, TextLoss

__all__ = [
    "MAX_TEXT_LOSS",
    "ByteTokenizer",
    "CharTokenizer",
    "HuggingFaceTokenizer",
    "PretokenizedTokenizer",
    "SentencePieceTokenizer",
    "SpecialIds",
    "StreamDecoder",
    "TextLoss",
    "Tokenizer",
    "load_tokenizer",
]
