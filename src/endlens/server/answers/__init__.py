"""What the server writes itself, in OpenAI's shapes."""
