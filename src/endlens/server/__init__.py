"""A guard behind OpenAI's HTTP API. All but `settings` needs the `serve` extra."""
