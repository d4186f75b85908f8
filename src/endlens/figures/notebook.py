"""A result as a notebook's output. It carries plotly.js, so it works offline."""

from html import escape

from endlens.figures.catalogue import charts_of
from endlens.results import Result
from endlens.results.study import Study
from endlens.text import visible


def notebook_html(result: Result) -> str:
    parts = [_claims(result)] if isinstance(result, Study) else []
    for index, chart in enumerate(charts_of(result)):
        if chart.figure.layout.scene.aspectmode:  # a page's own buttons isolate a prompt
            chart.figure.update_traces(showlegend=True)
            chart.figure.update_layout(legend_itemclick="toggleothers")
        plot = chart.figure.to_html(
            full_html=False, include_plotlyjs=index == 0, config={"displayModeBar": False}
        )
        parts.append(
            '<figure style="margin:0 0 1.5em;max-width:900px;overflow-x:auto">'
            f'<div style="min-width:{chart.least_width}px">{plot}</div>'
            f"<figcaption>{_text(chart.caption)}</figcaption></figure>"
        )
    # The classes keep a notebook from setting a prompt's dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _claims(study: Study) -> str:
    items = (
        f"<li>{_text(claim.claim)}: <b>{_text(claim.verdict)}</b> ({_text(claim.measured)})</li>"
        for claim in study.claims
    )
    return f"<ul>{''.join(items)}</ul>"


def _text(text: str) -> str:
    return escape(visible(text))
