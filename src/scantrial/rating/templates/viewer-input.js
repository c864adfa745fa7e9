// The mouse, touch and keys that move the viewer. None of them gives an answer.

const CLICK_SLACK_PX = 4;  // A pointer that moves further is dragging.
const WHEEL_STEP_PX = 40;  // A touchpad sends many small steps, which add up to a slice.
const pointers = new Map();  // the last event of each pointer that is down
let tool = "window";
let gesture = null;  // { pane, start, action, hasMoved }
let wheelTravel = 0;

function chooseTool(name) {
  tool = $("#pictures").dataset.tool = name;
  for (const button of document.querySelectorAll("button[data-tool]")) {
    button.setAttribute("aria-pressed", button.dataset.tool === name);
  }
}

const paneOf = (event) => viewer.panes.find((pane) => pane.canvas === event.target);

function zoomAt(pane, factor, { clientX, clientY }) {
  const box = pane.canvas.getBoundingClientRect(), { width, height } = layout(pane);
  zoomBy(factor, (clientX - box.left - box.width / 2) / width, (clientY - box.top - box.height / 2) / height);
}

const DRAGS = {
  window(dx, dy) {
    const { level, width } = viewer.view;
    changeView({ width: width * 2 ** (dx / 200), level: level + width * dy / 400 });
  },
  pan(dx, dy) {
    const { width, height } = layout(gesture.pane);
    changeView({ panX: viewer.view.panX + dx / width, panY: viewer.view.panY + dy / height });
  },
  zoom: (dx, dy) => zoomAt(gesture.pane, 2 ** (-dy / 150), gesture.start),
  mark: (dx, dy) => DRAGS.pan(dx, dy),
};

const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);

$("#pictures").onpointerdown = (event) => {
  const pane = paneOf(event);
  if (!pane) return;
  pane.canvas.setPointerCapture(event.pointerId);
  if (event.isPrimary) pointers.clear();  // One that was down as the picture changed never came up.
  pointers.set(event.pointerId, event);
  const action = event.button === 2 ? "window" : event.button === 1 || event.shiftKey ? "pan" : tool;
  gesture = { pane, start: event, action, hasMoved: pointers.size > 1 };
};

$("#pictures").onpointermove = (event) => {
  const last = pointers.get(event.pointerId);
  if (!last || !viewer.panes.includes(gesture.pane)) return;
  if (!gesture.hasMoved && distance(event, gesture.start) < CLICK_SLACK_PX) return;
  gesture.hasMoved = true;
  const other = [...pointers.values()].find((pointer) => pointer !== last);
  pointers.set(event.pointerId, event);
  const dx = event.clientX - last.clientX, dy = event.clientY - last.clientY;
  if (!other) return DRAGS[gesture.action](dx, dy);
  DRAGS.pan(dx / 2, dy / 2);
  zoomAt(gesture.pane, distance(event, other) / Math.max(distance(last, other), 1), other);
};

$("#pictures").onpointerup = $("#pictures").onpointercancel = (event) => pointers.delete(event.pointerId);
$("#pictures").oncontextmenu = (event) => event.preventDefault();

// A click adds a mark, or removes the one that it lands on. The second of a double click does neither.
$("#pictures").onclick = (event) => {
  const pane = paneOf(event);
  if (!pane || gesture?.action !== "mark" || gesture.hasMoved || event.detail > 1) return;
  const box = pane.canvas.getBoundingClientRect(), { left, top, scale } = layout(pane);
  const row = (event.clientY - box.top - top) / scale, column = (event.clientX - box.left - left) / scale;
  if (row < 0 || column < 0 || row > pane.volume.rows || column > pane.volume.columns) return;
  const hit = viewer.item.marks.find((mark) =>
    mark.slice === viewer.slice && scale * Math.hypot(mark.row - row, mark.column - column) < MARK_RADIUS_PX);
  toggleMark(viewer.item, hit ?? { slice: viewer.slice, row, column });
};

$("#pictures").addEventListener("wheel", (event) => {
  const pane = paneOf(event);
  if (!pane) return;
  event.preventDefault();
  if (event.ctrlKey || event.metaKey || pane.volume.slices === 1) {
    return zoomAt(pane, 2 ** (-clamp(event.deltaY, -100, 100) / 300), event);
  }
  wheelTravel += event.deltaY;
  if (Math.abs(wheelTravel) < WHEEL_STEP_PX) return;
  showSlice(viewer.slice - Math.sign(wheelTravel));  // never more than one, so none is skipped
  wheelTravel = 0;
}, { passive: false });

const VIEWER_KEYS = {
  arrowup: () => showSlice(viewer.slice + 1),
  arrowdown: () => showSlice(viewer.slice - 1),
  "+": () => zoomBy(1.25),
  "=": () => zoomBy(1.25),
  "-": () => zoomBy(0.8),
};
for (const button of document.querySelectorAll("#tools button")) {
  button.onclick = () => button.dataset.tool ? chooseTool(button.dataset.tool) : changeView(INITIAL_VIEW);
  VIEWER_KEYS[button.dataset.key] = () => button.hidden || button.click();
}

$("#slice").oninput = (event) => showSlice(event.target.valueAsNumber);
$("#level").oninput = (event) => changeView({ level: event.target.valueAsNumber });
$("#width").oninput = (event) => changeView({ width: 2 ** event.target.valueAsNumber });
// A slider that kept the focus after a drag would take the arrow keys.
$("#sliders").onclick = () => document.activeElement.blur();
