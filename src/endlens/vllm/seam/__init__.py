"""The only code that imports vLLM. `startup` says which versions it is written against."""
