// Starts a page, in a file or in a notebook's frame.

async function startFramed(packed) {
  document.head.append(el("script", { textContent: await unpack(packed) }));
  const headline = document.querySelector("[data-part=headline]");
  headline.hidden = true; // until the notebook says that it has hidden its own
  window.addEventListener("message", ({ data }) => {
    if (!data.ink) return;
    headline.hidden = false;
    document.body.style.colorScheme = Number(data.ink.match(/\d+/)[0]) > 128 ? "dark" : "light";
  });
  const report = () => parent.postMessage({ height: document.body.offsetHeight + 2 }, "*");
  new ResizeObserver(report).observe(document.body);
  report();
}

const begin = () => start(document.body, JSON.parse(document.getElementById("data").textContent));
const packedPlotly = document.getElementById("packed-plotly");
if (packedPlotly) startFramed(packedPlotly.textContent).then(begin);
else begin();
