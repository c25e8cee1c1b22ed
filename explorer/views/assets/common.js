// What every view uses: elements, numbers and plots. Names reach the page only as text nodes, or through `label`.

function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

const quiet = (...children) => el("span", { className: "explorer-quiet" }, ...children);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
const label = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

async function unpack(packed) {
  const text = atob(packed);
  const bytes = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const TIME_UNITS = [["s", 1], ["ms", 1e-3], ["µs", 1e-6]];
const BYTE_UNITS = [["TiB", 2 ** 40], ["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10], ["B", 1]];
const unitOf = (units, number) => units.find(([, scale]) => Math.abs(number) >= scale) ?? units.at(-1);

function inUnits(units, number) {
  const [unit, scale] = unitOf(units, number);
  const digits = unit === "B" ? 0 : unit === "µs" || Math.abs(number) >= 10 * scale ? 1 : 2;
  return `${(number / scale).toFixed(digits)} ${unit}`;
}

const formatTime = (seconds) => (seconds ? inUnits(TIME_UNITS, seconds) : "0 s");
const formatBytes = (bytes) => inUnits(BYTE_UNITS, bytes);
const formatShape = (shape) => shape.join("×") || "scalar";

// Text takes the page's own colour, through style.css, so that one plot suits a light theme and a dark one.
const AXIS = { gridcolor: "rgba(128,128,128,0.2)", zeroline: false, automargin: true, ticklabelstandoff: 5 };
const LEGEND = { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" };
const TEMPLATE = {
  layout: {
    xaxis: AXIS,
    yaxis: AXIS,
    legend: LEGEND,
    height: 320,
    margin: { l: 10, r: 16, t: 10, b: 10 },
    font: { family: "system-ui, sans-serif", size: 12, color: "#80868f" },
    colorway: [COLOURS.compute, COLOURS.exposed, COLOURS.communication, COLOURS.backward, COLOURS.copy],
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    hoverlabel: { align: "left", bgcolor: "#24292f", bordercolor: "#24292f", font: { color: "#ffffff" } },
  },
};

/** Draws or redraws. `events` are bound on the first call only. */
function plot(div, data, layout, events = {}) {
  const first = !div.on;
  div.style.height = `${layout.height ?? TEMPLATE.layout.height}px`;
  const config = { displayModeBar: false, typesetMath: false, showTips: false, doubleClick: "autosize" };
  const width = div.clientWidth || undefined;
  Plotly.react(div, data, { ...layout, width, template: TEMPLATE }, config);
  if (!first) return;
  for (const [name, handler] of Object.entries(events)) div.on(`plotly_${name}`, handler);
  // A notebook changes an output's width with no resize of the window.
  const fit = () => div.clientWidth && div.clientWidth !== div.layout.width && Plotly.relayout(div, { width: div.clientWidth });
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(div);
}
