// The 3D panels. Path i is trace i, and isolating it in one panel isolates it in both.

const [allButton, ...promptButtons] = document.querySelectorAll(".flights .prompts button");
let isolated = null;

// The others are hidden, not faded: a faded path still takes the pointer from the one behind it.
function isolate(chosen) {
  isolated = chosen;
  allButton.setAttribute("aria-pressed", isolated === null);
  promptButtons.forEach((button, index) => button.setAttribute("aria-pressed", index === isolated));
  const paths = [...promptButtons.keys()];
  for (const plot of document.querySelectorAll(".flights .plot.drawn")) {
    Plotly.restyle(plot, { visible: paths.map((index) => isolated === null || index === isolated) }, paths);
  }
}

function watchFlights(chart, plot) {
  // plotly's own 3D click fires on every frame while a button is down, during a drag too.
  let hovered = null;
  let press = null;
  plot.on("plotly_hover", ({ points }) => (hovered = points[0].curveNumber));
  plot.on("plotly_unhover", () => (hovered = null));
  plot.addEventListener("pointerdown", (event) => (press = event), true);
  plot.addEventListener("click", async (event) => {
    if (!press || apart(event, press) > TAP_SLACK_PIXELS) return;
    // No hover comes before a tap. plotly finds what lies under it when it next draws.
    await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);
    if (isolated === null && hovered !== null) isolate(hovered);
  });
  steer(plot);

  const camera = structuredClone(plot.layout.scene.camera);
  const view = Object.assign(document.createElement("div"), { className: "view" });
  view.append(
    Object.assign(makeButton("−", () => orbit(plot, { zoom: 0.8 })), { ariaLabel: "Zoom out" }),
    Object.assign(makeButton("+", () => orbit(plot, { zoom: 1.25 })), { ariaLabel: "Zoom in" }),
    makeButton("Reset view", () => Plotly.relayout(plot, { "scene.camera": structuredClone(camera) })),
  );
  chart.append(view);
}

allButton?.addEventListener("click", () => isolate(null));
promptButtons.forEach((button, index) => button.addEventListener("click", () => isolate(index === isolated ? null : index)));
