"""Tokens to states: one scheduler, and the lanes that run its passes."""
