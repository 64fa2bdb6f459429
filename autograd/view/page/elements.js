// What the other scripts share: the tape, as page.cpp wrote it, and ways to make elements.
const $ = id => document.getElementById(id);
const tape = JSON.parse($("tape").textContent);
const hasValues = tape.tensors.length > 0;
const isAllNumbers = tape.tensors.every(tensor => tensor.size === 1);

// Strings become text nodes, so a name is never read as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function button(label, action) {
  const made = element("button", "", label);
  made.onclick = event => {
    event.stopPropagation();
    action();
  };
  return made;
}

// NaN and the infinities arrive as strings.
function formatNumber(x, digits = 4) {
  if (typeof x === "string") return x;
  if (Number.isInteger(x) && Math.abs(x) < 1e7) return String(x);
  const isPlain = Math.abs(x) >= 1e-3 && Math.abs(x) < 1e7;
  const rounded = Number(x.toPrecision(digits));
  return isPlain ? String(rounded) : rounded.toExponential();
}

// On a page of single numbers, "float64[]" in every box would only distract.
const typeOf = box => hasValues && isAllNumbers && box.kind !== "gap" ? "" : box.type;
const roleOf = term => term.isGradient ? "gradient" : "value";
const isNumber = tensor => tensor?.size === 1;
const numberIn = tensor => tensor.numbers.planes[0][0];
const plainText = pieces => pieces.map(piece => piece.name ?? piece).join("");
