// Draws an item's pictures or its stack. All panes share one window, zoom and pan, so that
// pictures side by side stay comparable.

const $ = (selector) => document.querySelector(selector);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);  // strings stay text
  return node;
}

// `level` and `width` are in units of the intensity that is white at first. The pan is in units of
// the picture's size at a zoom of 1.
const INITIAL_VIEW = { level: 0.5, width: 1, zoom: 1, panX: 0, panY: 0 };
const VIEW_LIMITS = { level: [0, 16], width: [1 / 32, 16], zoom: [1, 16] };
const MARK_RADIUS_PX = 12;
const viewer = { item: null, panes: [], slice: 0, view: { ...INITIAL_VIEW } };

async function fetchOrFail(path) {
  const response = await fetch(path);
  if (!response.ok) throw new Error(path);
  return response;
}

// A volume is { values, rows, columns, slices, white }.
async function loadStack({ token, slices, pixels }) {
  const values = new Uint16Array(await (await fetchOrFail(`stacks/${token}`)).arrayBuffer());
  return { values, rows: pixels, columns: pixels, slices, white: STACK_WHITE };
}

async function loadPicture(token) {
  const bitmap = await createImageBitmap(await (await fetchOrFail(`pictures/${token}`)).blob());
  const { width, height } = bitmap, context = new OffscreenCanvas(width, height).getContext("2d");
  context.drawImage(bitmap, 0, 0);
  const values = context.getImageData(0, 0, width, height).data.filter((_, index) => index % 4 === 0);
  return { values, rows: height, columns: width, slices: 1, white: 255 };
}

function clearViewer() {
  Object.assign(viewer, { item: null, panes: [] });
  $("#pictures").replaceChildren();
  delete $("#pictures").dataset.item;
}

async function showInViewer(item, captions) {
  const loading = item.stack ? [loadStack(item.stack)] : item.pictures.map(loadPicture);
  const volumes = await Promise.all(loading).catch(() => {
    throw new Error("The picture did not load. Check that the server is running, and reload the page.");
  });
  const panes = volumes.map((volume, index) => makePane(volume, item.sides, captions[index]));
  // Named pictures are many, so they take two rows.
  $("#pictures").style.setProperty("--across", captions.length ? Math.ceil(panes.length / 2) : panes.length);
  $("#pictures").replaceChildren(...panes.map((pane) => pane.figure));
  $("#pictures").dataset.item = item.id;
  // Every item begins alike, so that no arm inherits a window that was set for another.
  const slice = item.stack?.rated ?? Math.floor(volumes[0].slices / 2);
  Object.assign(viewer, { item, panes, slice, view: { ...INITIAL_VIEW } });
  paint();
}

function makePane(volume, sides, caption) {
  const canvas = element("canvas", { role: "img", ariaLabel: `Picture ${caption ?? ""}`.trim() });
  const labels = [...sides ?? ""].map((letter, index) =>
    element("span", { className: `side ${["top", "right", "bottom", "left"][index]}` }, letter));
  const warning = element("span", { className: "neighbour", hidden: true }, "Not the slice to rate");
  const figure = element("figure", {}, canvas, ...labels, warning, caption ? element("figcaption", {}, caption) : "");
  return { volume, canvas, figure, warning, grey: new OffscreenCanvas(volume.columns, volume.rows), greyOf: null };
}

// Where a pane's picture lies, in CSS pixels from the pane's corner. `scale` is per picture pixel.
function layout({ canvas, volume }) {
  const { clientWidth, clientHeight } = canvas, { zoom, panX, panY } = viewer.view;
  const fit = Math.min(clientWidth / volume.columns, clientHeight / volume.rows);
  const width = fit * volume.columns, height = fit * volume.rows;
  return {
    width, height, scale: fit * zoom,
    left: clientWidth / 2 + width * (panX - zoom / 2),
    top: clientHeight / 2 + height * (panY - zoom / 2),
  };
}

function applyWindow(pane) {
  const { values, rows, columns, white } = pane.volume, { level, width } = viewer.view;
  const wanted = [viewer.slice, level, width].join();
  if (pane.greyOf === wanted) return;
  const image = new ImageData(columns, rows), rgba = image.data, start = viewer.slice * rows * columns;
  const black = (level - width / 2) * white, gain = 255 / (width * white);
  for (let index = 0; index < rows * columns; index++) {
    rgba[4 * index] = rgba[4 * index + 1] = rgba[4 * index + 2] = (values[start + index] - black) * gain;
    rgba[4 * index + 3] = 255;
  }
  pane.grey.getContext("2d").putImageData(image, 0, 0);
  pane.greyOf = wanted;
}

function paintPane(pane) {
  const { canvas, volume } = pane, context = canvas.getContext("2d");
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  const { left, top, scale } = layout(pane);
  applyWindow(pane);
  context.scale(devicePixelRatio, devicePixelRatio);
  context.imageSmoothingQuality = "high";
  context.drawImage(pane.grey, left, top, scale * volume.columns, scale * volume.rows);
  Object.assign(context, { strokeStyle: "#f0b849", lineWidth: 2 });
  for (const mark of viewer.item.marks.filter((mark) => mark.slice === viewer.slice)) {
    context.beginPath();
    context.arc(left + scale * mark.column, top + scale * mark.row, MARK_RADIUS_PX, 0, 2 * Math.PI);
    context.stroke();
  }
  pane.warning.hidden = (viewer.item.stack?.rated ?? viewer.slice) === viewer.slice;
}

function paint() {
  if (!viewer.item) return;
  const { level, width, zoom } = viewer.view, { slices } = viewer.panes[0].volume;
  const percent = (value) => `${Math.round(100 * value)}%`;
  $("#readout").value = `Level ${percent(level)} · Width ${percent(width)} · Zoom ${percent(zoom)}`;
  $("#slices").hidden = slices === 1;
  $("#slice-number").textContent = `Slice ${viewer.slice + 1} of ${slices}`;
  Object.assign($("#slice"), { max: slices - 1, value: viewer.slice });
  $("#level").value = level;
  $("#width").value = Math.log2(width);
  viewer.panes.forEach(paintPane);
}

function changeView(changes) {
  const view = Object.assign(viewer.view, changes);
  for (const [name, limits] of Object.entries(VIEW_LIMITS)) view[name] = clamp(view[name], ...limits);
  // Some of the picture always stays in the middle of its pane.
  for (const name of ["panX", "panY"]) view[name] = clamp(view[name], -view.zoom / 2, view.zoom / 2);
  paint();
}

// The point at (x, y) from the pane's centre, in the pan's units, stays where it is.
function zoomBy(factor, x = 0, y = 0) {
  const { zoom, panX, panY } = viewer.view, ratio = clamp(zoom * factor, ...VIEW_LIMITS.zoom) / zoom;
  changeView({ zoom: zoom * ratio, panX: x + (panX - x) * ratio, panY: y + (panY - y) * ratio });
}

function showSlice(slice) {
  if (!viewer.item) return;
  viewer.slice = clamp(slice, 0, viewer.panes[0].volume.slices - 1);
  paint();
}

new ResizeObserver(paint).observe($("#pictures"));
