R"html(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>pullback tape</title>
<style>
  :root { --forward: #1763b8; --backward: #c2410c; --line: #b6bec9; --quiet: #5b6573; }
  * { box-sizing: border-box; }
  body { margin: 0; height: 100vh; display: flex; flex-direction: column; background: #fff;
         color: #1b2430; font: 14px system-ui, sans-serif; --now: var(--forward); }
  body.backward { --now: var(--backward); }
  header { display: flex; gap: 10px; align-items: center; padding: 8px 14px;
           border-bottom: 1px solid var(--line); }
  button { font: inherit; padding: 4px 12px; }
  #slider { flex: 1; min-width: 40px; accent-color: var(--now); }
  #status { color: var(--now); font-weight: 600; min-width: 15em; }
  #scroller { flex: 1; display: flex; overflow: auto; background: #f7f8fa; }
  #graph { position: relative; flex: none; margin: auto; }
  svg { position: absolute; }
  path { fill: none; stroke: var(--line); stroke-width: 1.5; }
  path.now { stroke: var(--now); stroke-width: 3; }
  .box { position: absolute; padding: 5px 7px; background: #fff; border: 1.5px solid var(--line);
         border-radius: 7px; cursor: pointer; font-size: 12px; }
  .box > div { overflow: hidden; white-space: nowrap; text-overflow: ellipsis; }
  .box.later { color: #8a93a0; border-style: dashed; }
  .box.now { border-color: var(--now); box-shadow: 0 0 0 2px var(--now); }
  .title { font-weight: 600; font-size: 13px; }
  .quiet { color: var(--quiet); font-size: 11px; }
  .pair { display: flex; justify-content: space-between; align-items: center; height: 40px; }
  .value { color: var(--forward); }
  .cotangent { color: var(--backward); }
  canvas { display: block; image-rendering: pixelated; border: 1px solid currentColor; }
  #detail { height: 215px; flex: none; overflow: auto; padding: 10px 14px;
            border-top: 1px solid var(--line); }
  #detail h2 { margin: 0 0 8px; font-size: 15px; overflow-wrap: anywhere; }
  .row { display: flex; gap: 14px; align-items: center; }
  figure { margin: 0; flex: none; display: flex; flex-direction: column; align-items: center;
           gap: 3px; max-width: 240px; overflow-wrap: anywhere; }
  figure > span { font-size: 19px; }
  .sign { font-size: 20px; color: var(--quiet); }
  .words { color: var(--quiet); flex: none; }
</style>
</head>
<body>
<header>
  <button id="previous">&larr; Previous</button>
  <button id="next">Next &rarr;</button>
  <span id="status" aria-live="polite"></span>
  <input id="slider" type="range" min="0" value="0" aria-label="Step">
  <span><span class="value">value</span> &middot; <span class="cotangent">cotangent</span></span>
</header>
<div id="scroller"><div id="graph"><svg id="edges"></svg></div></div>
<div id="detail"></div>
<script id="tape" type="application/json">@TAPE@</script>
<script>
"use strict";
const $ = id => document.getElementById(id);
const {count, steps} = JSON.parse($("tape").textContent);
const byId = new Map(steps.map(step => [step.id, step]));
const hasValues = steps.some(step => step.value);
// A frame is one position of the slider: every step forward, and then every step backward.
const frames = steps.map(step => ({step, backward: false}));
if (hasValues) frames.push(...steps.map(step => ({step, backward: true})).reverse());
const WIDTH = 132, HEIGHT = hasValues ? 86 : 46, GAP = 40, MARGIN = 18;
const RED = [178, 24, 43], BLUE = [33, 102, 172];
let now = 0;  // the frame that is shown

// Strings become text nodes, so a name is never read as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}
const formatNumber = x => typeof x === "string" ? x : String(Number(x.toPrecision(4)));
const labelOf = step => step.gap ? step.op : step.name || "#" + step.id;

// ---- Tensors ----

function heatMap(tensor, size) {
  const {cells, columns} = tensor, rows = cells.length / columns;
  const canvas = element("canvas", "");
  Object.assign(canvas, {width: columns, height: rows, title: cells.slice(0, 24).join(" ")});
  const MAX_ASPECT = 1.45;  // so that two maps fit side by side in a box
  const cell = size / Math.max(rows, columns / MAX_ASPECT);
  canvas.style.width = Math.max(columns * cell, size / 4) + "px";
  canvas.style.height = Math.max(rows * cell, size / 4) + "px";
  const limit = Math.max(...cells.map(x => typeof x === "string" ? 0 : Math.abs(x))) || 1;
  const context = canvas.getContext("2d");
  cells.forEach((x, i) => {
    const colour = x > 0 ? RED : BLUE;
    const mixed = colour.map(c => Math.round(255 + (c - 255) * Math.abs(x) / limit));
    context.fillStyle = typeof x === "string" ? "#000" : `rgb(${mixed})`;
    context.fillRect(i % columns, Math.floor(i / columns), 1, 1);
  });
  return canvas;
}

function preview(tensor, size) {
  if (tensor.size > 1) return heatMap(tensor, size);
  return element("span", "", tensor.size ? formatNumber(tensor.cells[0]) : "empty");
}

function figure(caption, tensor, kind) {
  const made = element("figure", kind, element("figcaption", "", caption));
  if (!tensor) return made;
  made.append(preview(tensor, 84));
  if (tensor.size < 2) return made;
  const range = `${formatNumber(tensor.low)} to ${formatNumber(tensor.high)}`;
  const numbers = tensor.size <= 6 ? tensor.cells.map(formatNumber).join("  ") : range;
  const hasNan = tensor.size > 6 && tensor.cells.includes("NaN");
  made.append(element("div", "quiet", numbers + (hasNan ? ", and NaN" : "")));
  return made;
}

// ---- The graph ----

// Each step stands one column after its inputs. An edge that skips columns has a slot of its own
// in each of them, so that it passes between the boxes.
function layOut() {
  for (const step of steps) {
    step.users = [];
    step.column = Math.max(-1, ...step.sources.map(id => byId.get(id).column)) + 1;
    for (const id of step.sources) byId.get(id).users.push(step);
  }
  for (const step of steps) {
    if (step.sources.length || !step.users.length) continue;
    step.column = Math.min(...step.users.map(user => user.column)) - 1;
  }
  const columns = [];
  const add = (column, slot) => (columns[column] ??= []).push(slot);
  for (const step of steps) {
    const before = step.sources.map(id => byId.get(id).slots[step.column - 1]);
    step.slots = {[step.column]: {height: HEIGHT, before}};
    add(step.column, step.slots[step.column]);
    const last = Math.max(...step.users.map(user => user.column));
    for (let c = step.column + 1; c < last; c++) {
      add(c, step.slots[c] = {height: 0, before: [step.slots[c - 1]]});
    }
  }
  // Each slot starts level with its inputs, and is pushed down until it overlaps no other.
  for (const slots of columns) {
    for (const slot of slots) {
      slot.y = slot.before.reduce((sum, other) => sum + other.y / slot.before.length, 0);
    }
    slots.sort((a, b) => a.y - b.y);
    const wanted = slots.map(slot => slot.y);
    for (let i = 1; i < slots.length; i++) {
      const room = (slots[i - 1].height + slots[i].height) / 2 + 14;
      slots[i].y = Math.max(slots[i].y, slots[i - 1].y + room);
    }
    // Undo the average push. A lone box is centred instead, or a long chain would drift away.
    const anchors = slots.filter(slot => slot.height && slot.before.length);
    const pushed = slots.reduce((sum, slot, i) => sum + (slot.y - wanted[i]) / slots.length, 0);
    const shift = anchors.length === 1 ? anchors[0].y : pushed;
    for (const slot of slots) slot.y -= shift;
  }
  const all = columns.flat();
  const top = all.reduce((y, slot) => Math.min(y, slot.y - slot.height / 2), 0) - MARGIN;
  for (const slot of all) slot.y -= top;
  const height = all.reduce((y, slot) => Math.max(y, slot.y + slot.height / 2), 0) + MARGIN;
  for (const part of [$("graph"), $("edges")]) {
    part.style.width = columns.length * (WIDTH + GAP) - GAP + 2 * MARGIN + "px";
    part.style.height = height + "px";
  }
}

const left = column => MARGIN + column * (WIDTH + GAP);

function drawEdge(from, to) {
  let d = `M${left(from.column) + WIDTH} ${from.slots[from.column].y}`;
  for (let c = from.column + 1; c <= to.column; c++) {
    const x = left(c), y = (c < to.column ? from : to).slots[c].y;
    d += `C${x - GAP / 2} ${from.slots[c - 1].y} ${x - GAP / 2} ${y} ${x} ${y}`;
    d += c < to.column ? `h${WIDTH}` : "m-6 -4l6 4l-6 4";
  }
  const path = document.createElementNS($("edges").namespaceURI, "path");
  path.setAttribute("d", d);
  $("edges").append(path);
  return {path, from, to};
}

function drawBox(step, index) {
  const title = step.name ? `${step.name} = ${step.op}` : step.op;
  step.parts = ["value", "cotangent"].map(
    kind => element("div", kind, step[kind] ? preview(step[kind], 36) : ""));
  step.box = element("div", "box", element("div", "title", title),
    element("div", "quiet", step.gap ? step.type : `#${step.id}  ${step.type}`));
  if (hasValues) step.box.append(element("div", "pair", ...step.parts));
  step.box.title = `${title}\n${step.type}`;
  Object.assign(step.box.style, {
    left: left(step.column) + "px", top: step.slots[step.column].y - HEIGHT / 2 + "px",
    width: WIDTH + "px", height: HEIGHT + "px"});
  step.box.onclick = () => show(frames[now].backward ? frames.length - 1 - index : index);
  $("graph").append(step.box);
}

// ---- One frame ----

const sign = symbol => element("div", "sign", symbol);
const note = phrase => element("div", "words", phrase);

function inputName(input) {
  if (input.from >= 0) return labelOf(byId.get(input.from));
  return input.name || (input.value?.size === 1 ? formatNumber(input.value.cells[0]) : "constant");
}

function forwardRow(step) {
  const inputs = step.inputs.map(input => figure(
    input.from < 0 ? input.name || "constant" : inputName(input),
    input.value ?? byId.get(input.from)?.value, "value"));
  const result = figure(labelOf(step), step.value, "value");
  return inputs.length ? [...inputs, sign("\u2192"), result] : [result];
}

function backwardRow(step) {
  if (!step.cotangent) return [note("No cotangent arrives here, so the gradient is zero.")];
  const arrivals = step.users.toReversed().flatMap(user => user.gap
    ? [figure("from " + user.op, null, "cotangent")]
    : user.inputs.filter(input => input.from === step.id && input.gradient).map(
      input => figure(`from ${labelOf(user)} (${user.op})`, input.gradient, "cotangent")));
  const row = arrivals.length > 1
    ? [...arrivals.flatMap(part => [sign("+"), part]).slice(1), sign("="),
       figure("their sum", step.cotangent, "cotangent")]
    : [figure(arrivals[0]?.firstChild.textContent ?? "the seed", step.cotangent, "cotangent")];
  const sent = step.inputs.filter(input => input.gradient).map(
    input => figure("to " + inputName(input), input.gradient, "cotangent"));
  if (!step.inputs.length) return [...row, note("is the gradient of " + labelOf(step))];
  return sent.length ? [...row, note(`\u2192 pullback of ${step.op} \u2192`), ...sent] : row;
}

function show(frame) {
  now = Math.max(0, Math.min(frames.length - 1, frame));
  const {step, backward} = frames[now];
  document.body.className = backward ? "backward" : "";
  $("status").textContent = `${backward ? "Backward" : "Forward"}: #${step.id} of ${count} steps`;
  $("slider").value = now;
  $("previous").disabled = now === 0;
  $("next").disabled = now === frames.length - 1;
  for (const other of steps) {
    const computed = backward || other.id <= step.id;
    other.box.classList.toggle("now", other === step);
    other.box.classList.toggle("later", hasValues && !computed);
    other.parts[0].style.visibility = computed ? "" : "hidden";
    other.parts[1].style.visibility = backward && other.id >= step.id ? "" : "hidden";
  }
  for (const {path, from, to} of edges) {
    const isNow = (backward ? from : to) === step;
    path.classList.toggle("now", isNow);
    if (isNow) $("edges").append(path);
  }
  const call = step.inputs.length ? `(${step.inputs.map(inputName).join(", ")})` : "";
  const heading = step.gap ? step.op : `${labelOf(step)} = ${step.op}${call}`;
  const row = step.gap ? [] : !hasValues
    ? [note("Only the steps are kept. tape(f, *xs) also keeps values and cotangents.")]
    : backward ? backwardRow(step) : forwardRow(step);
  $("detail").replaceChildren(
    element("h2", "", heading, " ", element("span", "quiet", step.type)),
    element("div", "row", ...row));
  const view = $("scroller");
  view.scrollTo(left(step.column) + (WIDTH - view.clientWidth) / 2,
                step.slots[step.column].y - view.clientHeight / 2);
}

layOut();
const edges = steps.flatMap(step => step.sources.map(id => drawEdge(byId.get(id), step)));
steps.forEach(drawBox);
if (steps.length) {
  $("slider").max = frames.length - 1;
  $("slider").oninput = event => show(Number(event.target.value));
  $("previous").onclick = () => show(now - 1);
  $("next").onclick = () => show(now + 1);
  document.onkeydown = event => {
    const targets = {ArrowLeft: now - 1, ArrowRight: now + 1, Home: 0, End: frames.length};
    const target = targets[event.key];
    if (target === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    show(target);
  };
  show(0);
} else {
  $("status").textContent = "An empty tape: nothing here depends on a tracked value.";
}
</script>
</body>
</html>
)html"
