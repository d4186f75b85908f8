// Draws each chart from the JSON beside it, and serves its tabs and downloads.

const CONFIG = { displayModeBar: false, scrollZoom: "gl3d", showTips: false };

function saveText(text, filename) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv;charset=utf-8" }));
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function setUp(chart) {
  const { figure, csv, images } = JSON.parse(chart.querySelector("script").textContent);
  const plot = chart.querySelector(".plot");
  const inSpace = "scene" in figure.layout;
  const size = () => ({ width: plot.clientWidth, height: plot.clientHeight });
  fillLegend(chart.querySelector(".legend"), plot, figure.data);

  async function draw() {
    // Dragging a flat chart would zoom it, when a finger means to scroll the page.
    const layout = { ...figure.layout, ...size(), showlegend: false, ...(inSpace ? {} : { dragmode: false }) };
    await Plotly.newPlot(plot, figure.data, layout, CONFIG);
    if (inSpace) watchFlights(chart, plot);
    plot.parentElement.scrollLeft = plot.clientWidth; // a wide heat map opens on its last token
    plot.classList.add("drawn");
  }

  // A chart behind a tab has no width until it is shown.
  let drawing = null;
  new ResizeObserver(() => {
    if (!plot.clientWidth) return;
    drawing = drawing ? drawing.then(() => Plotly.relayout(plot, size())) : draw();
  }).observe(plot);

  for (const button of chart.querySelectorAll(".downloads button")) {
    const { form } = button.dataset;
    button.addEventListener("click", () => {
      if (form === "csv") return saveText(csv, `${chart.id}.csv`);
      const shown = { data: plot.data, layout: { ...plot.layout, showlegend: figure.layout.showlegend } };
      return Plotly.downloadImage(shown, { ...images[form], filename: chart.id });
    });
  }
}

for (const tab of document.querySelectorAll(".tabs button")) {
  tab.addEventListener("click", () => {
    for (const other of tab.parentElement.children) {
      other.setAttribute("aria-pressed", other === tab);
      document.getElementById(other.getAttribute("aria-controls")).hidden = other !== tab;
    }
  });
}

document.querySelectorAll(".chart").forEach(setUp);
