// The pane under the graph, which gives the current step's formulas and the values in them.

// A formula with more tensors than this is followed by a list of them, not written again with them.
const MAX_SUBSTITUTED = 4;

// The ops of pullbacks that a reader cannot look up in NumPy.
const GLOSSARY = [
  [
    /\bscatter_add\(/,
    "scatter_add adds each element to the place that it was read from. " +
        "The other places get 0."
  ],
  [/\.at\[/, "full(shape, 0).at[slice].set(x) is an array of zeros with x in that slice."],
  [
    /\bsplat\(/,
    "splat spreads each element over the pixels that it was read from, " +
        "with the weights that read them."
  ],
  [
    /\bsample_slope\(/,
    "sample_slope is the image's slope at each position, across and down, " +
        "times the gradient there."
  ],
  [
    /\baffine_grid_grad\(/,
    "affine_grid_grad sums each position's gradient times the (x, y, 1) " +
        "of its pixel."
  ],
  [
    /\b(?!affine_grid)\w+_grad\(/,
    "An op whose name ends in _grad is one kernel that computes " +
        "that gradient."
  ],
];

const CROSS_ENTROPY_NOTE = "In short, each example's scores get their softmax, less 1 at its " +
    "label, times its share of the gradient. The comparison with the labels skips those to ignore.";

const sentence = words => element("p", "", words);
const symbol = words => element("span", "", words);

// A formula is a list of pieces: strings, and objects for the names of values.
const isName = piece => typeof piece !== "string";
const hasValue = piece => piece.tensor != null;
const tensorOf = piece => tape.tensors[piece.tensor];
const figureOf = piece => figure(piece.name, tensorOf(piece), roleOf(piece));

function formulaView(pieces) {
  return pieces.map(piece => isName(piece) ? element("span", roleOf(piece), piece.name) : piece);
}

function numberView(piece, bracketsIfNegative) {
  const x = numberIn(tensorOf(piece)), digits = formatNumber(x);
  return element("span", roleOf(piece), bracketsIfNegative && x < 0 ? `(${digits})` : digits);
}

// "= 0.5 * 3 = 1.5", for a line whose values are all single numbers.
function arithmeticView(line) {
  const [opening, , closing] = line.formula;
  const isSoleArgument = line.formula.length === 3 && /\($/.test(opening) && closing === ")";
  const filled = element("span", "");
  for (const piece of line.formula) {
    filled.append(hasValue(piece) ? numberView(piece, !isSoleArgument) : plainText([piece]));
  }
  const answer = numberView(line, false);
  const addsNothing = line.formula.length === 1 || filled.textContent === answer.textContent;
  const working = addsNothing ? [] : ["= ", filled, " "];
  return element("div", "working formula", element("div", "", ...working, "= ", answer));
}

// The formula again with values in the places of its names, and then its result.
function workingView(line, resultName) {
  const terms = line.formula.filter(hasValue);
  if ([line, ...terms].map(tensorOf).every(isNumber)) return arithmeticView(line);

  const result = figureOf({...line, name: resultName});
  if (line.formula.length === 1) return element("div", "working", result);
  if (terms.length > MAX_SUBSTITUTED) {
    const distinct = [...new Map(terms.map(piece => [piece.name, piece])).values()];
    return element("div", "working", ...distinct.map(figureOf), symbol(" give "), result);
  }
  const fill = piece => hasValue(piece) ? figureOf(piece) : symbol(plainText([piece]));
  return element("div", "working formula", ...line.formula.map(fill), symbol(" = "), result);
}

function lineView(line) {
  const target = graph.byId.get(line.target);
  const isSummed = target?.contributionCount > 1 || target?.kind === "gap";
  const view = element(
      "div", "line",
      element(
          "div", "rule formula", element("span", roleOf(line), line.name),
          isSummed ? " += " : " = ", ...formulaView(line.formula)));
  if (line.tensor != null) view.append(workingView(line, (isSummed ? "part of " : "") + line.name));
  if (line.isFromOutside) {
    view.append(sentence(
        "No op of pullback's made this value, so there is no formula to show. " +
        "NumPy or plain Python may have computed it."));
  }
  if (target?.contributionCount > 1) {
    const place = contributionsTo(target).findIndex(part => part.line === line) + 1;
    const isCounted = contributionsTo(target).length === target.contributionCount;
    view.append(sentence(
        `${isCounted ? "Contribution " + place : "One"} of the ` +
        `${target.contributionCount} that add up to ${line.name}.`));
  }
  return view;
}

function linesView(lines, ...first) {
  const written =
      lines.map(line => line.formula.filter(piece => !isName(piece)).join("")).join(" ");
  const notes = GLOSSARY.filter(([pattern]) => pattern.test(written)).map(([, note]) => note);
  return [element("div", "lines", ...first, ...lines.map(lineView)), ...notes.map(sentence)];
}

// What the users of a box send back to it, in the order of the backward pass.
function contributionsTo(box) {
  return [...new Set(box.uses.map(edge => edge.to))].reverse().flatMap(
      user =>
          (user.backward ?? []).filter(line => line.target === box.id).map(line => ({user, line})));
}

const gradientFigure = box => figure("grad " + box.label, tape.tensors[box.gradient], "gradient");

function sumView(box) {
  const MAX_SHOWN = 8;  // as many as fit across the pane
  const shown = contributionsTo(box).slice(0, MAX_SHOWN);
  const parts = shown.map(({user, line}) => figureOf({...line, name: "from " + user.label}));
  const others = box.contributionCount - shown.length;
  if (others > 0) parts.push(symbol(`${others} more, not shown`));
  const sum = parts.flatMap(part => [symbol(" + "), part]).slice(1);
  return element(
      "div", "line arrivals",
      sentence(`${box.label} was used ${box.contributionCount} times, so its gradient is a sum.`),
      element("div", "working", ...sum, symbol(" = "), gradientFigure(box)));
}

function forwardView(box) {
  if (box.kind === "op") return linesView(box.forward);
  const view = [element("div", "working", figure(box.label, tape.tensors[box.value], "value"))];
  if (box.kind === "data") view.push(sentence("Data is a constant here, so it gets no gradient."));
  return view;
}

function seedNote(box) {
  const {low, high, size} = tape.tensors[box.gradient];
  const start = "The backward pass starts here, with ";
  if (low !== 1 || high !== 1) return `${start}the cotangent that was given as grad ${box.label}.`;
  if (size !== 1) return `${start}ones, so each gradient is that of the sum of ${box.label}.`;
  return `${start}grad ${box.label} = 1: the result changes one for one with itself.`;
}

function backwardView(box) {
  if (box.gradient == null) return [sentence("No gradient arrives here, so it counts as zero.")];
  const sums = box.contributionCount > 1 ? [sumView(box)] : [];
  if (box.kind !== "op") {
    const result = isNumber(tape.tensors[tape.boxes.at(-1).value]) ? "result" : "result's sum";
    const meaning = `This is how fast the ${result} changes with ${box.label}.`;
    return [sentence(meaning), sums[0] ?? element("div", "working", gradientFigure(box))];
  }
  const notes = [];
  if (box.contributionCount === 0) notes.push(seedNote(box));
  if (box.inner && box.op === "cross_entropy") notes.push(CROSS_ENTROPY_NOTE);
  if (!box.backward.length) notes.push("This step sends nothing back, so its inputs get zero.");
  return [...notes.map(sentence), ...linesView(box.backward, ...sums)];
}

function headingView(box, isBackward, actions) {
  const title = element("span", "formula", element("span", "value", box.label));
  if (box.heading) title.append(" = ", ...formulaView(box.heading));
  const heading = element("h2", "", title, " ", element("span", "quiet", typeOf(box)));
  if (isBackward && box.kind === "op") heading.prepend("Back through ");
  heading.append(...openOrCloseButton(box, actions));
  return heading;
}

function bodyView(box, isBackward) {
  if (!hasValues) {
    return [sentence("Only the steps are kept. tape(f, *xs) also keeps values and gradients.")];
  }
  if (box.kind === "gap") return [sentence("The middle of a long tape is left out.")];
  return isBackward ? backwardView(box) : forwardView(box);
}

function showDetail(box, isBackward, actions) {
  $("detail").replaceChildren(headingView(box, isBackward, actions), ...bodyView(box, isBackward));
  $("detail").scrollTop = 0;
}
