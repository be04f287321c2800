// Draws the overview's plots, and keeps the whole page up to date. The chosen metrics and the zoom are in the address.
const plots = document.getElementById("plots");
const stale = document.getElementById("stale");
// Plotly's toolbar is off, since it offers to upload the data.
const CONFIG = { responsive: true, displayModeBar: false, showTips: false, doubleClick: "autosize" };
// Plotly takes a while to load, so this script runs first and asks for the data meanwhile.
const plotlyLoaded = new Promise((resolve) => document.addEventListener("DOMContentLoaded", resolve));
const shownParts = {}; // The HTML of each live block, as it was last received.
let panels = null;
let latestRequest = 0;
let timer;

// Escapes a label, since Plotly would interpret HTML tags and %{...} in it.
const asText = (text) => text.replace(/[&<>%]/g, (char) => `&#${char.charCodeAt(0)};`);
const currentQuery = () => new URLSearchParams(location.search);

function changeAddress(change) {
  const query = currentQuery();
  change(query);
  history.replaceState(null, "", `?${query}`);
}

// The axis's range from a parameter such as "10,200", or else its whole range.
function zoomed(parameter) {
  const range = currentQuery().get(parameter)?.split(",").map(Number);
  return range?.length === 2 && range.every(Number.isFinite) ? { range, autorange: false } : { autorange: true };
}

// Plotly's traces for one line. A mean of several runs lies over a band that shows their range.
function traces(line) {
  const isMean = line.kind === "mean";
  const whose = line.runs.length > 1 ? `mean of ${line.seeds} seed${line.seeds > 1 ? "s" : ""}` : line.runs[0].run;
  const name = [...new Set([line.label, whose])].filter((text) => text !== ".").map(asText).join("<br>");
  const curve = {
    x: line.steps,
    y: line.values,
    mode: line.steps.length < 60 ? "lines+markers" : "lines",
    line: { color: line.colour, width: isMean ? 2 : 1, dash: line.kind === "apart" ? "dot" : "solid" },
    marker: { size: isMean ? 5 : 3 },
    meta: { label: line.label, kind: line.kind },
    customdata: line.steps.map((step, at) => line.runs[line.opens[at]] && `/step?${new URLSearchParams({ ...line.runs[line.opens[at]], step })}`),
    hovertemplate: `${name}<br>step %{x}: %{y:.4g}<extra></extra>`,
  };
  if (!line.low) return [curve];
  const edge = { x: line.steps, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  return [{ ...edge, y: line.low }, { ...edge, y: line.high, fill: "tonexty", fillcolor: `${line.colour}26` }, curve];
}

function layout(panel) {
  const { color, borderColor } = getComputedStyle(plots);
  const axis = { zeroline: false, gridcolor: borderColor };
  const isShort = panel.lines.every((line) => (line.steps.at(-1) ?? 0) <= 8); // Its ticks would be fractions of steps.
  const changeLine = { color: "#888", width: 1, dash: "dash" };
  return {
    title: { text: asText(panel.metric), x: 0, xref: "paper", font: { size: 14 } },
    font: { family: "system-ui, sans-serif", color },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    xaxis: { ...axis, ...zoomed("steps"), title: { text: "step" }, dtick: isShort ? 1 : undefined },
    yaxis: { ...axis, ...zoomed(`range.${panel.metric}`) },
    margin: { l: 50, r: 15, t: 34, b: 42 },
    shapes: panel.changes.map((step) => ({ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: changeLine })),
    showlegend: false,
  };
}

// All plots share the range of steps, and each has its own range of values.
function keepZoom(element, changes) {
  const parameters = { xaxis: "steps", yaxis: `range.${element.dataset.metric}` };
  const before = location.search;
  changeAddress((query) => {
    for (const [axis, parameter] of Object.entries(parameters)) {
      const range = element.layout[axis].range.map((value) => Number(value.toPrecision(6)));
      if (changes[`${axis}.autorange`]) query.delete(parameter);
      else if (Object.keys(changes).some((key) => key.startsWith(`${axis}.range`))) query.set(parameter, range.join(","));
    }
  });
  if (location.search !== before) drawAll();
}

async function draw(panel, index) {
  const element = plots.children[index];
  const isNew = !element.data;
  element.dataset.metric = panel.metric;
  await Plotly.react(element, panel.lines.flatMap(traces), layout(panel), CONFIG);
  if (!isNew) return;
  element.on("plotly_click", ({ points }) => points[0].customdata && location.assign(points[0].customdata));
  element.on("plotly_relayout", (changes) => keepZoom(element, changes));
}

async function drawAll() {
  const isResized = plots.children.length !== panels.length;
  // All cells of the grid come first, since each plot takes its width when it is drawn.
  for (const element of [...plots.children].slice(isResized ? 0 : panels.length)) {
    Plotly.purge(element);
    element.remove();
  }
  while (plots.children.length < panels.length) plots.append(document.createElement("div"));
  await Promise.all(panels.map(draw));
}

async function refresh() {
  clearTimeout(timer);
  const request = ++latestRequest;
  const query = currentQuery();
  if (panels) query.set("again", "1");
  let delay = panels ? 2000 : 0;
  try {
    const response = await fetch(`/live?${query}`);
    if (!response.ok) throw new Error(`status ${response.status}`);
    const live = await response.json();
    await plotlyLoaded;
    if (request !== latestRequest) return; // Other metrics have been chosen meanwhile.
    for (const [id, html] of Object.entries(live.parts)) {
      if (shownParts[id] !== html) document.getElementById(id).innerHTML = shownParts[id] = html;
    }
    if (JSON.stringify(live.panels) !== JSON.stringify(panels)) {
      panels = live.panels;
      await drawAll();
    }
    stale.hidden = true;
  } catch (error) {
    stale.textContent = `This page is not being updated (${error.message}).`;
    stale.hidden = false;
    delay = 5000;
  }
  if (request === latestRequest) timer = setTimeout(refresh, delay);
}

document.getElementById("live_metrics").addEventListener("change", ({ currentTarget }) => {
  changeAddress((query) => {
    query.delete("metric");
    for (const box of currentTarget.querySelectorAll(":checked")) query.append("metric", box.value);
  });
  delete shownParts.live_metrics;
  refresh();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => panels && drawAll());
refresh();
