"""The one reader of prompt files: text, CSV, TSV, JSON, JSON Lines, Parquet and xlsx."""

from endlens.prompts.files.labels import read_classes, read_labels
from endlens.prompts.files.reader import read_prompts, read_rows
from endlens.prompts.files.rows import Row

__all__ = ["Row", "read_classes", "read_labels", "read_prompts", "read_rows"]
