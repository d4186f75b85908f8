"""The only code that names anything of vLLM's. It is written against 0.32 to 0.36."""
