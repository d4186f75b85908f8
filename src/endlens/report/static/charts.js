// Draws each chart from the JSON beside it, and serves its tabs.

// A flat chart shows all its data already, so no tap or drag changes its axes.
const CONFIG = { displayModeBar: false, doubleClick: false, scrollZoom: false, showAxisDragHandles: false, showTips: false };

function setUp(chart) {
  const { figure, csv, images } = JSON.parse(chart.querySelector("script").textContent);
  const plot = chart.querySelector(".plot");
  const inSpace = "scene" in figure.layout;
  const size = () => ({ width: plot.clientWidth, height: plot.clientHeight });
  // The page sets the legend and the heading itself.
  const bare = { showlegend: false, title: {} };
  fillLegend(chart.querySelector(".legend"), plot, figure.data);

  async function draw() {
    const { data, layout } = structuredClone(figure);
    await Plotly.newPlot(plot, data, { ...layout, ...size(), ...bare, ...(inSpace ? {} : { dragmode: false }) }, CONFIG);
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

  // With the series and the camera that are on screen.
  function shown() {
    const { data, layout } = structuredClone({ data: plot.data ?? figure.data, layout: figure.layout });
    if (inSpace && plot.layout) layout.scene.camera = structuredClone(plot.layout.scene.camera);
    return { data, layout };
  }

  serveDownloads(chart, shown, csv, images);
  addEventListener("beforeprint", () => drawStills(chart, shown, bare));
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
