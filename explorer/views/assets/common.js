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

const NARROW = 480; // pixels

/** Draws or redraws. `events` are bound on the first call only. */
function plot(div, data, layout, events = {}) {
  const first = !div.on;
  const width = div.clientWidth || undefined;
  let fitted = { height: TEMPLATE.layout.height, ...layout };
  if (width < NARROW) {
    fitted.height += 14 * data.length; // the legend takes more lines
    if (layout.yaxis?.ticktext && data.every(isPlainBar)) fitted = namesAbove(fitted, data.length);
  }
  div.style.height = `${fitted.height}px`;
  const config = { displayModeBar: false, typesetMath: false, showTips: false, doubleClick: false };
  Plotly.react(div, data, { ...structuredClone(fitted), width, template: TEMPLATE }, config);
  div.redraw = () => plot(div, data, layout);
  if (!first) return;
  for (const [name, handler] of Object.entries(events)) div.on(`plotly_${name}`, handler);
  listenForGestures(div);
  // A notebook changes an output's width with no resize of the window.
  const fit = () => {
    const [now, drawn] = [div.clientWidth, div.layout.width];
    if (!now || now === drawn) return;
    if (now < NARROW === drawn < NARROW) Plotly.relayout(div, { width: now });
    else div.redraw();
  };
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(div);
}

const isPlainBar = (trace) => trace.orientation === "h" && !trace.base;

/** The layout of a bar chart with no room at its left: each name goes above its bars. */
function namesAbove(layout, series) {
  const { tickvals, ticktext } = layout.yaxis;
  const thickness = layout.barmode === "group" ? 0.28 * series : 0.4; // of a row
  const at = { xref: "paper", x: 0, xanchor: "left", yanchor: "bottom", borderpad: 0, showarrow: false };
  const names = tickvals.map((y, i) => ({ ...at, y: y - thickness / 2, text: ticktext[i], font: { size: 11 } }));
  return {
    ...layout,
    height: layout.height + 14 * names.length,
    bargap: 1 - thickness,
    margin: { r: 60, ...layout.margin },
    yaxis: { ...layout.yaxis, showticklabels: false, autorange: false, range: [names.length - 0.6, -0.75] },
    annotations: [...(layout.annotations ?? []), ...names],
  };
}

/** plotly misses a double-click whose first click redraws, and takes every touch for a zoom, so the page can't scroll. */
function listenForGestures(div) {
  const free = (axis) => div.layout[axis] && !div.layout[axis].fixedrange;
  const listen = (type, handler) => div.addEventListener(type, handler, { capture: true, passive: true });
  listen("mousedown", (event) => {
    if (event.detail !== 2 || !event.target.closest(".draglayer") || !free("xaxis")) return;
    event.stopPropagation();
    const axes = ["xaxis", "yaxis"].filter(free).map((axis) => [`${axis}.autorange`, true]);
    Plotly.relayout(div, Object.fromEntries(axes));
  });
  // The browser scrolls on a swipe up or down, and makes a click of a tap. A swipe across zooms.
  let start;
  listen("touchstart", (event) => event.stopPropagation());
  listen("pointerdown", ({ clientX }) => (start = clientX));
  listen("pointerup", ({ pointerType, clientX, target }) => {
    if (pointerType !== "touch" || Math.abs(clientX - start) < 20 || !target.matches(".nsewdrag") || !free("xaxis")) return;
    const [{ left, width }, [from, to]] = [target.getBoundingClientRect(), div.layout.xaxis.range];
    const ends = [start, clientX].map((x) => from + (to - from) * Math.min(Math.max((x - left) / width, 0), 1));
    Plotly.relayout(div, { "xaxis.range": ends.sort((a, b) => a - b) });
  });
}
