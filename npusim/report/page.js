// Draws the report's timeline from the data that chart.py describes. Text only ever enters the page as text nodes.

const STALLED = "#cfcfcf", INK = "#1c1f23", FONT = "11px system-ui, sans-serif";
const TENSOR_COLOURS = ["#77AADD", "#EE8866", "#44BB99", "#EEDD88", "#FFAABB", "#99DDFF", "#BBCC33", "#C3A6E0", "#AAAA00"];
const SPACES = ["l1", "l0a", "l0b", "bt", "fb", "l0c", "ub"];
const FADED = 0.18, LEAST_DRAG = 4, NEAR = 2;

const byId = id => document.getElementById(id);
const figure = value => value.toLocaleString("en-US", {maximumFractionDigits: 1});
const size = bytes => bytes < 1024 ? `${bytes} B` : `${figure(bytes / 1024)} KB`;

function element(name, className, ...children) {
  const made = Object.assign(document.createElement(name), {className});
  made.append(...children.filter(Boolean));
  return made;
}

let data, numbers, view, rows, from, to, chosen = null, drag = null, crowded = false;

// ---- Data

/** Spans in order of time that do not overlap, joined from several tracks, with their further columns. */
function unpack(parts, columns) {
  const count = parts.reduce((sum, [[, length]]) => sum + length, 0);
  const [start, end, ...more] = Array.from({length: columns}, () => new Float64Array(count));
  const tracks = [];
  let at = 0;
  for (const [[offset, length], track] of parts) {
    more.forEach((column, n) => column.set(numbers.subarray(offset + (n + 2) * length, offset + (n + 3) * length), at));
    for (let i = 0, now = 0; i < length; i++, at++) {
      start[at] = now += numbers[offset + i];
      end[at] = now += numbers[offset + length + i];
      tracks[at] = track;
    }
  }
  return {start, end, tracks, kind: more[0], slowed: more.slice(1)};
}

function firstAfter(times, time) {
  let low = 0, high = times.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (times[middle] > time) high = middle; else low = middle + 1;
  }
  return low;
}

const visible = spans => [firstAfter(spans.end, from), firstAfter(spans.start, to)];

/** The span under the pointer. One that is too thin to hit counts from nearby, where no other lies. */
function spanAt(spans, time, cyclesPerPixel) {
  const next = firstAfter(spans.end, time), near = NEAR * cyclesPerPixel;
  if (spans.start[next] <= time) return next;
  const distance = i => Math.max(spans.start[i] - time, time - spans.end[i]);
  const thin = [next - 1, next].filter(i => spans.end[i] - spans.start[i] < near && distance(i) < near);
  return thin.sort((a, b) => distance(a) - distance(b))[0] ?? -1;
}

/** The view's tracks by the place that they take in it: a step's n-th core of a kind shares rows with the others'. */
function slots() {
  const found = new Map(), ranks = new Map();
  for (const track of view.tracks.map(number => data.tracks[number])) {
    const among = `${track.step} ${track.kind}`, rank = ranks.get(among) ?? 0, key = `${track.kind} ${rank + 1}`;
    ranks.set(among, rank + 1);
    found.set(key, [...found.get(key) ?? [], track]);
  }
  return [...found.keys()].sort().map(key => {
    const tracks = found.get(key), {core, kind} = tracks[0];
    const byRank = found.has(`${kind} 2`) ? `${kind} ${String.fromCharCode(64 + Number(key.split(" ")[1]))}` : kind;
    return {tracks, name: tracks.every(track => track.core === core) ? core : byRank};
  });
}

// ---- Rows. Each has a `label`, a `height`, `draw(pen, x, width)`, and perhaps `overlays` and `describe(time, …)`.

function axisRow() {
  return {label: "cycles", height: 20, className: "axis", draw(pen, x, width) {
    const least = (to - from) * 90 / width, power = 10 ** Math.floor(Math.log10(least));
    const step = Math.max(1, [1, 2, 5, 10].find(n => n * power >= least) * power);
    for (let tick = Math.ceil(from / step) * step + 0; tick <= to; tick += step) {
      pen.fillRect(x(tick), 4, 1, 16);
      if (x(tick) + 4 + pen.measureText(figure(tick)).width < width) pen.fillText(figure(tick), x(tick) + 4, 11);
    }
  }};
}

function stepsRow() {
  const cores = step => view.tracks.map(n => data.tracks[n]).filter(t => t.step === step).map(t => t.core).join(", ");
  return {
    label: "step", height: 34,
    overlays: data.steps.map(({name, begin, end}, step) => (
      {start: begin, end, clamped: true, node: element("div", "step", element("b", "", name), element("small", "", cores(step)))})),
    draw() {},
    describe(time) {
      const number = data.steps.findIndex(step => time < step.end), step = data.steps[number];
      const cycles = step && `launch ${figure(step.work - step.begin)} cycles, then work ${figure(step.end - step.work)}`;
      return step && {tip: [element("b", "", step.name), cycles, cores(number)], click: () => zoomToStep(number)};
    },
  };
}

function phasesRow() {
  return {label: "", height: 15, draw(pen, x, width) {
    for (const {begin, work, end} of data.steps) {
      for (const [word, start, stop, colour] of [["launch", begin, work, "#efe5d0"], ["work", work, end, "#d5e6f3"]]) {
        bar(pen, x(start), x(stop), 0, 15, width, colour, word);
      }
    }
  }};
}

function bar(pen, left, right, top, height, width, colour, text, ink = INK) {
  [left, right] = [Math.max(left, -1), Math.min(right, width + 1)];
  if (right <= left) return;
  pen.fillStyle = colour;
  // On whole pixels, since blended edges would show a seam between neighbours.
  const [first, last] = [left, right].map(edge => Math.round(edge * devicePixelRatio));
  pen.fillRect(first / devicePixelRatio, top, Math.max(last - first, 1) / devicePixelRatio, height);
  if (text && height >= 10 && right - left > 20 && pen.measureText(text).width + 6 < right - left) {
    pen.fillStyle = ink;
    pen.fillText(text, left + 4, top + height / 2 + 0.5);
  }
}

function laneRow(slot, pipe) {
  const bars = unpack(slot.tracks.filter(t => t.lanes[pipe]).map(t => [t.lanes[pipe], t]), 3 + data.slowed.length);
  const height = 22, colour = data.pipes[pipe], ink = ["s", "mte2", "m", "v"].includes(pipe) ? "#fff" : INK;
  const marks = data.marks.flatMap(({words, severity, boxes}) => boxes
    .filter(box => box.pipe === pipe && slot.tracks.some(t => t.step === box.step && t.core === box.core))
    .map(box => ({...box, words, severity, node: element("div", `mark ${severity}`)})));

  function drawBars(pen, x, width, first, last) {
    const order = Array.from({length: last - first}, (_, n) => first + n), length = i => bars.end[i] - bars.start[i];
    for (const i of order.sort((a, b) => length(b) - length(a))) {  // the thinnest last, so that they show
      const kind = data.kinds[bars.kind[i]], left = x(bars.start[i]), right = x(bars.end[i]);
      pen.globalAlpha = (kind.faded ? FADED : 1) * (kind.busy ? 1 : Math.min(1, right - left));
      bar(pen, left, right, 0, height, width, kind.busy ? colour : STALLED, kind.name, kind.busy ? ink : INK);
      if (right - left > 4) {  // a notch, since a line across the bar would look like a gap
        pen.fillStyle = kind.busy ? "#fff" : "#666";
        pen.fillRect(Math.round(left), 0, 1, 4);
      }
    }
  }

  function drawShares(pen, x, width, first, last) {
    const layers = Array.from({length: 4}, () => new Float64Array(Math.ceil(width) + 1));
    for (let i = first; i < last; i++) {
      const kind = data.kinds[bars.kind[i]];
      cover(layers[2 * kind.faded + !kind.busy], x(bars.start[i]), x(bars.end[i]));
    }
    for (let column = 0; column < width; column++) {
      let top = height;
      layers.forEach((layer, number) => {
        const tall = layer[column] && Math.max(1, layer[column] * height);
        [pen.fillStyle, pen.globalAlpha] = [number % 2 ? STALLED : colour, number > 1 ? FADED : 1];
        pen.fillRect(column, top -= tall, 1, tall);
      });
    }
  }

  return {
    label: `${slot.name} ${pipe.toUpperCase()}`, height, className: "lane", overlays: marks,
    draw(pen, x, width) {
      const [first, last] = visible(bars), many = last - first > width / 2;
      crowded ||= many;
      (many ? drawShares : drawBars)(pen, x, width, first, last);
    },
    describe(time, cyclesPerPixel) {
      const i = spanAt(bars, time, cyclesPerPixel), kind = data.kinds[bars.kind[i]];
      const boxed = marks.filter(mark => mark.start <= time && time < Math.max(mark.end, mark.start + 7 * cyclesPerPixel));
      if (i < 0) return boxed.length ? {tip: boxed.map(faultBox)} : null;
      const [start, end] = [bars.start[i], bars.end[i]], track = bars.tracks[i];
      const when = kind.forEver ? `for ever, from ${figure(start)}` : `${figure(end - start)} cycles, ${figure(start)} to ${figure(end)}`;
      const tip = [
        ...marks.filter(mark => start < mark.end && mark.end <= end).map(faultBox),
        element("b", "", `${kind.busy ? "Busy" : "Stalled"} ${when}`),
        `${track.core} ${pipe.toUpperCase()}: ${kind.does}` + (data.steps.length > 1 ? `, in ${data.steps[track.step].name}` : ""),
        ...quoted(kind.lines),
        ...kind.awaited ? [element("b", "", `Waiting for ${kind.awaited.does}`), ...quoted(kind.awaited.lines)] : [],
        ...data.slowed.map((cause, n) => bars.slowed[n][i] && `${figure(bars.slowed[n][i])} of these cycles come from ${cause}`),
      ];
      return {tip, click: () => showSource(kind.lines[0]?.[0])};
    },
  };
}

const faultBox = mark => element("div", `fault ${mark.severity}`, mark.words);

/** A line and its nearest caller. */
function quoted(lines) {
  return lines.slice(0, 2).map(([anchor, label], depth) => element(
    "div", "", `${depth ? "called from" : "at"} ${label}`,
    element("code", "", byId(anchor)?.querySelector(".code").textContent.trim().slice(0, 160))));
}

function bufferRow(slot, space) {
  const tracks = slot.tracks.filter(track => track.buffers[space]), height = 96;
  const tensors = tracks.flatMap(track => track.buffers[space].tensors.map((tensor, number) => (
    {...tensor, track, spans: unpack([[tensor.lives, track]], 2), colour: TENSOR_COLOURS[number % TENSOR_COLOURS.length]})));
  const used = tensors.reduce((most, tensor) => Math.max(most, tensor.address + tensor.bytes), 1);
  const tall = Math.min(height, 16 * Math.max(2, ...tracks.map(track => track.buffers[space].tensors.length)));
  const band = tensor => [tensor.address / used * tall, Math.max(1, tensor.bytes / used * tall)];
  const bytes = tensor => `${figure(tensor.address)}–${figure(tensor.address + tensor.bytes - 1)}`;
  const name = `${slot.name} ${space.toUpperCase()}`;
  return {
    label: name, note: `0–${size(used)}`, height: tall, className: "buffer",
    legend: tracks.map(track => {
      const {size: whole, peak} = track.buffers[space], step = data.steps.length > 1 ? ` in ${data.steps[track.step].name}` : "";
      const keys = tensors.filter(tensor => tensor.track === track).map(tensor => {
        const swatch = element("i", "");
        swatch.style.background = tensor.colour;
        return element("span", "", swatch, element("b", "", tensor.name), ` ${bytes(tensor)}`);
      });
      const head = `${track.core} ${space.toUpperCase()}${step}: at most ${size(peak)} of ${size(whole)} live.`;
      return element("p", "", element("span", "", head), ...keys);
    }),
    draw(pen, x, width) {
      for (const tensor of tensors) {
        const {start, end} = tensor.spans, [first, last] = visible(tensor.spans), [top, thick] = band(tensor);
        const home = data.steps[tensor.track.step];
        pen.globalAlpha = FADED;
        bar(pen, x(home.work), x(home.end), top, thick, width, tensor.colour);
        pen.globalAlpha = 1;
        crowded ||= last - first > width / 2;
        if (last - first <= width / 2) {
          for (let i = first; i < last; i++) bar(pen, x(start[i]), x(end[i]), top, thick, width, tensor.colour, tensor.name);
          continue;
        }
        const shares = new Float64Array(Math.ceil(width) + 1);
        for (let i = first; i < last; i++) cover(shares, x(start[i]), x(end[i]));
        shares.forEach((share, column) => {
          pen.globalAlpha = Math.min(1, share);
          bar(pen, column, column + 1, top, thick, width, tensor.colour);
        });
      }
    },
    describe(time, cyclesPerPixel, y) {
      const here = tensors.filter(tensor => {
        const [top, thick] = band(tensor), home = data.steps[tensor.track.step];
        return home.work <= time && time < home.end && top <= y + 0.5 && y - 0.5 < top + thick;
      });
      const tip = here.slice(0, 8).flatMap(tensor => {
        const i = spanAt(tensor.spans, time, cyclesPerPixel), {start, end} = tensor.spans;
        const state = i < 0 ? "holds nothing that will be read" : `live from ${figure(start[i])} to ${figure(end[i])}`;
        return [element("b", "", `${tensor.name} ${tensor.type}`), `${name} bytes ${bytes(tensor)}, ${state}`];
      });
      return here.length ? {tip} : null;
    },
  };
}

/** Add a span to the share of each column of pixels that it covers. */
function cover(columns, left, right) {
  [left, right] = [Math.max(0, left), Math.min(columns.length, right)];
  for (let column = Math.floor(left); column < right; column++) {
    columns[column] += Math.min(right, column + 1) - Math.max(left, column);
  }
}

// ---- The view, and its range of time

function showView(number) {
  view = data.views[byId("view").selectedIndex = number];
  const ofSlots = (names, field, make) => slots().flatMap(slot => names
    .filter(name => slot.tracks.some(track => track[field][name]))
    .map((name, n) => ({...make(slot, name), first: !n})));
  const buffers = ofSlots(SPACES, "buffers", bufferRow);
  const head = [axisRow(), ...data.steps.length > 1 ? [stepsRow()] : [], ...data.steps.some(s => s.work > s.begin) ? [phasesRow()] : []];
  rows = [...head, ...ofSlots(Object.keys(data.pipes), "lanes", laneRow), ...buffers];
  byId("rows").replaceChildren(...rows.flatMap(row => {
    const label = element("div", "label", row.label, row.note && element("small", "", row.note));
    const guide = "Buffers, with the addresses running down. A tensor is solid from the start of a write to its last read.";
    const node = element("div", `row ${row.className ?? ""} ${row.first ? "first" : ""}`, label, plot(row));
    return row === buffers[0] ? [element("p", "remark", guide), node] : [node];
  }));
  const legend = element("details", "", element("summary", "", "Tensors and their bytes"), ...buffers.flatMap(row => row.legend));
  legend.open = data.steps.length === 1 && legend.querySelectorAll("span").length <= 100;
  byId("tensors").replaceChildren(...buffers.length ? [legend] : []);
}

function zoom(start, end) {
  const total = Math.max(1, data.cycles), length = Math.min(total, Math.max(1, end - start));
  from = Math.max(0, Math.min(start, total - length));
  to = from + length;
  [byId("from").value, byId("to").value] = [from, to].map(time => Math.round(time * 100) / 100);
  draw();
}

const zoomToWork = () => zoom(data.steps[view.tracks.length ? data.tracks[view.tracks[0]].step : 0].work, view.until);
const zoomToStep = number => zoom(data.steps[number].work, data.steps[number].end);

function draw() {
  crowded = false;
  for (const row of rows) {
    const {canvas} = row, width = canvas.getBoundingClientRect().width, x = time => (time - from) / (to - from) * width;
    [canvas.width, canvas.height] = [width, row.height].map(length => Math.round(length * devicePixelRatio));
    const pen = Object.assign(canvas.getContext("2d"), {font: FONT, textBaseline: "middle", fillStyle: INK});
    pen.scale(devicePixelRatio, devicePixelRatio);
    row.draw(pen, x, width);
    for (const {node, start, end, clamped} of row.overlays ?? []) {
      const left = Math.max(clamped ? 0 : -9, x(start));
      node.hidden = end < from || start > to;
      Object.assign(node.style, {left: `${left}px`, width: `${Math.max(0, Math.min(width + 9, x(end)) - left)}px`});
    }
  }
  byId("caveats").textContent = [
    crowded && "Where bars are too many to tell apart, a lane's height and a tensor's shade give the share of the time.",
    document.querySelector(".mark") && "A box is an instruction that a fault names, for as long as it is in flight.",
    view.until < data.cycles && `Only the first ${figure(Math.round(view.until))} of ${figure(data.cycles)} cycles are drawn.`,
  ].filter(Boolean).join(" ");
}

// ---- The pointer

function plot(row) {
  row.canvas = element("canvas", "");
  const node = element("div", "plot", row.canvas, ...(row.overlays ?? []).map(overlay => overlay.node));
  node.style.height = `${row.height}px`;
  const box = () => row.canvas.getBoundingClientRect(), perPixel = () => (to - from) / box().width;
  const timeAt = event => from + Math.max(0, Math.min(box().width, event.clientX - box().left)) * perPixel();
  const under = event => row.describe?.(timeAt(event), perPixel(), event.clientY - box().top);
  const endDrag = () => {
    drag?.brush.remove();
    drag = null;
  };
  node.onpointerdown = event => {
    if (event.button) return;
    drag = {x: event.clientX, time: timeAt(event), from, moves: event.shiftKey, brush: element("div", "brush")};
    node.append(drag.brush);
    node.setPointerCapture(event.pointerId);
  };
  node.onpointermove = event => {
    showTip(drag ? null : under(event)?.tip, event);
    if (drag?.moves) {
      const start = drag.from - (event.clientX - drag.x) * perPixel();
      zoom(start, start + to - from);
    } else if (drag) {
      const left = Math.min(drag.x, event.clientX) - box().left;
      Object.assign(drag.brush.style, {left: `${left}px`, width: `${Math.abs(event.clientX - drag.x)}px`});
    }
  };
  node.onpointerup = event => {
    const ended = drag;
    endDrag();
    if (ended && Math.abs(event.clientX - ended.x) < LEAST_DRAG) under(event)?.click?.();
    else if (ended && !ended.moves) zoom(...[ended.time, timeAt(event)].sort((a, b) => a - b));
  };
  node.onpointercancel = endDrag;
  node.onpointerleave = () => showTip(null);
  node.onwheel = event => {
    const zooms = event.ctrlKey || event.metaKey;
    if (!zooms && Math.abs(event.deltaX) <= Math.abs(event.deltaY)) return;
    event.preventDefault();
    const time = timeAt(event), factor = zooms ? Math.exp(event.deltaY / 300) : 1, shift = zooms ? 0 : event.deltaX * perPixel();
    zoom(time + (from - time) * factor + shift, time + (to - time) * factor + shift);
    showTip(under(event)?.tip, event);
  };
  return node;
}

function showTip(lines, event) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !lines;
  if (!lines) return;
  tooltip.replaceChildren(...lines.filter(Boolean).map(line => element("div", "", line)));
  const {offsetWidth: width, offsetHeight: height} = tooltip, below = event.clientY + 18;
  tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 12, document.documentElement.clientWidth - width - 4))}px`;
  tooltip.style.top = `${below + height < innerHeight ? below : Math.max(0, event.clientY - height - 14)}px`;
}

// ---- Links between the source and the timeline

function choose(anchor) {
  chosen?.classList.remove("chosen");
  chosen = byId(anchor);
  chosen?.classList.add("chosen");
  for (const kind of data.kinds) kind.faded = Boolean(chosen) && !kind.lines.some(([line]) => line === anchor);
  const button = (text, onclick) => Object.assign(element("button", "", text), {onclick});
  const file = chosen?.closest("details").querySelector("summary").textContent;
  const shown = view.tracks.some(number => Object.values(data.tracks[number].lanes).some(([offset, count]) => (
    numbers.subarray(offset + 2 * count, offset + 3 * count).some(kind => !data.kinds[kind].faded))));
  const words = `${shown ? "Showing" : "These cores have no bar of"} ${file}:${chosen?.querySelector(".line").textContent}`;
  byId("selected").replaceChildren(...chosen ? [words, button("Source", () => showSource(anchor)), button("Clear", () => choose(null))] : []);
  draw();
}

function showSource(anchor) {
  choose(anchor);
  showTip(null);
  if (!chosen) return;
  chosen.closest("details").open = true;
  chosen.scrollIntoView({block: "center"});
}

function showMark({view: number, boxes}) {
  const start = Math.min(...boxes.map(box => box.start)), end = Math.max(...boxes.map(box => box.end));
  showView(number);
  zoom(Math.max(data.steps[boxes[0].step].work, start - (end - start) / 2), end + (end - start) / 2);
}

function onClick(event) {
  const link = event.target.closest("a[href^='#line-']"), line = event.target.closest("tr.ran");
  const {mark, step} = event.target.dataset;
  if (link) {
    event.preventDefault();
    return showSource(link.hash.slice(1));
  }
  if (mark) showMark(data.marks[mark]);
  else if (step) zoomToStep(step);
  else if (line && getSelection().isCollapsed) choose(line.id);
  else return;
  byId("timeline").scrollIntoView();
}

if (byId("data")) {
  data = JSON.parse(byId("data").textContent);
  const packed = new Blob([Uint8Array.from(atob(data.numbers), letter => letter.charCodeAt(0))]);
  numbers = new Float64Array(await new Response(packed.stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer());
  for (const kind of data.kinds) kind.faded = false;
  showView(0);
  zoomToWork();
  byId("view").onchange = event => {
    showView(event.target.selectedIndex);
    choose(chosen?.id);
  };
  // A range is typed one end at a time, so neither field is rewritten while the two are out of order.
  byId("from").onchange = byId("to").onchange = () => {
    const [start, end] = ["from", "to"].map(id => byId(id).valueAsNumber);
    if (start < end) zoom(Math.max(0, start), Math.min(end, data.cycles));
  };
  byId("work").onclick = zoomToWork;
  byId("whole").onclick = () => zoom(0, data.cycles);
  document.onclick = onClick;
  onresize = draw;
  onscroll = () => showTip(null);
}
