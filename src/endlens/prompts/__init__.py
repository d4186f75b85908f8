"""Prompts: their shape, their files, wrappers, refusal labels and the bundled sets."""
