"use strict";

const byId = (id) => document.getElementById(id);
const { steps, pendingCell, conclusion } = JSON.parse(byId("payload").textContent);
const lastIndex = steps.length - 1;
const svg = byId("drawing").querySelector("svg");

// Tooltips would display Graphviz's internal node ids.
svg.querySelectorAll("title").forEach((title) => title.remove());

// Stepping

let stepIndex = 0;

// Graphviz prefixes the id of a table cell. A step may name elements that the drawing omits.
const findElements = (ids) => ids.map((id) => byId(id) ?? byId(`a_${id}`)).filter(Boolean);

function setCell(id, { text, fill, textColor }) {
  const [cell] = findElements([id]);
  const background = cell.querySelector("polygon");
  const label = cell.querySelector("text");
  const { x, width } = background.getBBox();
  background.setAttribute("fill", fill);
  label.setAttribute("fill", textColor);
  label.setAttribute("text-anchor", "middle");
  label.setAttribute("x", x + width / 2);
  label.textContent = text;
}

function writeLines(id, lines) {
  const paragraph = (line) => Object.assign(document.createElement("p"), { textContent: line });
  byId(id).replaceChildren(...lines.map(paragraph));
}

function showStep(requestedIndex) {
  stepIndex = Math.max(0, Math.min(lastIndex, requestedIndex));
  const step = steps[stepIndex];

  const cells = {};
  steps.forEach((other, index) => {
    const isPending = index > stepIndex;
    for (const element of findElements(other.revealed)) {
      element.classList.toggle("pending", isPending);
    }
    for (const [id, cell] of Object.entries(other.cells)) {
      cells[id] = isPending ? (cells[id] ?? pendingCell) : cell;
    }
  });
  Object.entries(cells).forEach(([id, cell]) => setCell(id, cell));
  svg.querySelectorAll(".current").forEach((element) => element.classList.remove("current"));
  const highlighted = findElements(step.highlighted);
  highlighted.forEach((element) => element.classList.add("current"));
  // With a forward pass, each edge has two arrowheads, of which the direction selects one.
  if (steps[0].direction === "forward") svg.dataset.direction = step.direction;

  const isConcluded = stepIndex === lastIndex && conclusion.length > 0;
  byId("title").textContent = step.title;
  writeLines("lines", step.lines);
  writeLines("conclusion", isConcluded ? conclusion : []);
  document.querySelector("section").classList.toggle("concluded", isConcluded);
  byId("counter").textContent = `Step ${stepIndex} of ${lastIndex}`;
  byId("slider").value = stepIndex;
  byId("back").disabled = stepIndex === 0;
  byId("next").disabled = stepIndex === lastIndex;
  scrollIntoView(highlighted);
}

// Panning and zooming move the SVG's view box.

const view = svg.viewBox.baseVal;
const fullView = { x: view.x, y: view.y, width: view.width, height: view.height };
// In pixels per point. A drawing that almost fits at the default scale is shrunk to fit.
const DEFAULT_SCALE = 1.0;
const MIN_FITTED_SCALE = 0.6;
const MAX_INITIAL_SCALE = 1.6;
const PAN_STEP = 80; // pixels

const getScale = () => svg.getScreenCTM().a;

function panBy(right, down) {
  const pixels = getScale();
  view.x -= right / pixels;
  view.y -= down / pixels;
}

function zoom(factor, at = getCenter(svg.getBoundingClientRect())) {
  const width = Math.max(fullView.width / 200, Math.min(fullView.width * 20, view.width / factor));
  const ratio = width / view.width;
  const fixed = new DOMPoint(at.x, at.y).matrixTransform(svg.getScreenCTM().inverse());
  view.x = fixed.x + (view.x - fixed.x) * ratio;
  view.y = fixed.y + (view.y - fixed.y) * ratio;
  view.width *= ratio;
  view.height *= ratio;
}

function getCenter({ left, right, top, bottom }) {
  return { x: (left + right) / 2, y: (top + bottom) / 2 };
}

// Pans by the minimum distance. If not all `elements` fit, the first has priority.
function scrollIntoView(elements) {
  const frame = svg.getBoundingClientRect();
  const shift = (before, after) => (before > 0 ? before + 40 : after > 0 ? -after - 40 : 0);
  for (const element of [...elements].reverse()) {
    const { left, right, top, bottom } = element.getBoundingClientRect();
    panBy(
      shift(frame.left - left, right - frame.right),
      shift(frame.top - top, bottom - frame.bottom),
    );
  }
}

const fit = () => Object.assign(view, fullView);

svg.addEventListener("pointerdown", (event) => svg.setPointerCapture(event.pointerId));
svg.addEventListener("pointermove", (event) => {
  if (svg.hasPointerCapture(event.pointerId)) panBy(event.movementX, event.movementY);
});
svg.addEventListener("wheel", (event) => {
  if (!document.hasFocus()) return; // let a notebook scroll past until the page is clicked
  event.preventDefault();
  zoom(Math.exp(-event.deltaY / 500), { x: event.clientX, y: event.clientY });
}, { passive: false });

// Buttons and keys

const actions = {
  "back": () => showStep(stepIndex - 1),
  "next": () => showStep(stepIndex + 1),
  "zoom-in": () => zoom(1.25),
  "zoom-out": () => zoom(0.8),
  "fit": fit,
};
const keys = {
  "ArrowLeft": actions["back"],
  "ArrowRight": actions["next"],
  "Home": () => showStep(0),
  "End": () => showStep(lastIndex),
  "+": actions["zoom-in"],
  "=": actions["zoom-in"],
  "-": actions["zoom-out"],
  "0": fit,
};
const panKeys = {
  "ArrowLeft": [PAN_STEP, 0],
  "ArrowRight": [-PAN_STEP, 0],
  "ArrowUp": [0, PAN_STEP],
  "ArrowDown": [0, -PAN_STEP],
};

for (const [id, action] of Object.entries(actions)) byId(id).addEventListener("click", action);
byId("slider").max = lastIndex;
byId("slider").addEventListener("input", (event) => showStep(Number(event.target.value)));
document.addEventListener("keydown", (event) => {
  const offset = event.shiftKey && panKeys[event.key];
  const action = offset ? () => panBy(...offset) : keys[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
});

// A notebook may build the page while it is hidden, and nothing can be measured until it shows.
new ResizeObserver((_, observer) => {
  if (!svg.clientWidth || !svg.clientHeight) return;
  observer.disconnect();
  const fitted = getScale();
  zoom((fitted < MIN_FITTED_SCALE ? DEFAULT_SCALE : Math.min(MAX_INITIAL_SCALE, fitted)) / fitted);
  showStep(0);
}).observe(byId("drawing"));
