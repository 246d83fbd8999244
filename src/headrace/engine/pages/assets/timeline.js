// Phases, lanes and plots, each on a canvas of its own, over one axis of time.

function timeline(root) {
  const STATES = ["busy", "moving", "startup", "queued", "gil", "lock", "storage", "waiting", "starved", "blocked", "idle"];
  const SPARE = ["#e07b39", "#7aa93c", "#d66a8c", "#5f6caf", "#a8a032", "#4f8f8f"];
  const LINES = ["#3579d6", "#e07b39", "#2b9d6f", "#b5479b", "#8458d0", "#24a9c0", "#9b7653", "#d9483b"];
  const lanes = data.groups.flatMap((group) => group.lanes);
  const rank = (state) => (STATES.includes(data.words[state]) ? STATES.indexOf(data.words[state]) : 6.5);
  const states = [...new Set(lanes.flatMap((lane) => lane.spans.flatMap((span) => span[3].map(([state]) => state))))];
  states.sort((a, b) => rank(a) - rank(b));
  const rows = [];
  const colours = new Map();
  let [from, to] = [0, data.seconds];

  const timeText = (time) => formatTime(time, (to - from) / 500);
  const timeAt = (event) => {
    const box = rows[0].canvas.getBoundingClientRect();
    return from + (to - from) * Math.min(1, Math.max(0, (event.clientX - box.left) / box.width));
  };

  function addRow(kind, name, height, draw, describe) {
    const row = add(root, "div", `row ${kind}`);
    const label = add(row, "div");
    add(label, kind === "plot" ? "b" : "span", "", name).title = name;
    const canvas = add(row, "canvas");
    canvas.style.height = `${height}px`;
    canvas.setAttribute("role", "img");
    canvas.setAttribute("aria-label", name || "Time");
    canvas.addEventListener("pointermove", (event) => showTip(event, describe(timeAt(event))));
    canvas.addEventListener("pointerleave", hideTip);
    rows.push({ canvas, height, draw });
    return label;
  }

  function addKey(parent, name, colour) {
    const key = add(parent, "span", "key", name);
    key.title = name;
    key.style.setProperty("--key", colour);
  }

  function ticks(width) {
    const least = (to - from) / Math.max(2, width / 90);
    const step = (least > 10 && [15, 30, 60, 120, 300, 600, 900, 1800].find((each) => each >= least)) ||
      (least > 10 ? 3600 * roundUp(Math.max(1, least / 3600)) : roundUp(least));
    const times = [];
    for (let index = Math.ceil(from / step); index * step <= to; index++) times.push(index * step);
    return [times, step];
  }

  function drawAxis(pen, x, width, height) {
    const [times, step] = ticks(width);
    pen.fillStyle = themed("faint");
    for (const time of times) {
      const text = formatTime(time, step);
      pen.fillRect(Math.min(Math.round(x(time)), width - 1), 4, 1, height - 4);
      if (x(time) + pen.measureText(text).width + 4 < width) pen.fillText(text, x(time) + 4, height - 5);
    }
  }

  function drawPhases(pen, x, width, height) {
    for (const [start, stop, cause] of data.phases) {
      const [left, right] = [Math.max(0, x(start)), Math.min(width, x(stop))];
      pen.fillStyle = themed("line");
      if (right > left) pen.fillRect(left, 0, Math.max(1, right - left - 2), height);
      pen.fillStyle = themed("ink");
      if (pen.measureText(cause).width + 10 < right - left) pen.fillText(cause, left + 5, height - 6);
    }
  }

  // Each column of pixels stacks the states by their share of it, so no span is too short to count.
  function drawLane(lane, pen, x, width, height) {
    const shares = new Map(states.map((state) => [state, null]));
    for (const [start, stop, , mix] of lane.spans) {
      const [left, right] = [Math.max(0, x(start)), Math.min(width, x(stop))];
      for (const [state, share] of right > left ? mix : []) {
        if (!shares.get(state)) shares.set(state, new Float32Array(width));
        const columns = shares.get(state);
        for (let column = Math.floor(left); column < right; column++) {
          columns[column] += share * (Math.min(right, column + 1) - Math.max(left, column));
        }
      }
    }
    const filled = new Float32Array(width);
    const level = (share) => Math.round(height * (1 - Math.min(1, share)));
    for (const [state, columns] of shares) {
      pen.fillStyle = colours.get(state);
      columns?.forEach((share, column) => {
        const bottom = level(filled[column]);
        const top = level((filled[column] += share));
        if (bottom > top) pen.fillRect(column, top, 1, bottom - top);
      });
    }
  }

  function describeLane(lane, time) {
    const span = lane.spans.find(([start, stop]) => start <= time && time <= stop);
    if (!span) return [];
    const [start, stop, detail, mix] = span;
    const parts = mix.map(([state, share]) => data.words[state] + (share < 1 ? ` ${percent(share)}` : ""));
    return [lane.name, `${timeText(start)} to ${timeText(stop)}: ${parts.join(", ")}`, data.words[detail]];
  }

  function drawPlot(plot, pen, x, width, height) {
    const most = plot.series.reduce((all, each) => each.points.reduce((a, [, b]) => Math.max(a, b), all), 0);
    const limit = Math.max(0, ...plot.series.map((each) => each.limit ?? 0));
    // A limit far above the values would flatten them, so it is then only named.
    const limited = limit > 0 && (limit <= 4 * most || plot.unit === "cpus" || plot.unit === "share");
    const top = limited && limit * 1.1 >= most ? limit : roundUp(most || 1);
    const y = (value) => height - 1 - ((height - 17) * value) / top;
    pen.fillStyle = themed("line");
    for (const time of ticks(width)[0]) pen.fillRect(Math.min(Math.round(x(time)), width - 1), y(top), 1, height);
    for (const value of [0, top / 2, top]) pen.fillRect(0, Math.round(y(value)), width, 1);
    plot.series.forEach(({ points }, index) => {
      const path = new Path2D();
      const inside = (time) => Math.min(width + 2, Math.max(-2, x(time)));
      points.forEach(([time, value], at) => {
        path.lineTo(inside(time), y(value));
        path.lineTo(inside(points[at + 1]?.[0] ?? data.seconds), y(value));
      });
      pen.strokeStyle = pen.fillStyle = LINES[index % LINES.length];
      pen.lineWidth = 1.5;
      pen.stroke(path);
      path.lineTo(inside(data.seconds), y(0));
      path.lineTo(inside(points[0][0]), y(0));
      pen.globalAlpha = 0.18 / plot.series.length;
      pen.fill(path);
      pen.globalAlpha = 1;
    });
    pen.fillStyle = themed("faint");
    for (let dash = 0; limited && dash < width; dash += 9) pen.fillRect(dash, Math.round(y(limit)), 5, 1);
    const scale = formatValue(top, plot.unit);
    const named = limit === top ? `${scale}, the limit` : `${scale} (the limit is ${formatValue(limit, plot.unit)})`;
    pen.fillText(limit ? named : scale, 0, 11);
  }

  function describePlot(plot, time) {
    const values = plot.series.map(({ name, points }) => {
      const point = points.findLast(([start]) => start <= time);
      return point && `${name}: ${formatValue(point[1], plot.unit)}`;
    });
    return [`${plot.name} at ${timeText(time)}`, ...values];
  }

  function redraw() {
    byId("legend").replaceChildren();
    let spare = 0;
    for (const state of states) {
      const word = data.words[state];
      colours.set(state, STATES.includes(word) ? themed(word) : SPARE[spare++ % SPARE.length]);
      addKey(byId("legend"), word, colours.get(state));
    }
    const width = Math.max(1, rows[0].canvas.clientWidth);
    const [ratio, font] = [Math.ceil(devicePixelRatio), `12px ${getComputedStyle(root).fontFamily}`];
    for (const { canvas, height, draw } of rows) {
      [canvas.width, canvas.height] = [width * ratio, height * ratio];
      const pen = canvas.getContext("2d");
      pen.scale(ratio, ratio);
      pen.font = font;
      draw(pen, (time) => (width * (time - from)) / (to - from), width, height);
    }
    byId("whole-run").disabled = from === 0 && to === data.seconds;
  }

  function zoom(start, stop) {
    if (stop - start >= 1e-6) [from, to] = [start, stop];
    redraw();
  }

  function select(down) {
    if (down.button || down.target.tagName !== "CANVAS") return;
    const [box, origin] = [down.target.getBoundingClientRect(), root.getBoundingClientRect().left];
    const [selection, dragging] = [add(root, "div"), new AbortController()];
    const follow = (kind, listener) => addEventListener(kind, listener, { signal: dragging.signal });
    const end = () => (selection.remove(), dragging.abort());
    selection.id = "selection";
    selection.style.left = `${down.clientX - origin}px`;
    follow("pointermove", (event) => {
      const now = Math.min(box.right, Math.max(box.left, event.clientX));
      selection.style.left = `${Math.min(now, down.clientX) - origin}px`;
      selection.style.width = `${Math.abs(now - down.clientX)}px`;
    });
    follow("pointercancel", end);
    follow("pointerup", (up) => {
      end();
      if (Math.abs(up.clientX - down.clientX) > 4) zoom(...[timeAt(down), timeAt(up)].sort((a, b) => a - b));
    });
  }

  addRow("axis", "", 20, drawAxis, (time) => [timeText(time)]);
  if (data.phases.length > 1) {
    const describe = (time) => data.phases.filter(([start, stop]) => start <= time && time < stop).map((each) => each[2]);
    addRow("lane", "Phase", 20, drawPhases, describe);
  }
  for (const plot of data.plots) {
    const label = addRow("plot", plot.name, 84, drawPlot.bind(null, plot), describePlot.bind(null, plot));
    plot.series.forEach((each, index) => addKey(label, each.name, LINES[index % LINES.length]));
  }
  const laneHeight = lanes.length > 40 ? 14 : lanes.length > 12 ? 20 : 30;
  for (const group of data.groups) {
    const heading = add(root, "div", "group", group.name);
    if (group === data.groups[0]) heading.before(byId("legend"));
    for (const lane of group.lanes) {
      addRow("lane", lane.name, laneHeight, drawLane.bind(null, lane), describeLane.bind(null, lane));
    }
  }
  root.addEventListener("pointerdown", select);
  root.addEventListener("dblclick", () => zoom(0, data.seconds));
  byId("whole-run").addEventListener("click", () => zoom(0, data.seconds));
  addEventListener("resize", redraw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  redraw();
}

if (byId("timeline")) timeline(byId("timeline"));
