// Steps through the tape. A frame is one position of the slider: a box, in one of the two passes.
const ZOOM_STEP = 1.5;
// A graph that fits only below the first zoom would be hairlines, so it opens at the second.
const MIN_OPENING_ZOOM = 0.3, READING_ZOOM = 0.9;
let frames = [], forwardFrames = 0, now = 0;

const frameOf = (box, isBackward) =>
    frames.findIndex(frame => frame.box === box && frame.isBackward === isBackward);

// Inputs, parameters and data come first, since they are there before any op runs.
function listFrames() {
  const isLeaf = box => !box.sources;
  const forward = [...graph.boxes.filter(isLeaf), ...graph.boxes.filter(box => !isLeaf(box))];
  const backward = hasValues ? forward.filter(box => box.kind !== "data").reverse() : [];
  frames = [
    ...forward.map(box => ({box, isBackward: false})),
    ...backward.map(box => ({box, isBackward: true}))
  ];
  forwardFrames = forward.length;
  $("slider").max = frames.length - 1;
}

const actions = {
  choose(box) {
    show(frameOf(box, frames[now].isBackward && box.kind !== "data"));
  },
  toggle(box) {
    const {isBackward} = frames[now];
    box.isOpen = !box.isOpen;
    drawGraph(actions);
    listFrames();
    show(frameOf(box.isOpen ? box.inner.at(isBackward ? -1 : 0) : box, isBackward));
  },
};

// A gradient appears once all its contributions have arrived. Until then, the box counts them.
function markBox(box, pulled, computed) {
  const {views} = box;
  const isComputed = !box.sources || computed.has(box);
  views.box.classList.toggle("now", box === frames[now].box);
  views.box.classList.toggle("later", hasValues && !isComputed);
  views.value.style.visibility = isComputed ? "" : "hidden";

  const isComplete = pulled.size > 0 && box.uses.every(edge => pulled.has(edge.to));
  views.gradient.style.visibility = isComplete ? "" : "hidden";
  const arrived = isComplete ? [] : contributionsTo(box).filter(part => pulled.has(part.user));
  const tensors = arrived.map(part => tape.tensors[part.line.tensor]);
  const total = tensors.reduce((sum, x) => sum + (isNumber(x) ? Number(numberIn(x)) : NaN), 0);
  const isPastGap = box.uses.some(edge => edge.to.kind === "gap" && pulled.has(edge.to));
  let progress = `${arrived.length} of ${box.contributionCount}`;
  if (Number.isFinite(total)) progress = `${formatNumber(total)} + \u2026`;
  if (isPastGap) progress = "\u2026";
  views.soFar.textContent = arrived.length ? progress : "";
}

// An edge that has carried a gradient points backward, and shows it if it is one number.
function markEdge(edge, pulled) {
  const {box, isBackward} = frames[now];
  const lines = (edge.to.backward ?? []).filter(line => line.target === edge.from.id);
  const hasCarried = pulled.has(edge.to) && (lines.length > 0 || edge.to.kind === "gap");
  const isSummedHere = edge.from === box && (box.contributionCount > 1 || !box.sources);
  const isNow = isBackward ? hasCarried && (edge.to === box || isSummedHere) : edge.to === box;
  edge.view.classList.toggle("carried", hasCarried);
  edge.view.classList.toggle("now", isNow);
  edge.path.setAttribute("d", hasCarried ? edge.routes.backward : edge.routes.forward);

  const parallel = edge.to.inputs.filter(other => other.from === edge.from);
  const line = lines.length === parallel.length ? lines[parallel.indexOf(edge)] : null;
  const hasLabel = isNow && hasCarried && line && isNumber(tensorOf(line));
  edge.label.textContent = hasLabel ? formatNumber(numberIn(tensorOf(line)), 3) : "";
  if (isNow) $("edges").append(edge.view);  // on top of the others
}

function statusText() {
  const stageOf = frame => frame.isBackward ? "Backward" : frame.box.sources ? "Forward" : "Inputs";
  const stage = frames.filter(frame => stageOf(frame) === stageOf(frames[now]));
  return `${stageOf(frames[now])}, ${stage.indexOf(frames[now]) + 1} of ${stage.length}`;
}

// The legend has only the colours that this page uses.
function trimLegend() {
  const drawn = tape.tensors.filter(tensor => tensor.size > 1);
  $("legend").style.display = hasValues ? "" : "none";
  $("heat-legend").hidden = !drawn.length;
  $("grey-legend").hidden = !drawn.some(tensor => tensor.picture.style === "grey");
  $("not-finite-legend").hidden = !drawn.some(tensor => tensor.notFinite);
}

function show(frame) {
  now = Math.max(0, Math.min(frames.length - 1, frame));
  const {box, isBackward} = frames[now];
  document.body.className = isBackward ? "backward" : "";
  $("status").textContent = statusText();
  // A button that is really disabled would lose the focus, and with it the arrow keys.
  $("previous").setAttribute("aria-disabled", now === 0);
  $("next").setAttribute("aria-disabled", now === frames.length - 1);
  $("slider").value = now;
  $("turn").textContent = isBackward ? "Return to forward" : "Skip to backward";

  const boxesOf = list => new Set(list.map(each => each.box));
  const computed = boxesOf(frames.slice(0, now + 1));
  const pulled = boxesOf(frames.slice(forwardFrames, now + 1));
  for (const each of graph.boxes) markBox(each, pulled, computed);
  for (const edge of graph.edges) markEdge(edge, pulled);
  showDetail(box, isBackward, actions);
  centreOn(box);
}

function zoomBy(factor) {
  setZoom(graph.zoom * factor);
  centreOn(frames[now].box);
}

function start() {
  for (const box of tape.boxes) box.inner?.forEach(inner => inner.outer = box);
  $("detail").classList.toggle("short", isAllNumbers);
  drawGraph(actions);
  listFrames();
  const firstOp = () => Math.max(0, frames.findIndex(frame => frame.box.sources));
  $("slider").oninput = event => show(Number(event.target.value));
  $("previous").onclick = () => show(now - 1);
  $("next").onclick = () => show(now + 1);
  $("turn").onclick = () => show(frames[now].isBackward ? firstOp() : forwardFrames);
  $("turn").hidden = !hasValues;
  trimLegend();
  $("zoom-in").onclick = () => zoomBy(ZOOM_STEP);
  $("zoom-out").onclick = () => zoomBy(1 / ZOOM_STEP);
  $("fit").onclick = () => setZoom(null);
  $("pane").onwheel = event => {
    if (!event.ctrlKey) return;  // A pinch on a touch pad also arrives with Ctrl.
    event.preventDefault();
    const PIXELS_PER_STEP = 100;  // one notch of a mouse wheel
    zoomBy(ZOOM_STEP ** (-event.deltaY / PIXELS_PER_STEP));
  };
  document.onkeydown = event => {
    const targets = {ArrowLeft: now - 1, ArrowRight: now + 1, Home: 0, End: frames.length};
    const target = targets[event.key];
    if (target === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    show(target);
  };
  // A notebook may load the page while it is hidden, and then nothing has a size yet.
  let isOpening = true;
  new ResizeObserver(() => {
    layOut();
    if (isOpening && $("pane").offsetWidth > 0) {
      if (graph.zoom < MIN_OPENING_ZOOM) setZoom(READING_ZOOM);
      isOpening = false;
    }
    show(now);
  }).observe($("pane"), {box: "border-box"});
  show(firstOp());
}

if (tape.boxes.length) {
  start();
} else {
  $("status").textContent = "An empty tape: nothing here depends on a tracked value.";
}
