// Transcript list: filters, search, navigation and browser history.
const getElement = id => document.getElementById(id);
const all = selector => [...document.querySelectorAll(selector)];
const [bar, search, context] = ["bar", "search", "context"].map(getElement);
const boxes = all("#filters input");
const labelBoxes = boxes.filter(box => box.name === "label");

// Preserves length, so that match offsets apply to the original text.
const foldText = text => text.replace(/[\u2018\u2019\u02bc]/g, "'").replace(/[\u201c\u201d]/g, '"')
  .replace(/[\u00c0-\u024f\u1e00-\u1eff]/g, letter => letter.normalize("NFD")[0]);

const acts = all(".act").map(row => {
  const { start, end, speaker, label } = row.dataset, words = row.querySelector("p");
  const text = words.textContent;
  return { row, words, text, folded: foldText(text), start: +start, end: +end, speaker, label, matches: true, marked: null };
});
const actsById = new Map(acts.map(act => [act.row.id, act]));
const parts = new Map(all("#list ol").map(part => [part, []]));
for (const act of acts) parts.get(act.row.parentNode).push(act);
let pattern = null, current = null, isTyping = false;

// Strips punctuation from the query's words, unless the query has nothing else.
function splitQuery(query) {
  const words = query.split(/\s+|(?<=\p{L})[-\u2010-\u2014](?=\p{L})/u).filter(Boolean);
  const bare = words.map(word => word.replace(/^["(]+|[-\u2010-\u2014"),;:.?!]+$/g, "")).filter(Boolean);
  return bare.length ? bare : words;
}

function compilePattern(query) {
  const words = splitQuery(foldText(query.normalize())).map(word => {
    if (/^(\p{L}[._])+\p{L}?$/u.test(word)) word = word.replace(/[._]/g, "");
    const literal = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    if (!/^[a-z]{2,5}$/i.test(word)) return literal;
    return `(?:${literal}|\\b(?<!')${[...word].join("[ ._]+")}\\b)`;  // "TV" finds "t. v." too.
  });
  return words.length ? new RegExp(words.join("[^\\p{L}\\p{N}]+"), "giu") : null;
}

function highlight(act) {
  const expectedPattern = act.matches ? pattern : null;
  if (act.marked === expectedPattern) return;
  const nodes = [];
  let done = 0;
  for (const match of expectedPattern ? act.folded.matchAll(expectedPattern) : []) {
    const mark = document.createElement("mark");
    nodes.push(act.text.slice(done, match.index), mark);
    done = match.index + match[0].length;
    mark.textContent = act.text.slice(match.index, done);
  }
  act.words.replaceChildren(...nodes, act.text.slice(done));
  act.marked = expectedPattern;
}

// Of thousands of matches, most are highlighted only near the viewport.
const MAX_EAGER_HIGHLIGHTS = 200;
const viewportObserver = new IntersectionObserver(entries => {
  for (const entry of entries) if (entry.isIntersecting) parts.get(entry.target).forEach(highlight);
}, { rootMargin: "100%" });

const isFiltered = () => pattern !== null || boxes.some(box => !box.checked);
const isNarrowed = () => isFiltered() && !context.checked;
const isQuestionFilterActive = () => labelBoxes.every(box => box.checked === "question" in box.dataset);

function filter() {
  const checkedKeys = new Set(boxes.filter(box => box.checked).map(box => box.name + box.value));
  pattern = compilePattern(search.value);
  context.checked &&= isFiltered();
  const narrowed = isNarrowed();
  let count = 0;
  for (const [part, members] of parts) {
    for (const act of members) {
      act.matches = checkedKeys.has("speaker" + act.speaker) && checkedKeys.has("label" + act.label)
        && (!pattern || act.folded.search(pattern) >= 0);
      count += act.matches;
      if (act.row.hidden !== (narrowed && !act.matches)) act.row.hidden = !act.row.hidden;
      if (act.matches ? count <= MAX_EAGER_HIGHLIGHTS : act.marked) highlight(act);
    }
    const shown = members.filter(act => !act.row.hidden).length;
    part.hidden = narrowed && !shown;
    part.style.setProperty("--rows", shown);
    viewportObserver.unobserve(part);
    viewportObserver.observe(part);
  }
  document.body.classList.toggle("narrowed", narrowed);
  getElement("count").value = (isFiltered() ? `${count} of ${acts.length}` : `${count} acts`);
  getElement("nothing").hidden = count > 0 || !narrowed;
  for (const id of ["steps", "context-box", "clear"]) getElement(id).hidden = !isFiltered();
  getElement("questions").setAttribute("aria-pressed", isQuestionFilterActive());
  getElement("more").classList.toggle("on", boxes.some(box => !box.checked));
  document.dispatchEvent(new Event("filtered"));
}

function setCurrent(act) {
  current?.row.classList.remove("current");
  current = act ?? null;
  current?.row.classList.add("current");
  document.dispatchEvent(new Event("moved"));
}

// Block heights are estimates until layout, so the scroll repeats for a few frames.
let latestScrollId = 0;
function repeatScroll(scroll) {
  const scrollId = ++latestScrollId;
  const again = left => {
    if (scrollId !== latestScrollId) return;
    scroll();
    if (left) requestAnimationFrame(() => again(left - 1));
  };
  again(3);
}

function scrollToAct(act) {
  repeatScroll(() => {
    const availableHeight = innerHeight - bar.offsetHeight - getElement("player").offsetHeight;
    act.row.scrollIntoView({ block: act.row.offsetHeight < availableHeight ? "center" : "start" });
  });
}

function captureState(anchor) {
  anchor ??= document.elementFromPoint(innerWidth / 2, innerHeight / 2)?.closest(".act") ?? getElement("transcript");
  return {
    query: search.value,
    checkedStates: boxes.map(box => box.checked),
    context: context.checked,
    current: current?.row.id,
    anchor: anchor.id,
    top: anchor.getBoundingClientRect().top,
  };
}

function setControls(state) {
  search.value = state?.query ?? "";
  boxes.forEach((box, n) => { box.checked = state?.checkedStates[n] ?? true; });
  context.checked = state?.context ?? false;
}

// `shown` is the rendered state, which lags a control that has just changed.
let shown = null;
function navigate(change, { hash = "", from, replaces = false } = {}) {
  const { anchor, top } = captureState(from);
  if (!replaces) history.replaceState({ ...shown, current: current?.row.id, anchor, top }, "");
  change();
  shown = captureState(hash ? current.row : null);
  history[replaces ? "replaceState" : "pushState"](shown, "", location.href.split("#")[0] + hash);
  isTyping = false;
}

function restore() {
  const state = history.state, linked = actsById.get(location.hash.slice(1));
  // A link or a typed address makes an entry without a state, and leaves the controls alone.
  if (state || !location.hash) setControls(state);
  if (!state && linked && !linked.matches) context.checked = true;
  filter();
  setCurrent(state ? actsById.get(state.current) : linked);
  shown = captureState();
  isTyping = false;
  if (state) repeatScroll(() => scrollBy(0, getElement(state.anchor).getBoundingClientRect().top - state.top));
  else if (linked) scrollToAct(linked);
  history.replaceState(state ?? shown, "");
}

function jumpTo(act, { from, inContext = false } = {}) {
  navigate(() => {
    if (act.row.hidden || (inContext && isNarrowed())) {
      context.checked = true;
      filter();
    }
    setCurrent(act);
    scrollToAct(act);
  }, { hash: "#" + act.row.id, from });
}

function updateFilters(change = () => {}, replaces = false) {
  navigate(() => {
    change();
    filter();
    const listTop = () => getElement("list").getBoundingClientRect().top - bar.offsetHeight;
    if (current && !isNarrowed()) scrollToAct(current);
    else if (listTop() < 0 || listTop() > innerHeight / 2) repeatScroll(() => scrollBy(0, listTop()));
  }, { replaces });
}

function step(direction) {
  const order = direction > 0 ? acts : [...acts].reverse(), at = order.indexOf(current);
  const found = order.find((act, n) => n > at && act.matches) ?? order.find(act => act.matches);
  if (found) jumpTo(found, { inContext: true });
}

function showFilters(isOpen) {
  getElement("filters").hidden = !isOpen;
  getElement("more").setAttribute("aria-expanded", isOpen);
}

bar.addEventListener("input", ({ target }) => {
  updateFilters(() => { context.checked &&= target === context; }, isTyping && target === search);
  isTyping = target === search;
});
bar.addEventListener("submit", event => { event.preventDefault(); step(1); });
bar.addEventListener("keydown", ({ key }) => { if (key === "Escape") showFilters(false); });
getElement("more").onclick = () => showFilters(getElement("filters").hidden);
getElement("previous").onclick = () => step(-1);
getElement("next").onclick = () => step(1);
getElement("clear").onclick = () => updateFilters(() => setControls(null));
getElement("questions").hidden = !labelBoxes.some(box => "question" in box.dataset);
getElement("questions").onclick = () => updateFilters(() => {
  const everything = isQuestionFilterActive();
  for (const box of labelBoxes) box.checked = everything || "question" in box.dataset;
  context.checked = false;
});

document.addEventListener("click", event => {
  const { target } = event, link = target.closest("a"), row = target.closest(".act");
  if (!target.closest("#bar")) showFilters(false);
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (link?.hash === "#transcript") {
    event.preventDefault();
    navigate(() => getElement("transcript").scrollIntoView());
    return;
  }
  const act = actsById.get(link ? link.hash.slice(1) : row?.id);
  if (!act || (!link && !getSelection().isCollapsed)) return;
  event.preventDefault();
  if (act.row !== row || isNarrowed()) {
    jumpTo(act, { from: row, inContext: true });
    if (link) act.row.querySelector("a").focus({ preventScroll: true });
  } else {
    setCurrent(act);
    if (link) history.replaceState(shown = captureState(row), "", link.href);
  }
  if (act.row === row) document.dispatchEvent(new CustomEvent("actselected", { detail: act }));
});

const barResizeObserver = new ResizeObserver(() => {
  for (const id of ["bar", "player"]) {
    document.documentElement.style.setProperty("--" + id, getElement(id).offsetHeight + "px");
  }
});
barResizeObserver.observe(bar);
barResizeObserver.observe(getElement("player"));
history.scrollRestoration = "manual";
addEventListener("popstate", restore);
addEventListener("pagehide", () => history.replaceState(captureState(), ""));
addEventListener("DOMContentLoaded", restore);
