// Audio player for an embedded mix, or for a recording's files, one segment at a time.
const LEAD_S = 0.15;
const tracks = all("audio");
const getStartTime = track => +track.dataset.start;
let playing = [], selectedAct = null, isFollowing = true;

function loadEmbeddedAudio() {
  const included = getElement("sound");
  if (!included) return;
  const text = atob(included.textContent), bytes = new Uint8Array(text.length);
  for (let n = 0; n < text.length; n++) bytes[n] = text.charCodeAt(n);
  tracks[0].src = URL.createObjectURL(new Blob([bytes], { type: "audio/webm" }));
  included.remove();
}

function play(time) {
  loadEmbeddedAudio();
  const start = Math.max(...tracks.map(getStartTime).filter(start => start <= time), getStartTime(tracks[0]));
  pause();
  playing = tracks.filter(track => getStartTime(track) === start);
  for (const track of playing) {
    track.currentTime = Math.max(time - start, 0);
    track.play().catch(() => {});  // pause() rejects the promise; `onerror` reports other failures.
  }
  setFollowing(true);
}

function pause() {
  for (const track of playing) track.pause();
}

function setFollowing(isEnabled) {
  isFollowing = isEnabled;
  getElement("follow").hidden = isEnabled || !isPlaying();
}

const isPlaying = () => playing.length > 0 && !playing[0].paused;

function formatTime(seconds) {
  const pad = n => String(Math.floor(n)).padStart(2, "0"), hours = Math.floor(seconds / 3600);
  return `${hours ? hours + ":" : ""}${pad(seconds / 60 % 60)}:${pad(seconds % 60)}`;
}

function showPosition(time) {
  getElement("seek").value = time;
  getElement("seek").setAttribute("aria-valuetext", getElement("position").textContent = formatTime(time));
}

// An act stays current until it ends, so that a backchannel does not replace it.
function findActAtTime(time) {
  if (selectedAct && selectedAct.start - 2 * LEAD_S <= time && time <= selectedAct.end) return selectedAct;
  const startedActs = acts.filter(act => act.start <= time);
  return selectedAct = startedActs.find(act => time <= act.end) ?? startedActs.at(-1);
}

function onProgress() {
  if (!isPlaying()) return;
  const time = getStartTime(playing[0]) + playing[0].currentTime, act = findActAtTime(time);
  if (!getElement("seek").matches(":active")) showPosition(time);
  if (!act || act === current) return;
  setCurrent(act);
  const { top, bottom } = act.row.getBoundingClientRect();
  const isInView = top >= bar.offsetHeight && bottom <= 0.75 * innerHeight;
  if (isFollowing && !act.row.hidden && !isInView) scrollToAct(act);
}

function onFailure() {
  pause();
  tracks.length = 0;
  document.body.classList.remove("audible");
  getElement("player").textContent = getElement("player").dataset.failure;
}

for (const track of tracks) {
  track.ontimeupdate = () => { if (track === playing[0]) onProgress(); };
  track.onplay = track.onpause = () => {
    if (!tracks.length) return;
    getElement("play").textContent = isPlaying() ? "Pause" : "Play";
    setFollowing(isFollowing);
  };
  track.onended = () => {
    const next = tracks.find(other => getStartTime(other) > getStartTime(track));
    if (track === playing[0]) next ? play(getStartTime(next)) : showPosition(0);
  };
  track.onerror = () => { if (tracks.length) onFailure(); };
}

if (tracks.length) {
  getElement("player").hidden = false;
  getElement("player").dataset.failure = getElement("sound")
    ? "This browser cannot play the sound."
    : "The sound is not in this page, and its recording was not found.";
  document.body.classList.add("audible");
  const playAct = act => play(Math.max((selectedAct = act).start - LEAD_S, 0));
  document.addEventListener("actselected", ({ detail: act }) => { if (tracks.length) playAct(act); });
  getElement("play").onclick = () => {
    if (isPlaying()) pause();
    else if (current && current !== selectedAct) playAct(current);
    else if (playing.length && !playing[0].ended) play(getStartTime(playing[0]) + playing[0].currentTime);
    else play(+getElement("seek").value);
  };
  getElement("seek").oninput = () => showPosition(+getElement("seek").value);
  getElement("seek").onchange = () => play(+getElement("seek").value);
  getElement("follow").onclick = () => {
    setFollowing(true);
    if (current) jumpTo(current);
  };
  // Any user navigation disables automatic scrolling.
  const stopFollowing = event => { if (tracks.length && !event.target.closest?.("#player")) setFollowing(false); };
  for (const type of ["wheel", "touchmove", "keydown", "pointerdown", "popstate"]) {
    addEventListener(type, stopFollowing, { passive: true, capture: true });
  }
}
