// What the charts share. Users' text reaches the page only through `textContent` and the canvas.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function add(parent, tag, className = "", text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  element.textContent = text;
  return element;
}

function showTip(event, lines) {
  const tip = byId("tip");
  tip.textContent = lines.filter(Boolean).map((line) => (line.length > 400 ? `${line.slice(0, 400)}…` : line)).join("\n");
  tip.hidden = !tip.textContent;
  tip.style.left = "0"; // So that its width does not depend on where it last stood.
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  const below = event.clientY + 18;
  tip.style.top = `${below + tip.offsetHeight > innerHeight ? event.clientY - tip.offsetHeight - 8 : below}px`;
}

function hideTip() {
  byId("tip").hidden = true;
}

const short = (value) => String(Number(value.toPrecision(3)));
const percent = (share) => `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`;

// `step` is the smallest difference that must show.
function formatTime(seconds, step) {
  const digits = Math.min(6, Math.max(0, -Math.floor(Math.log10(step) + 1e-9)));
  const rounded = Number(seconds.toFixed(digits));
  if (data.seconds < 120) return `${rounded.toFixed(digits)} s`;
  const rest = (rounded % 60).toFixed(digits).padStart(digits ? digits + 3 : 2, "0");
  const minutes = Math.floor(rounded / 60);
  if (data.seconds < 3600) return `${minutes}:${rest}`;
  return `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}:${rest}`;
}

function formatValue(value, unit) {
  if (unit === "share") return value ? percent(value) : "0%";
  if (unit === "cpus") return `${short(value)} ${value === 1 ? "CPU" : "CPUs"}`;
  if (unit === "count") return value.toLocaleString("en");
  const power = Math.min(4, Math.floor(Math.log10(Math.max(value * 1.0005, 1)) / 3));
  return `${short(value / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}${unit === "bytes/s" ? "/s" : ""}`;
}

// The first of 1, 2 and 5 times a power of ten that is at least `value`.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((each) => each * power >= value * (1 - 1e-9));
}
