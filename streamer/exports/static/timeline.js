// One row per speaker, binned into columns so that acts never overlap at any duration.
const duration = +getElement("timeline").dataset.duration;
const COLUMN_PX = 3;
const colors = new Map(labelBoxes.map(
  box => [box.value, getComputedStyle(box.nextElementSibling).backgroundColor]));
const timelineRows = all(".speaker-track").map(element => ({
  element,
  acts: acts.filter(act => act.speaker === element.dataset.speaker),
  previewedAct: null,
}));

// Each column stacks the time fraction of each label. Filtered-out acts are gray.
function drawRow({ element, acts }) {
  const canvas = element.firstChild, drawingContext = canvas.getContext("2d");
  const step = Math.round(COLUMN_PX * devicePixelRatio), height = element.clientHeight * devicePixelRatio;
  const columns = Array.from({ length: element.clientWidth * devicePixelRatio / step }, () => new Map());
  const scale = columns.length / duration, filtered = isFiltered();
  Object.assign(canvas, { width: columns.length * step, height });
  for (const act of acts) {
    const from = act.start * scale, to = Math.max(act.end * scale, from + 1e-3);
    const key = act.matches ? act.label : null;
    for (let n = Math.floor(from); n < Math.min(to, columns.length); n++) {
      columns[n].set(key, (columns[n].get(key) ?? 0) + Math.min(to, n + 1) - Math.max(from, n));
    }
  }
  columns.forEach((shares, n) => {
    const rest = shares.get(null) ?? 0;
    shares.delete(null);
    const matched = [...shares.values()].reduce((a, b) => a + b, 0);
    drawingContext.fillStyle = "#8884";
    drawingContext.fillRect(n * step, height, step, -height * Math.min(rest + matched, 1));
    // A short match in a long meeting would be too thin to see.
    const heightScale = height * Math.min(Math.max(matched, filtered ? 0.4 : 0.08), 1) / matched;
    let y = height;
    for (const [label, share] of [...shares].sort((a, b) => a[0] - b[0])) {
      drawingContext.fillStyle = colors.get(label);
      drawingContext.fillRect(n * step, y, step, -share * heightScale);
      y -= share * heightScale;
    }
  });
}

const distance = (act, time) => Math.max(act.start - time, time - act.end, 0);
const findNearest = (candidates, time) => candidates.reduce(
  (best, act) => (distance(act, time) < distance(best, time) ? act : best), candidates[0]);

function findActAtPointer(timelineRow, event) {
  const { left, width } = timelineRow.element.getBoundingClientRect();
  const time = duration * (event.clientX - left) / width, toleranceS = duration * 3 * COLUMN_PX / width;
  const match = findNearest(timelineRow.acts.filter(act => act.matches), time);
  return match && distance(match, time) <= toleranceS ? match : findNearest(timelineRow.acts, time);
}

function previewAct(timelineRow, act) {
  const [when, who] = [...act.row.children].map(child => child.textContent);
  const description = `${when} ${who}: ${act.text}`;
  timelineRow.previewedAct = act;
  timelineRow.element.style.setProperty("--at", `${100 * act.start / duration}%`);
  timelineRow.element.setAttribute("aria-valuenow", act.start);
  timelineRow.element.setAttribute("aria-valuetext", description);
  getElement("preview").textContent = description;
}

function findActForKey(timelineRow, key) {
  const matching = timelineRow.acts.filter(act => act.matches), candidates = matching.length ? matching : timelineRow.acts;
  const at = timelineRow.previewedAct.start, pageStepS = duration / 20;
  const after = time => candidates.find(act => act.start > time) ?? candidates.at(-1);
  const before = time => candidates.findLast(act => act.start < time) ?? candidates[0];
  return {
    ArrowRight: after(at), ArrowUp: after(at), PageDown: after(at + pageStepS), End: candidates.at(-1),
    ArrowLeft: before(at), ArrowDown: before(at), PageUp: before(at - pageStepS), Home: candidates[0],
  }[key];
}

for (const timelineRow of timelineRows) {
  const { element } = timelineRow;
  element.onfocus = () => previewAct(timelineRow, timelineRow.previewedAct ?? timelineRow.acts.find(act => act.matches) ?? timelineRow.acts[0]);
  element.onpointermove = event => previewAct(timelineRow, findActAtPointer(timelineRow, event));
  element.onclick = event => jumpTo(findActAtPointer(timelineRow, event));
  element.onkeydown = event => {
    const act = findActForKey(timelineRow, event.key);
    if (event.altKey || event.metaKey || !(act || ["Enter", " "].includes(event.key))) return;
    event.preventDefault();
    if (act) return previewAct(timelineRow, act);
    jumpTo(timelineRow.previewedAct);
    current.row.querySelector("a").focus({ preventScroll: true });
  };
  new ResizeObserver(() => drawRow(timelineRow)).observe(element);
}
document.addEventListener("filtered", () => timelineRows.forEach(drawRow));
document.addEventListener("moved", () => {
  for (const timelineRow of timelineRows) {
    const isCurrent = timelineRow.element.dataset.speaker === current?.speaker;
    timelineRow.element.classList.toggle("current", isCurrent);
    if (isCurrent) previewAct(timelineRow, current);
  }
});
