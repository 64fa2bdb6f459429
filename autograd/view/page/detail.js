// The pane under the graph, which gives the current step's formulas and the values in them.

// A formula with more tensors than this is followed by a list of them, not written again with them.
const MAX_SUBSTITUTED = 4;

// The ops of pullbacks that a reader cannot look up in NumPy.
const GLOSSARY = [
  [/\bscatter_add\(/, "scatter_add adds each element to the place that it was read from. " +
                     "The other places get 0."],
  [/\.at\[/, "full(shape, 0).at[slice].set(x) is an array of zeros with x in that slice."],
  [/\bsplat\(/, "splat spreads each element over the pixels that it was read from, " +
               "with the weights that read them."],
  [/\bsample_slope\(/, "sample_slope is the image's slope at each position, across and down, " +
                      "times the gradient there."],
  [/\baffine_grid_grad\(/, "affine_grid_grad sums each position's gradient times the (x, y, 1) " +
                          "of its pixel."],
  [/\b(?!affine_grid)\w+_grad\(/, "An op whose name ends in _grad is one kernel that computes " +
                                 "that gradient."],
];

const CROSS_ENTROPY_NOTE = "In short, each example's scores get their softmax, less 1 at its " +
  "label, times its share of the gradient. The comparison with the labels skips those to ignore.";

const sentence = words => element("p", "", words);
const symbol = words => element("span", "", words);

function formulaView(pieces) {
  return pieces.map(piece => piece.name === undefined ? piece : element("span", roleOf(piece), piece.name));
}

// The formula again with values in the places of its names, and then its result.
function workingView(line, resultName) {
  const result = tape.tensors[line.tensor];
  const terms = line.formula.filter(piece => piece.tensor != null);
  const tensorOf = piece => tape.tensors[piece.tensor];
  const figureOf = piece => figure(piece.name, tensorOf(piece), roleOf(piece));
  const numberOf = (piece, brackets) => {
    const x = numberIn(tensorOf(piece));
    return element("span", roleOf(piece), brackets && x < 0 ? `(${formatNumber(x)})` : formatNumber(x));
  };
  if (isNumber(result) && terms.every(piece => isNumber(tensorOf(piece)))) {
    const isSoleArgument = terms.length === 1 && /\($/.test(line.formula[0]) && line.formula[2] === ")";
    const filled = line.formula.map(piece => piece.tensor != null ? numberOf(piece, !isSoleArgument) : plainText([piece]));
    const words = filled.map(part => part.textContent ?? part).join("");
    const addsNothing = filled.length === 1 || words === numberOf(line).textContent;
    const middle = addsNothing ? [] : ["= ", ...filled, " "];
    return element("div", "working formula", element("div", "", ...middle, "= ", numberOf(line)));
  }
  const resultFigure = figure(resultName, result, roleOf(line));
  if (line.formula.length === 1) return element("div", "working", resultFigure);
  const parts = terms.length > MAX_SUBSTITUTED
    ? [...new Map(terms.map(piece => [piece.name, piece])).values()].map(figureOf)
    : line.formula.map(piece => piece.tensor != null ? figureOf(piece) : symbol(plainText([piece])));
  const sign = symbol(terms.length > MAX_SUBSTITUTED ? " give " : " = ");
  return element("div", "working formula", ...parts, sign, resultFigure);
}

function lineView(line) {
  const target = graph.byId.get(line.target);
  const isSummed = target?.contributionCount > 1 || target?.kind === "gap";
  const view = element("div", "line", element(
    "div", "rule formula", element("span", roleOf(line), line.name), isSummed ? " += " : " = ",
    ...formulaView(line.formula)));
  if (line.tensor != null) view.append(workingView(line, (isSummed ? "part of " : "") + line.name));
  if (line.isFromOutside) {
    view.append(sentence("No op of pullback's made this value, so there is no formula to show. " +
                         "NumPy or plain Python may have computed it."));
  }
  if (target?.contributionCount > 1) {
    const place = contributionsTo(target).findIndex(part => part.line === line) + 1;
    const isCounted = contributionsTo(target).length === target.contributionCount;
    view.append(sentence(`${isCounted ? "Contribution " + place : "One"} of the ` +
                         `${target.contributionCount} that add up to ${line.name}.`));
  }
  return view;
}

function linesView(lines, ...first) {
  const written = lines.map(line => line.formula.filter(piece => !piece.name).join("")).join(" ");
  const notes = GLOSSARY.filter(([pattern]) => pattern.test(written)).map(([, note]) => note);
  return [element("div", "lines", ...first, ...lines.map(lineView)), ...notes.map(sentence)];
}

// What the users of a box send back to it, in the order of the backward pass.
function contributionsTo(box) {
  return [...new Set(box.uses.map(edge => edge.to))].reverse().flatMap(
    user => (user.backward ?? []).filter(line => line.target === box.id).map(line => ({user, line})));
}

function sumView(box) {
  const MAX_SHOWN = 8;
  const shown = contributionsTo(box).slice(0, MAX_SHOWN);
  const parts = shown.map(({user, line}) => figure("from " + user.label, tape.tensors[line.tensor], "gradient"));
  if (shown.length < box.contributionCount) parts.push(symbol(`${box.contributionCount - shown.length} more`));
  return element(
    "div", "line arrivals",
    sentence(`${box.label} was used ${box.contributionCount} times, so its gradient is a sum.`),
    element("div", "working", ...parts.flatMap(part => [symbol(" + "), part]).slice(1), symbol(" = "),
            figure("grad " + box.label, tape.tensors[box.gradient], "gradient")));
}

function forwardView(box) {
  if (box.kind === "op") return linesView(box.forward);
  if (box.value == null) return [];
  const note = box.kind === "data" ? [sentence("Data is a constant here, so it gets no gradient.")] : [];
  return [element("div", "working", figure(box.label, tape.tensors[box.value], "value")), ...note];
}

function backwardView(box) {
  if (box.gradient == null) return [sentence("No gradient arrives here, so it counts as zero.")];
  const arrivals = box.contributionCount > 1 ? [sumView(box)] : [];
  const gradient = () => element(
    "div", "line arrivals", element("div", "working", figure("grad " + box.label, tape.tensors[box.gradient], "gradient")));
  if (box.kind !== "op") {
    return [sentence(`The gradient of ${box.label} is complete. It tells how fast the result ` +
                     `changes with ${box.label}.`), ...(arrivals.length ? arrivals : [gradient()])];
  }
  const notes = [];
  if (box.contributionCount === 0) {
    const seed = tape.tensors[box.gradient];
    notes.push(sentence(seed.low === 1 && seed.high === 1
      ? `The backward pass starts here, with grad ${box.label} = 1: the result changes one for one with itself.`
      : `The backward pass starts here, with the cotangent that was given as grad ${box.label}.`));
  }
  if (box.inner && box.op === "cross_entropy") notes.push(sentence(CROSS_ENTROPY_NOTE));
  if (!box.backward.length) notes.push(sentence("This step sends nothing back, so its inputs get zero from it."));
  return [...notes, ...linesView(box.backward, ...arrivals)];
}

function showDetail(box, isBackward, actions) {
  const title = box.heading ? [element("span", "value", box.label), " = ", ...formulaView(box.heading)] : [box.label];
  const heading = element("h2", "", isBackward && box.kind === "op" ? "Back through " : "",
                          element("span", "formula", ...title), " ", element("span", "quiet", typeOf(box)));
  if (box.inner) heading.append(button(`Open its ${box.inner.length} steps`, () => actions.toggle(box)));
  if (box.outer) heading.append(button(`Close ${box.outer.op}`, () => actions.toggle(box.outer)));
  let body = isBackward ? backwardView(box) : forwardView(box);
  if (box.kind === "gap") body = [sentence("The middle of a long tape is left out.")];
  if (!hasValues) body = [sentence("Only the steps are kept. tape(f, *xs) also keeps values and gradients.")];
  $("detail").replaceChildren(heading, ...body);
  $("detail").scrollTop = 0;
}
