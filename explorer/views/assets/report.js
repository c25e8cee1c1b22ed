// A report: one plan, or several with controls that switch between them. No Python is behind it.

function start(root, { graphs, variants, details, first }) {
  const state = { index: first, tf32: variants[0].tf32, fp8: variants[0].fp8, turn: 0 };
  const toggles = ["tf32", "fp8"];
  const pick = (point) => choose({ index: point.index });
  const views = new Views(root, graphs, { pickPlan: pick, pickMesh: pick });
  const control = (name) => root.querySelector(`[data-control="${name}"]`) ?? {};

  async function choose(change) {
    const turn = Object.assign(state, change, { turn: state.turn + 1 }).turn;
    const { plans, curve, meshes } = variants.find((each) => toggles.every((name) => each[name] === state[name]));
    const entry = plans[state.index];
    control("plan").value = state.index;
    for (const name of toggles) control(name).checked = state[name];
    control("plan").ariaValueText = control("budget").textContent = formatBytes(entry.budget);
    for (const [name, html] of Object.entries(entry.html)) views.fill(name, html);
    views.part("curve-section").hidden = !curve.length && !entry.recipes.length; // before any plot takes its width
    if (meshes) views.tradeoffs.drawMeshes({ ...meshes, current: entry.current.name });
    if (!views.part("curve-section").hidden) views.tradeoffs.drawCurve({ ...entry, curve });
    const at = entry.detail;
    if (typeof details[at] === "string") details[at] = JSON.parse(await unpack(details[at]));
    if (turn === state.turn) views.show(details[at]);
  }

  control("plan").oninput = ({ target }) => choose({ index: Number(target.value) });
  for (const name of toggles) control(name).onchange = ({ target }) => choose({ [name]: target.checked });
  choose({});
  // After Back, the browser puts the user's choice in the controls, and sends no event for it.
  window.addEventListener("pageshow", () => {
    const shown = { index: Number(control("plan").value ?? state.index) };
    for (const name of toggles) shown[name] = control(name).checked ?? state[name];
    if (Object.keys(shown).some((name) => shown[name] !== state[name])) choose(shown);
  });
}
