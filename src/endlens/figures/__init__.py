"""Charts of results. Drawing needs neither a model nor torch."""

from endlens.figures.catalogue import charts
from endlens.figures.chart import Chart
from endlens.figures.files import export, export_all
from endlens.figures.notebook import notebook_html

__all__ = ["Chart", "charts", "export", "export_all", "notebook_html"]
