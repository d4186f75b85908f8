// The 3D panels. Path i is trace i, and isolating it in one panel isolates it in both.

const DIMMED = 0.07;
const CLICK_SLACK_PIXELS = 5;
const promptButtons = [...document.querySelectorAll(".flights .prompts button")];
let isolated = null;

function isolate(chosen) {
  isolated = chosen === isolated ? null : chosen;
  promptButtons.forEach((button, index) => button.setAttribute("aria-pressed", index === isolated));
  const paths = [...promptButtons.keys()];
  const opacity = paths.map((index) => (isolated === null || index === isolated ? 1 : DIMMED));
  for (const plot of document.querySelectorAll(".flights .plot.drawn")) {
    Plotly.restyle(plot, { opacity }, paths);
  }
}

function watchFlights(chart, plot) {
  // plotly's own 3D click fires on every frame while a button is down, during a drag too.
  let hovered = null;
  let press = null;
  plot.on("plotly_hover", ({ points }) => (hovered = points[0].curveNumber));
  plot.on("plotly_unhover", () => (hovered = null));
  plot.addEventListener("pointerdown", (event) => (press = event), true);
  plot.addEventListener("click", ({ clientX, clientY }) => {
    if (press && Math.hypot(clientX - press.clientX, clientY - press.clientY) <= CLICK_SLACK_PIXELS) {
      isolate(hovered);
    }
  });

  const camera = structuredClone(plot.layout.scene.camera);
  const reset = makeButton("Reset view", () => Plotly.relayout(plot, { "scene.camera": structuredClone(camera) }));
  const unlock = makeButton("Rotate", (self) => chart.classList.toggle("unlocked", togglePressed(self)));
  unlock.className = "unlock";
  unlock.setAttribute("aria-pressed", false);
  const view = Object.assign(document.createElement("div"), { className: "view" });
  view.append(unlock, reset);
  chart.append(view);
}

promptButtons.forEach((button, index) => button.addEventListener("click", () => isolate(index)));
