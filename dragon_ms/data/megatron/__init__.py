"""Megatron's indexed corpora: their files, their samples and their blends."""
