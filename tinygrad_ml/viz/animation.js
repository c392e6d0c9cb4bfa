// Plays the frames of a training animation. An element of frame n has an id "frame-n-...".
"use strict";

const FRAME_MILLISECONDS = 250;
const captions = JSON.parse(document.getElementById("captions").textContent);
const lastFrame = captions.length - 1;
const [playButton, slider, counter] = ["play", "slider", "counter"].map((id) =>
  document.getElementById(id),
);
const frameElements = document.querySelectorAll('[id^="frame-"]');
let timer = null;

function showFrame(index) {
  slider.value = index; // the slider clamps it
  const frame = slider.valueAsNumber;
  for (const element of frameElements) {
    element.style.display = element.id.startsWith(`frame-${frame}-`) ? "" : "none";
  }
  counter.textContent = captions[frame];
  slider.setAttribute("aria-valuetext", captions[frame]);
}

function pause() {
  clearInterval(timer);
  timer = null;
  playButton.textContent = "Play";
}

function togglePlayback() {
  if (timer !== null) return pause();
  if (slider.valueAsNumber === lastFrame) showFrame(0);
  playButton.textContent = "Pause";
  timer = setInterval(() => {
    showFrame(slider.valueAsNumber + 1);
    if (slider.valueAsNumber === lastFrame) pause();
  }, FRAME_MILLISECONDS);
}

function seek(index) {
  pause();
  showFrame(index);
}

const KEY_ACTIONS = {
  " ": togglePlayback,
  ArrowLeft: () => seek(slider.valueAsNumber - 1),
  ArrowRight: () => seek(slider.valueAsNumber + 1),
  Home: () => seek(0),
  End: () => seek(lastFrame),
};

document.addEventListener("keydown", (event) => {
  const action = KEY_ACTIONS[event.key];
  if (!action || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === " " && event.target === playButton) return; // the button clicks itself
  event.preventDefault();
  action();
});
playButton.addEventListener("click", togglePlayback);
slider.addEventListener("input", () => seek(slider.valueAsNumber));
slider.max = lastFrame;
showFrame(0);
