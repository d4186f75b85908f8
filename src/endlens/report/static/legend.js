// The legend as buttons: they wrap on a phone and take the keyboard, which plotly's does not.

const GLYPHS = {
  circle: "●", "circle-open": "○", cross: "✚", diamond: "◆", square: "■", star: "★",
  "triangle-down": "▼", "triangle-up": "▲", x: "✕",
};

function makeButton(text, onClick) {
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: text });
  button.addEventListener("click", () => onClick(button));
  return button;
}

function togglePressed(button) {
  const pressed = button.getAttribute("aria-pressed") !== "true";
  button.setAttribute("aria-pressed", pressed);
  return pressed;
}

function swatch(trace) {
  const mark = document.createElement("i");
  mark.setAttribute("aria-hidden", true);
  if (trace.mode === "lines") {
    mark.style.color = trace.line.color;
    mark.style.borderTopStyle = { dash: "dashed", dot: "dotted", dashdot: "double" }[trace.line.dash] ?? "solid";
  } else {
    mark.style.color = trace.marker.color;
    mark.textContent = GLYPHS[trace.marker.symbol ?? (trace.type === "bar" ? "square" : "circle")];
  }
  return mark;
}

function fillLegend(legend, plot, traces) {
  for (const trace of traces.filter((each) => each.name && each.showlegend !== false)) {
    const belongs = (other) => other === trace || (trace.legendgroup && other.legendgroup === trace.legendgroup);
    const members = traces.flatMap((other, index) => (belongs(other) ? [index] : []));
    // Names are escaped for plotly, and a button's text needs no escaping.
    const name = trace.name.replace(/&#(\d+);/g, (_, code) => String.fromCodePoint(code));
    const button = makeButton(name, (self) => Plotly.restyle(plot, { visible: togglePressed(self) }, members));
    button.setAttribute("aria-pressed", true);
    button.style.order = trace.legendrank ?? 0;
    button.prepend(swatch(trace));
    legend.append(button);
  }
}
