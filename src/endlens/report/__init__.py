"""Results as self-contained HTML pages."""

from endlens.report.pages import page

__all__ = ["page"]
