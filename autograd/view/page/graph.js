// The graph: a box for each value, an edge for each use, and the zoom.

// Where the gradients are single numbers, they are written on the edges and need room.
const COLUMN_GAP = isAllNumbers ? 64 : 32;
const ARROW_LENGTH = 8, ROW_GAP = 12, MARGIN = 12;
const PORT_SPACING = 16;     // between the edges that meet one side of a box
const MAX_WIDE_COLUMNS = 8;  // A longer graph gets narrow, tall boxes, so that it shrinks less.
const MAX_FITTED_ZOOM = 1.4, MAX_ZOOM = 4;

const graph = {
  boxes: [],  // those in view: a composite op's own box, or its inner ones if it is open
  byId: new Map(),
  edges: [],
  width: 0,
  height: 0,
  zoom: 1,
  isFitted: true,
};

// ---- Boxes ----

const titleOf = box => box.heading ? `${box.label} = ${plainText(box.heading)}` : box.label;

// A list, which is empty unless the box is a composite op or a step inside one.
function openOrCloseButton(box, actions) {
  if (box.inner) return [button(`Open ${box.inner.length} steps`, () => actions.toggle(box))];
  return box.outer ? [button(`Close ${box.outer.op}`, () => actions.toggle(box.outer))] : [];
}

function drawBox(box, actions) {
  // A title may break after a bracket or a dot, so that a long name is rarely split.
  const words = titleOf(box).split(/(?<=[(.])(?!\d)/).flatMap(word => [word, element("wbr", "")]);
  const isLeaf = box.kind !== "op" && box.kind !== "gap";
  const view = element(
      "div", "box", element("div", "title", ...words),
      element("div", "quiet", [isLeaf && box.kind, typeOf(box)].filter(Boolean).join(", ")));
  if (isLeaf) view.classList.add(box.kind === "data" ? "data" : "leaf");
  const preview = role =>
      element("div", "", box[role] == null ? "" : thumbnail(tape.tensors[box[role]], role));
  box.views = {
    box: view,
    value: preview("value"),
    gradient: preview("gradient"),
    soFar: element("div", "so-far")
  };
  if (box.value != null) {
    view.append(element(
        "div", "pair", element("div", "value", box.views.value),
        element("div", "gradient", box.views.gradient, box.views.soFar)));
  }
  view.classList.toggle("composite", "inner" in box);
  view.classList.toggle("inside", "outer" in box);
  view.append(...openOrCloseButton(box, actions));
  view.onclick = () => actions.choose(box);
  $("graph").append(view);
}

function drawGraph(actions) {
  for (const box of graph.boxes) box.views.box.remove();
  graph.boxes = tape.boxes.flatMap(box => box.isOpen ? box.inner : [box]);
  graph.byId = new Map(graph.boxes.map(box => [box.id, box]));
  graph.edges = [];
  for (const box of graph.boxes) {
    drawBox(box, actions);
    box.uses = [];
    box.inputs = (box.sources ?? []).map(id => ({from: graph.byId.get(id), to: box}));
    for (const edge of box.inputs) edge.from.uses.push(edge);
    graph.edges.push(...box.inputs);
  }
  layOut();
}

// ---- Layout ----

// Each box stands one column after its inputs, and one without inputs just before its first use.
function chooseColumns() {
  for (const box of graph.boxes) {
    box.column = Math.max(-1, ...box.inputs.map(edge => edge.from.column)) + 1;
  }
  for (const box of graph.boxes) {
    if (box.inputs.length || !box.uses.length) continue;
    box.column = Math.min(...box.uses.map(edge => edge.to.column)) - 1;
  }
}

// A slot is a place in a column. An edge that skips columns has a slot of its own in each of them,
// so that it passes between the boxes.
function makeSlots() {
  const columns = [];
  const add = (column, slot) => (columns[column] ??= []).push(slot);
  for (const box of graph.boxes) {
    const {offsetWidth: width, offsetHeight: height} = box.views.box;
    const before = box.inputs.map(edge => edge.from.slots[box.column - 1]);
    box.slots = {[box.column]: {width, height, before}};
    add(box.column, box.slots[box.column]);
    const last = Math.max(...box.uses.map(edge => edge.to.column));
    for (let c = box.column + 1; c < last; c++) {
      add(c, box.slots[c] = {width: 0, height: 0, before: [box.slots[c - 1]]});
    }
  }
  return columns;
}

// Each slot starts level with its inputs, and is pushed down until it overlaps no other.
function stack(slots) {
  for (const slot of slots) {
    slot.y = slot.before.reduce((sum, other) => sum + other.y / slot.before.length, 0);
  }
  slots.sort((a, b) => !a.before.length - !b.before.length || a.y - b.y);
  const wanted = slots.map(slot => slot.y);
  for (let i = 1; i < slots.length; i++) {
    const room = (slots[i - 1].height + slots[i].height) / 2 + ROW_GAP;
    slots[i].y = Math.max(slots[i].y, slots[i - 1].y + room);
  }
  // Undo the average push. A lone op is centred instead, or a long chain would drift away.
  const ops = slots.filter(slot => slot.height && slot.before.length);
  const pushed = slots.reduce((sum, slot, i) => sum + (slot.y - wanted[i]) / slots.length, 0);
  const shift = ops.length === 1 ? ops[0].y : pushed;
  for (const slot of slots) slot.y -= shift;
}

function layOut() {
  chooseColumns();
  $("graph").classList.toggle("narrow", graph.boxes.some(box => box.column >= MAX_WIDE_COLUMNS));
  const columns = makeSlots();
  let left = MARGIN;
  for (const slots of columns) {
    stack(slots);
    const right = left + Math.max(...slots.map(slot => slot.width));
    for (const slot of slots) Object.assign(slot, {left, right});
    left = right + COLUMN_GAP;
  }
  const all = columns.flat();
  const top = all.reduce((y, slot) => Math.min(y, slot.y - slot.height / 2), 0) - MARGIN;
  for (const slot of all) slot.y -= top;
  graph.width = left - COLUMN_GAP + MARGIN;
  graph.height = all.reduce((y, slot) => Math.max(y, slot.y + slot.height / 2), 0) + MARGIN;
  Object.assign($("graph").style, {width: graph.width + "px", height: graph.height + "px"});
  for (const box of graph.boxes) {
    const slot = box.slots[box.column];
    Object.assign(
        box.views.box.style, {left: slot.left + "px", top: slot.y - slot.height / 2 + "px"});
  }
  $("edges").replaceChildren();
  graph.edges.forEach(drawEdge);
  setZoom(graph.isFitted ? null : graph.zoom);
}

// ---- Edges ----

function svgElement(tag, attributes = {}) {
  const made = document.createElementNS($("edges").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

// The height at which an edge meets a box. They are in the order of where they lead, so none cross.
function port(box, siblings, edge, farEnd) {
  const slot = box.slots[box.column];
  const rank = siblings.toSorted((a, b) => farEnd(a).y - farEnd(b).y).indexOf(edge);
  const spacing = Math.min(PORT_SPACING, slot.height / (siblings.length + 1));
  return slot.y + (rank - (siblings.length - 1) / 2) * spacing;
}

function drawEdge(edge) {
  const {from, to} = edge, start = from.slots[from.column];
  const slotOn = (way, c) => (c < way.to.column ? way.from : way.to).slots[c];
  const x0 = start.left + start.width;
  const y0 = port(from, from.uses, edge, other => slotOn(other, from.column + 1));
  const x1 = to.slots[to.column].left;
  const y1 = port(to, to.inputs, edge, other => slotOn(other, to.column - 1));
  let route = `M${x0} ${y0}`, y = y0, lastRise = 0;
  for (let c = from.column + 1; c <= to.column; c++) {
    const {left} = slotOn(edge, c), nextY = c < to.column ? slotOn(edge, c).y : y1;
    const bend = left - COLUMN_GAP / 2;
    route += `H${left - COLUMN_GAP + ARROW_LENGTH}` +
        `C${bend} ${y} ${bend} ${nextY} ${left - ARROW_LENGTH} ${nextY}H${left}`;
    [lastRise, y] = [nextY - y, nextY];
  }
  const head = (x, y, length) => `M${x - length} ${y - 4}L${x} ${y}l${- length} 4`;
  edge.routes = {
    forward: route + head(x1, y1, ARROW_LENGTH),
    backward: route + head(x0, y0, -ARROW_LENGTH)
  };
  edge.path = svgElement("path", {d: edge.routes.forward});
  edge.label = svgElement("text", {x: x1 - COLUMN_GAP / 2, y: y1 - lastRise / 2 + 4});
  edge.view = svgElement("g", {class: "edge"});
  edge.view.append(edge.path, edge.label);
  $("edges").append(edge.view);
}

// ---- Zoom ----

// With null, the whole graph fits the pane, and goes on doing so when either changes.
function setZoom(zoom) {
  const {width, height} = $("pane").getBoundingClientRect();
  const fitted = Math.min((width - 1) / graph.width, (height - 1) / graph.height, MAX_FITTED_ZOOM);
  graph.isFitted = zoom === null || zoom <= fitted;
  graph.zoom = graph.isFitted ? fitted : Math.min(zoom, MAX_ZOOM);
  $("graph").style.transform = `scale(${graph.zoom})`;
  $("extent").style.width = graph.width * graph.zoom + "px";
  $("extent").style.height = graph.height * graph.zoom + "px";
}

function centreOn(box) {
  const slot = box.slots[box.column], pane = $("pane");
  pane.scrollTo(
      (slot.left + slot.width / 2) * graph.zoom - pane.clientWidth / 2,
      slot.y * graph.zoom - pane.clientHeight / 2);
}
