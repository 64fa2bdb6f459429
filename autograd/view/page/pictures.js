// Draws tensors: as numbers, heat maps, images or arrows. picture.cpp has chosen which.
const RED = [178, 24, 43], BLUE = [33, 102, 172], NOT_FINITE_COLOUR = [255, 213, 0];
const TOP_LEVEL = 0xfe, NOT_FINITE_LEVEL = 0xff;
const MAX_ASPECT = 3;  // A longer or taller picture is squeezed, so that it is not a sliver.
const THUMBNAIL_SIZE = 52, FIGURE_SIZE = 144;  // in pixels, on the longer side

// White at 0, red at 1 and blue at -1.
const heatColour = x => (x > 0 ? RED : BLUE).map(c => 255 + (c - 255) * Math.abs(x));

function sizedCanvas(picture, size) {
  const aspect = Math.min(Math.max(picture.width / picture.height, 1 / MAX_ASPECT), MAX_ASPECT);
  const canvas = element("canvas", picture.style);
  canvas.style.width = size * Math.min(aspect, 1) + "px";
  canvas.style.height = size / Math.max(aspect, 1) + "px";
  return canvas;
}

function drawTile(picture, tile, size) {
  const canvas = sizedCanvas(picture, size);
  canvas.classList.add("cells");
  Object.assign(canvas, {width: picture.columns, height: picture.rows});
  const isRgb = picture.style === "rgb";
  const planes = [0, 1, 2].map(channel => picture.levels[isRgb ? 3 * tile + channel : tile]);
  const image = new ImageData(picture.columns, picture.rows);
  for (let i = 0; i < picture.columns * picture.rows; i++) {
    const levels = planes.map(plane => parseInt(plane.slice(2 * i, 2 * i + 2), 16));
    let colour = levels.map(level => level * 255 / TOP_LEVEL);
    if (picture.style === "heat") colour = heatColour(2 * levels[0] / TOP_LEVEL - 1);
    if (levels.includes(NOT_FINITE_LEVEL)) colour = NOT_FINITE_COLOUR;
    image.data.set([...colour, 255], 4 * i);
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function longestArrow({components: [xs, ys]}) {
  return Math.max(0, ...xs.map((x, i) => Math.hypot(x, ys[i])).filter(Number.isFinite));
}

// x points right and y down, as in an image.
function drawArrows(picture, size, colour) {
  const RESOLUTION = 3;  // canvas pixels to a page pixel, so that it stays sharp when zoomed
  const canvas = sizedCanvas(picture, size);
  canvas.width = parseFloat(canvas.style.width) * RESOLUTION;
  canvas.height = parseFloat(canvas.style.height) * RESOLUTION;
  const across = canvas.width / picture.columns, down = canvas.height / picture.rows;
  const MIN_SPACING = 6 * RESOLUTION;  // A thumbnail leaves out arrows that would be closer.
  const stride = Math.ceil(MIN_SPACING / Math.min(across, down));
  const cell = stride * Math.min(across, down);
  let scale = 1.1 * cell / (longestArrow(picture) || 1);
  // A way that is shorter than the spacing of the arrows is drawn at its true length.
  if (picture.style === "positions") scale = Math.min(scale, canvas.width / picture.width);
  const context = canvas.getContext("2d");
  Object.assign(context, {
    strokeStyle: colour,
    lineWidth: Math.min(cell / 7, 4),
    lineCap: "round",
    fillStyle: `rgb(${NOT_FINITE_COLOUR})`
  });
  picture.components[0].forEach((x, i) => {
    const y = picture.components[1][i], length = Math.hypot(x, y) * scale;
    const column = i % picture.columns, row = Math.floor(i / picture.columns);
    context.resetTransform();
    context.translate((column + 0.5) * across, (row + 0.5) * down);
    if (!Number.isFinite(length)) return context.fillRect(-cell / 2, -cell / 2, cell, cell);
    if ((column + 1) % stride || (row + 1) % stride) return;
    context.rotate(Math.atan2(y, x));
    const tip = length / 2, head = Math.min(length / 2, cell / 3);
    context.stroke(new Path2D(
        `M${- tip} 0H${tip + 0.01}m${- head} ${- head / 2}L${tip} 0l${- head} ${head / 2}`));
  });
  return canvas;
}

const isField = picture => "components" in picture;

function drawPicture({picture}, role, size, maxTiles) {
  if (isField(picture)) {
    const colour = getComputedStyle(document.body)
                       .getPropertyValue(role === "gradient" ? "--backward" : "--forward");
    return [drawArrows(picture, size, colour)];
  }
  const count = Math.min(maxTiles, picture.levels.length / (picture.style === "rgb" ? 3 : 1));
  return Array.from({length: count}, (_, tile) => drawTile(picture, tile, size));
}

const magnitude = tensor => Math.max(-tensor.low, tensor.high);

// The colours are half as strong as a heat map's, so that the digits can be read on them.
function drawNumbers(tensor, digits) {
  return tensor.numbers.planes.map(plane => {
    const table = element("div", "numbers", ...plane.map(x => {
      const cell = element("div", "", formatNumber(x, digits));
      const colour =
          typeof x === "string" ? NOT_FINITE_COLOUR : heatColour(x / (magnitude(tensor) || 1) / 2);
      cell.style.background = `rgb(${colour})`;
      cell.title = x;
      return cell;
    }));
    table.style.gridTemplateColumns = `repeat(${tensor.numbers.columns}, auto)`;
    return table;
  });
}

// What a box of the graph shows of a tensor.
function thumbnail(tensor, role) {
  // More numbers than these would make the boxes too large.
  const MAX_COLUMNS = 2, MAX_SIZE = 8, MAX_SINGLE_ROW = 4;
  if (tensor.size < 2) return tensor.size ? formatNumber(numberIn(tensor)) : "empty";
  const {numbers} = tensor;
  const maxSize = numbers?.columns <= MAX_COLUMNS ? MAX_SIZE : MAX_SINGLE_ROW;
  const fits = numbers?.planes.length === 1 && tensor.size <= maxSize;
  return fits ? drawNumbers(tensor, 2)[0] : drawPicture(tensor, role, THUMBNAIL_SIZE, 1)[0];
}

function colourLegend(low, style, high) {
  return element(
      "div", "quiet scale", formatNumber(low, 3), " ", element("span", "bar " + style), " ",
      formatNumber(high, 3));
}

function pictureLegend(picture, tilesShown) {
  const notes = [];
  if (isField(picture)) {
    if (picture.style === "positions") notes.push("from each pixel to where it reads");
    const unit = picture.style === "positions" ? " pixels" : "";
    notes.push(`longest arrow ${formatNumber(longestArrow(picture), 3)}${unit}`);
  }
  if (picture.style === "rgb") {
    notes.push("red, green and blue, " + picture.scale.map(x => formatNumber(x, 3)).join(" to "));
  }
  if (tilesShown < picture.tileCount) {
    notes.push(`the first ${tilesShown > 1 ? tilesShown + " " : ""}of ${picture.tileCount}`);
  }
  const hasBar = picture.style === "heat" || picture.style === "grey";
  return [
    ...(hasBar ? [colourLegend(picture.scale[0], picture.style, picture.scale[1])] : []),
    ...notes.map(note => element("div", "quiet", note))
  ];
}

// A tensor in full, under its name.
function figure(name, tensor, role) {
  const shape = tensor.shape === "[]" ? [] : [" ", element("span", "quiet", tensor.shape)];
  const made = element("figure", role, element("figcaption", "", name, ...shape));
  if (tensor.size < 2) {
    made.append(thumbnail(tensor, role));
    return made;
  }
  // Several planes of numbers leave no room for a picture that says the same.
  const hasOwnPicture = isField(tensor.picture) || tensor.picture.tileCount === 1;
  if (!tensor.numbers || (!tensor.isMatrix && hasOwnPicture)) {
    const MAX_TILES = 3;  // Any more would push the rest of a formula out of sight.
    const size =
        tensor.picture.tileCount > 1 && !isField(tensor.picture) ? FIGURE_SIZE * 0.6 : FIGURE_SIZE;
    const tiles = drawPicture(tensor, role, size, MAX_TILES);
    made.append(element("div", "tiles", ...tiles), ...pictureLegend(tensor.picture, tiles.length));
  }
  if (tensor.numbers) {
    made.append(
        element("div", "tiles", ...drawNumbers(tensor, 3)),
        colourLegend(-magnitude(tensor), "pale", magnitude(tensor)));
  }
  if (tensor.notFinite) made.append(element("div", "quiet", `${tensor.notFinite} are NaN or inf`));
  return made;
}
