// Charts that leave the screen: downloads, and the stills that stand in for them in print.

const PAGE_PIXELS = 760;
const COLUMNS_A_PAGE = 10;

function saveText(text, filename) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv;charset=utf-8" }));
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// A browser writes a PDF only by printing, so this prints a page that is just the figure.
async function printAlone(figure, options, name) {
  const source = await Plotly.toImage(figure, options);
  const style = `@page { size: ${options.width}px ${options.height}px; margin: 0 } body { margin: 0 } img { display: block; width: 100% }`;
  const sheet = Object.assign(document.createElement("iframe"), { className: "sheet", title: name, inert: true });
  sheet.srcdoc = `<!doctype html><title>${name}</title><style>${style}</style><img src="${source}">`;
  sheet.addEventListener("load", () => sheet.contentWindow.print());
  document.querySelector(".sheet")?.remove();
  document.body.append(sheet);
}

function serveDownloads(chart, shown, csv, images) {
  for (const button of chart.querySelectorAll(".downloads button")) {
    const { form } = button.dataset;
    button.addEventListener("click", () => {
      if (form === "csv") return saveText(csv, `${chart.id}.csv`);
      if (form === "pdf") return printAlone(shown(), images.svg, chart.id);
      return Plotly.downloadImage(shown(), { ...images[form], filename: chart.id });
    });
  }
}

// Printing waits for no promise, so Plotly.toImage would come too late. These are its steps.
function still({ data, layout }, changes) {
  const easel = document.body.appendChild(Object.assign(document.createElement("div"), { className: "easel" }));
  Plotly.newPlot(easel, data, { ...layout, ...changes }, { staticPlot: true }).finally(() => Plotly.purge(easel));
  const svg = Plotly.Snapshot.toSVG(easel, "svg", 1);
  easel.remove();
  return new DOMParser().parseFromString(svg, "image/svg+xml").documentElement;
}

// A still scales to any paper. A heat map that is too wide to read is cut into pages.
function drawStills(chart, shown, bare) {
  const { data, layout } = shown();
  const tooWide = parseInt(chart.querySelector(".plot").style.minWidth) > PAGE_PIXELS;
  const starts = tooWide ? data[0].x.filter((_, column) => column % COLUMNS_A_PAGE === 0) : [];
  const parts = starts.map((x) => ({ width: 900, xaxis: { ...layout.xaxis, range: [x - 0.5, x - 0.5 + COLUMNS_A_PAGE] } }));
  const half = chart.closest(".pair");
  const whole = { width: PAGE_PIXELS * (half ? 0.55 : 1), height: layout.height * (half || data[0]?.type === "heatmap" ? 1 : 0.85) };
  const stills = (tooWide ? parts : [whole]).map((part) => still(shown(), { ...bare, ...part }));
  chart.querySelector(".stills").replaceChildren(...stills);
}

addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((each) => (each.open = true)));
