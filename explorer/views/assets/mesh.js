// A tensor beside the mesh. A piece and the GPUs that hold it have one colour and one number.

const MOST_DRAWN = 16; // GPUs along one side
const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

function shade(share) {
  const at = Math.min(Math.floor(share * 4), 3);
  return `rgb(${VIRIDIS[at].map((low, i) => Math.round(low + (VIRIDIS[at + 1][i] - low) * (share * 4 - at)))})`;
}

/** One GPU's piece: its number, and its start and stop on each dim. As `Layout.box` cuts it. */
function pieceOf({ shape, dims, units }, mesh, coordinates) {
  let number = 0;
  const box = shape.map((size, dim) => {
    let [start, length] = [0, size / units[dim]];
    for (const axis of dims[dim]) {
      const chunk = Math.ceil(length / mesh[axis]);
      const skipped = Math.min(chunk * coordinates[axis], length);
      [start, length] = [start + skipped, Math.min(chunk, length - skipped)];
      number = number * mesh[axis] + coordinates[axis];
    }
    return [start * units[dim], (start + length) * units[dim]];
  });
  return { number, box };
}

function meshPicture(tensor, { mesh, axes }) {
  const pieces = product(tensor.dims.flat().map((axis) => mesh[axis]));
  const colour = (number) => shade(pieces > 1 ? number / (pieces - 1) : 0.4);
  // The first axis runs down and the others across. One axis alone is wrapped.
  const across = mesh.length > 1 ? product(mesh.slice(1)) : Math.min(mesh[0], 8);
  const [rows, columns] = [Math.ceil(product(mesh) / across), across].map((count) => Math.min(count, MOST_DRAWN));
  const cell = Math.min(24, 150 / rows, 168 / columns);
  const height = Math.max(rows * cell, 72);
  const cut = [...tensor.shape.keys()].sort((a, b) => tensor.dims[b].length - tensor.dims[a].length || b - a);
  const [down, along] = cut.slice(0, 2).sort((a, b) => a - b);
  const gpus = [];
  const parts = new Map();
  for (let index = 0; index < rows * columns; index++) {
    const [row, column] = [Math.floor(index / columns), index % columns];
    const rank = row * across + column;
    if (rank >= product(mesh)) break;
    const coordinates = mesh.map((size, axis) => Math.floor(rank / product(mesh.slice(axis + 1))) % size);
    const { number, box } = pieceOf(tensor, mesh, coordinates);
    const slices = `[${box.map(([start, stop]) => `${start}:${stop}`).join(", ")}]`;
    const where = axes.map((axis, i) => `${axis} ${coordinates[i]}`).join(", ");
    const [x, y] = [160 + column * cell, 18 + row * cell];
    const ink = pieces > 1 && number / (pieces - 1) > 0.6 ? "#000" : "#fff";
    const text = (tensor.partial.length ? "Σ" : "") + (pieces > 1 ? number : "");
    gpus.push(
      svg(
        "g",
        { "data-piece": number },
        svg("title", {}, `GPU ${rank} (${where}) holds ${tensor.partial.length ? "a partial sum of " : ""}${slices}`),
        svg("rect", { x, y, width: cell - 1, height: cell - 1, rx: 2, fill: colour(number) }),
        cell >= 15 && svg("text", { x: x + cell / 2 - 0.5, y: y + cell / 2 + 2.5, fill: ink, "font-size": 8.5 }, text),
      ),
    );
    const share = (dim) => (dim === undefined ? [0, 1] : box[dim].map((at) => at / (tensor.shape[dim] || 1)));
    const [[top, bottom], [left, right]] = [share(down), share(along)];
    const area = { x: 18 + 100 * left, y: 18 + height * top, width: 100 * (right - left), height: height * (bottom - top) };
    parts.set(number, svg("rect", { ...area, fill: colour(number), "data-piece": number }, svg("title", {}, slices)));
  }
  const caption = (x, y, text, turned) =>
    svg("text", { x, y, fill: "currentColor", "font-size": 11, transform: turned ? `rotate(-90 ${x} ${y})` : "" }, text);
  const picture = svg(
    "svg",
    { class: "explorer-mesh", viewBox: `0 0 335 ${height + 22}`, width: 335, role: "img", "text-anchor": "middle" },
    svg("rect", { x: 18, y: 18, width: 100, height, fill: "#8883" }),
    [...parts.values()],
    gpus,
    caption(68, 12, along === undefined ? "tensor" : `tensor, dim ${along}`),
    down !== undefined && caption(12, 18 + height / 2, `dim ${down}`, true),
    caption(160 + (columns * cell) / 2, 12, `GPUs, ${axes.slice(mesh.length > 1 ? 1 : 0).join(" × ")}`),
    mesh.length > 1 && caption(154, 18 + (rows * cell) / 2, axes[0], true),
  );
  picture.onmouseover = picture.onmouseleave = ({ target }) => {
    const pointed = target.closest("[data-piece]")?.dataset.piece;
    for (const each of picture.querySelectorAll("[data-piece]")) {
      each.style.opacity = pointed === undefined || each.dataset.piece === pointed ? 1 : 0.25;
    }
  };
  return el("div", {}, picture, el("p", { className: "explorer-quiet" }, meshCaption(tensor, mesh, axes, gpus.length)));
}

function meshCaption({ dims, partial }, mesh, axes, drawn) {
  const named = (found, between) => found.map((axis) => axes[axis]).join(between);
  const ways = (found) => product(found.map((axis) => mesh[axis]));
  const copied = [...mesh.keys()].filter((axis) => mesh[axis] > 1 && ![...dims.flat(), ...partial].includes(axis));
  return [
    ...dims.map((found, dim) => found.length && `Dim ${dim} is cut in ${ways(found)}, by ${named(found, " and then ")}.`),
    partial.length && `It is the sum of the GPUs' tensors along ${named(partial, " and ")}.`,
    copied.length && `There are ${ways(copied)} copies, along ${named(copied, " and ")}.`,
    drawn < product(mesh) && `${drawn} of ${product(mesh)} GPUs are drawn.`,
  ]
    .filter(Boolean)
    .join(" ");
}
