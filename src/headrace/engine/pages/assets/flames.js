// The flame graph. Frames come depth first, so each one's callees follow it.

function flames(root) {
  const ROW = 20;
  const frames = data.frames.map(([depth, start, width, word]) => ({ depth, start, width, name: data.words[word] }));
  const total = frames[0].width;
  const share = (seconds) => `${short(seconds)} s, ${percent(seconds / total)} of all`;
  const holds = (outer, inner) => {
    const middle = inner.start + inner.width / 2;
    return outer.depth <= inner.depth && outer.start <= middle && middle < outer.start + outer.width;
  };
  let focus = frames[0];

  function colour(name) {
    let hash = 0;
    for (const letter of name) hash = (hash * 31 + letter.codePointAt(0)) % 9973;
    return `hsl(${14 + (hash % 34)} 88% ${69 + (hash % 11)}%)`;
  }

  function redraw() {
    const wanted = byId("search").value.toLowerCase();
    const least = focus.width / Math.max(1, root.clientWidth);
    let [deepest, found, counted] = [0, 0, null];
    root.replaceChildren();
    for (const frame of frames) {
      const matches = wanted && frame.depth && frame.name.toLowerCase().includes(wanted);
      if (matches && !(counted && holds(counted, frame))) [found, counted] = [found + frame.width, frame];
      const caller = frame !== focus && holds(frame, focus);
      if (!caller && !(holds(focus, frame) && frame.width >= least)) continue;
      const box = add(root, "div", matches ? "match" : caller ? "caller" : "", frame.width > 24 * least ? frame.name : "");
      box.style.top = `${frame.depth * ROW}px`;
      box.style.left = caller ? "0" : `${(100 * (frame.start - focus.start)) / focus.width}%`;
      box.style.width = caller ? "100%" : `${(100 * frame.width) / focus.width}%`;
      box.style.background = colour(frame.name);
      box.addEventListener("pointermove", (event) => showTip(event, [frame.name, share(frame.width)]));
      box.addEventListener("click", () => zoom(frame));
      deepest = Math.max(deepest, frame.depth);
    }
    root.style.height = `${(deepest + 1) * ROW}px`;
    byId("found").textContent = wanted ? share(found) : "";
    byId("all-frames").disabled = focus === frames[0];
  }

  function zoom(frame) {
    focus = frame;
    redraw();
  }

  root.addEventListener("pointerleave", hideTip);
  byId("search").addEventListener("input", redraw);
  byId("all-frames").addEventListener("click", () => zoom(frames[0]));
  addEventListener("resize", redraw);
  redraw();
}

if (byId("flames") && data.frames.length) flames(byId("flames"));
