// The widget's slider. It runs over the stops that Python gives, and the budget in force wherever that lies.

function render({ model, el: root }) {
  const range = el("input", { type: "range", min: 0, ariaLabel: "Memory budget" });
  const readout = el("input", { type: "text", ariaLabel: "Memory budget, as text" });
  const mark = el("span", { className: "explorer-mark" });
  const caption = quiet();
  const track = el("div", { className: "explorer-track" }, range, mark, caption);
  root.append(el("div", { className: "explorer explorer-live explorer-budget" }, "Memory budget", track, readout));
  let stops;
  let typing = false; // a solve that ends meanwhile must not replace the text

  function draw() {
    const [budget, enough] = [model.get("budget"), model.get("enough")];
    stops = [...new Set([...model.get("stops"), budget])].sort((a, b) => a - b);
    range.max = stops.length - 1;
    range.value = stops.indexOf(budget);
    range.ariaValueText = formatBytes(budget);
    if (!typing) readout.value = range.ariaValueText;
    mark.hidden = !enough;
    track.style.setProperty("--mark", stops.indexOf(enough) / (stops.length - 1 || 1));
    caption.textContent = enough ? `No faster beyond ${formatBytes(enough)}` : "\u00a0";
  }

  range.oninput = () => {
    range.ariaValueText = readout.value = formatBytes(stops[range.value]);
  };
  range.onchange = () => {
    model.set("budget", stops[range.value]);
    model.save_changes();
  };
  // Python reads the text, and the readout shows the budget in force until it has. A bare number keeps the unit.
  function submit() {
    if (!typing) return;
    const typed = readout.value.trim();
    typing = false;
    draw();
    readout.dispatchEvent(new Event("change")); // the widget listens for it, to see that the kernel answers
    model.send(/\d$/.test(typed) ? typed + unitOf(BYTE_UNITS, model.get("budget"))[0] : typed);
  }
  readout.oninput = () => (typing = true);
  readout.onblur = submit;
  readout.onkeydown = (event) => {
    event.stopPropagation(); // or the notebook takes Enter for itself
    if (event.key === "Enter") submit();
  };
  range.onkeydown = (event) => {
    if (/^(Arrow|Home|End|Page)/.test(event.key)) event.stopPropagation(); // or the notebook moves to another cell
  };
  for (const name of ["budget", "stops", "enough"]) model.on(`change:${name}`, draw);
  draw();
}

export default { render };
