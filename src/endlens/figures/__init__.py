"""Charts of results. Drawing needs neither a model nor torch."""

from endlens.figures.catalogue import charts, charts_of
from endlens.figures.chart import Chart
from endlens.figures.files import export, export_all
from endlens.figures.notebook import notebook_html

__all__ = ["Chart", "charts", "charts_of", "export", "export_all", "notebook_html"]
