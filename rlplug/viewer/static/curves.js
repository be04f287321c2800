// Draws the overview's plots, and draws them again whenever a run has written more.
const COLOURS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"];
const plots = document.getElementById("plots");
const hint = document.getElementById("hint");
const usualHint = hint.textContent;
let drawn = null;

// Plotly reads tags in its labels, and %{...} in hover templates.
const asText = (text) => text.replace(/[&<>%]/g, (char) => `&#${char.charCodeAt(0)};`);

function traces(line, place) {
  const color = COLOURS[place % COLOURS.length];
  const shared = { x: line.steps, legendgroup: String(place) };
  const edge = { ...shared, mode: "lines", line: { width: 0 }, hoverinfo: "skip", showlegend: false };
  const band = [{ ...edge, y: line.low }, { ...edge, y: line.high, fill: "tonexty", fillcolor: `${color}30` }];
  const mean = {
    ...shared,
    y: line.mean,
    name: asText(line.label),
    mode: line.steps.length < 100 ? "lines+markers" : "lines",
    line: { color },
    customdata: line.steps.map((step) => `/step?${new URLSearchParams({ run: line.run, set: line.set, step })}`),
    hovertemplate: "step %{x}: %{y:.4g}<extra></extra>",
  };
  return [...(line.seeds > 1 ? band : []), mean];
}

async function draw(panel, place) {
  const isNew = !plots.children[place];
  const element = plots.children[place] ?? plots.appendChild(document.createElement("div"));
  const layout = {
    title: { text: asText(panel.metric), x: 0.02, font: { size: 15 } },
    xaxis: { title: { text: "step" }, zeroline: false },
    yaxis: { zeroline: false },
    margin: { l: 55, r: 15, t: 35, b: 45 },
    showlegend: panel.lines.length > 1,
    legend: { orientation: "h", y: -0.25, yanchor: "top" },
    uirevision: panel.metric,
  };
  await Plotly.react(element, panel.lines.flatMap(traces), layout, { responsive: true, displaylogo: false });
  if (isNew) element.on("plotly_click", ({ points }) => location.assign(points[0].customdata));
}

async function refresh() {
  const query = new URLSearchParams(location.search);
  if (drawn) query.set("again", "1");
  try {
    const response = await fetch(`/curves?${query}`);
    if (!response.ok) throw new Error(`status ${response.status}`);
    const text = await response.text();
    if (text !== drawn) {
      const { panels, status } = JSON.parse(text);
      const cells = [...document.querySelectorAll("[data-status]")];
      if (cells.length !== Object.keys(status).length) return location.reload(); // A sweep has begun another run.
      for (const cell of cells) cell.textContent = status[cell.dataset.status];
      await Promise.all(panels.map(draw));
    }
    hint.textContent = usualHint;
    setTimeout(refresh, drawn ? 2000 : 0);
    drawn = text;
  } catch (error) {
    hint.textContent = `These curves are not being updated (${error.message}).`;
    setTimeout(refresh, 5000);
  }
}

refresh();
