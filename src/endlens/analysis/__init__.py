"""Functions from traces to results. They never print, plot or load."""
