"use strict";
// Text from the model reaches the page only through `append`, which never reads it as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const report = data.report;
const files = new Map(data.files);
const spans = data.spans.map(([start, end, phase, module, block, row, transfer]) => {
  return { start, end, phase, module, block, row, transfer, kind: transfer ? transfer[0] : phase };
});
const stepSeconds = spans.reduce((latest, span) => Math.max(latest, span.end), 1e-9);
const SPAN_COLORS = {
  forward: "#5b9bf0", backward: "#2757b0",
  all_gather: "#f0a63c", reduce_scatter: "#d4572a", all_to_all: "#a85cc4", all_reduce: "#7d8796",
};
const MEMORY_COLORS = ["#4b5668", "#8a94a5", "#c2c9d4", "#f4c983", "#e59573", "#55b89a"];
const NODE_KINDS = {
  kernel: ["#55b89a", "A fused kernel"], library: ["#5b9bf0", "A library kernel"],
  collective: ["#f0a63c", "Communication"], block: ["#a85cc4", "A call of another block"],
  aten: ["#d4572a", "Left to ATen"], runtime: ["#8a94a5", "Done by the runtime"],
};
const ROW = 22, GUTTER = 76, LEFT = 84, LANE = 22, MEMORY_TOP = 72, MEMORY_BOTTOM = 216;

const byId = (id) => document.getElementById(id);
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("chart").namespaceURI, tag), attributes, children);
const dot = (color) => html("span", { class: "dot", style: `background: ${color}` });

function amount(value, unit) {
  const rounded = Number(value.toPrecision(3));
  const power = Math.min(Math.floor(Math.log10(Math.max(rounded, 1)) / 3), 6);
  return `${Number((rounded / 1000 ** power).toPrecision(3))} ${" kMGTPE"[power].trim()}${unit}`;
}
function duration(seconds, digits = 3) {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "\u00b5s"];
  return seconds ? `${Number((seconds * scale).toPrecision(digits))} ${unit}` : "0";
}
const total = (values) => values.reduce((sum, value) => sum + value, 0);

function showSummary() {
  const listed = (entries) => Object.entries(entries).map((entry) => entry.join(" ")).join(", ");
  byId("subtitle").append(`Mesh ${listed(report.mesh)}. On each rank, ${listed(report.sizes)}. Target ${data.target}.`);
  const figures = {
    "peak per rank": amount(report.peak_bytes_per_rank, "B"),
    "parameter shards": amount(report.parameter_bytes_per_rank, "B"),
    collectives: amount(total(report.collectives.map((entry) => entry.bytes)), "B"),
    matmuls: amount(report.flops, "FLOP"),
    "estimated micro-batch": duration(stepSeconds),
  };
  for (const [name, value] of Object.entries(figures)) {
    byId("figures").append(html("div", {}, html("dt", {}, name), html("dd", {}, value)));
  }
  const table = (id, head, rows) => byId(id).append(
    html("tr", {}, ...head.map((cell) => html("th", {}, cell))),
    ...rows.map((row) => html("tr", {}, ...row.map((cell) => html("td", {}, cell)))),
  );
  const changed = new Map(Object.entries(data.changed));
  table("passes", ["Pass", "Operators", "Change"],
    Object.entries(report.passes).map(([name, count]) => [name, count, changed.get(name) ?? "none"]));
  table("collectives", ["Group", "Kind", "Calls", "Bytes", "Because"], report.collectives.map((entry) => [
    entry.group, entry.kind, entry.count, amount(entry.bytes, "B"),
    Object.keys(report.reasons[`${entry.group} ${entry.kind}`]).join("; "),
  ]));
  byId("assumptions").append(...data.assumptions.map((text) => html("li", {}, text)));
  const present = new Set(spans.map((span) => span.kind));
  const keys = [
    ...Object.entries(SPAN_COLORS).filter(([kind]) => present.has(kind)),
    ...data.kinds.map((kind, index) => [kind, MEMORY_COLORS[index]]),
  ];
  byId("legend").append(...keys.map(([name, color]) => html("li", {}, dot(color), name)));
}

// The timeline and the memory share one axis of time.
let view = [0, stepSeconds];
const plotWidth = () => byId("chart").clientWidth - LEFT;
const xOf = (time) => LEFT + Math.min(Math.max((time - view[0]) / (view[1] - view[0]), 0), 1) * plotWidth();
function timeAt(event) {
  const share = (event.clientX - byId("chart").getBoundingClientRect().left - LEFT) / plotWidth();
  return view[0] + Math.min(Math.max(share, 0), 1) * (view[1] - view[0]);
}
const laneTop = (communicates) => (communicates ? LANE + 10 : 6);

function drawChart(range = view) {
  view = range;
  const width = plotWidth(), scale = width / (view[1] - view[0]);
  const x = (time) => (LEFT + Math.min(Math.max((time - view[0]) * scale, 0), width)).toFixed(2);
  const y = (bytes) => (MEMORY_BOTTOM - (bytes / report.peak_bytes_per_rank) * (MEMORY_BOTTOM - MEMORY_TOP)).toFixed(1);
  const label = (left, top, text, anchor = "end") => svg("text", { x: left, y: top, "text-anchor": anchor }, text);
  const parts = [label(LEFT - 8, 21, "compute"), label(LEFT - 8, 47, "collectives")];
  for (const share of [0, 0.5, 1]) {
    const bytes = share * report.peak_bytes_per_rank;
    parts.push(svg("line", { x1: LEFT, x2: LEFT + width, y1: y(bytes), y2: y(bytes) }));
    parts.push(label(LEFT - 8, Number(y(bytes)) + 4, amount(bytes, "B")));
  }
  const digits = 3 + Math.floor(Math.log10(view[1] / (view[1] - view[0])));
  for (let tick = 0; tick <= 5; tick++) {
    const time = view[0] + (tick / 5) * (view[1] - view[0]);
    parts.push(label(x(time), MEMORY_BOTTOM + 16, duration(time, digits), tick === 5 ? "end" : "middle"));
  }
  for (const [kind, color] of Object.entries(SPAN_COLORS)) {
    const boxes = spans
      .filter((span) => span.kind === kind && span.end > view[0] && span.start < view[1])
      .map((span) => {
        const gap = (span.end - span.start) * scale > 5 ? 1 : 0;
        return `M${x(span.start)} ${laneTop(span.transfer)}H${x(span.end) - gap}v${LANE}H${x(span.start)}z`;
      });
    parts.push(svg("path", { class: "spans", d: boxes.join(""), fill: color }));
  }
  for (let kinds = data.kinds.length; kinds > 0; kinds--) {
    const steps = data.memory.map(([time, held]) => `H${x(time)}V${y(total(held.slice(0, kinds)))}`);
    const outline = `M${LEFT} ${MEMORY_BOTTOM}${steps.join("")}H${LEFT + width}V${MEMORY_BOTTOM}z`;
    parts.push(svg("path", { class: "memory", d: outline, fill: MEMORY_COLORS[kinds - 1] }));
  }
  parts.push(svg("rect", { id: "range", class: "range", height: MEMORY_BOTTOM, width: 0 }));
  byId("chart").replaceChildren(...parts);
  byId("whole").hidden = view[0] === 0 && view[1] === stepSeconds;
}

function spanAt(event) {
  const top = event.clientY - byId("chart").getBoundingClientRect().top, time = timeAt(event);
  const inLane = (span) => top >= laneTop(span.transfer) && top <= laneTop(span.transfer) + LANE;
  return spans.find((span) => inLane(span) && span.start <= time && time <= span.end);
}

function describePoint(event) {
  const span = spanAt(event), time = timeAt(event);
  if (span) {
    const what = span.transfer
      ? `${span.kind} over ${span.transfer[1]}, ${amount(span.transfer[2], "B")}`
      : data.functions[span.block].nodes[span.row].name;
    return `${what}: ${duration(span.end - span.start)} in the ${span.phase} of ${span.module || "the model"}`;
  }
  const held = data.memory.findLast(([start]) => start <= time)[1];
  const kinds = data.kinds.map((kind, index) => `${kind} ${amount(held[index], "B")}`);
  return `${amount(total(held), "B")}: ${kinds.join(", ")}`;
}

function listenToChart() {
  const chart = byId("chart");
  let pressed = null;
  chart.addEventListener("pointerdown", (event) => {
    pressed = timeAt(event);
    chart.setPointerCapture(event.pointerId);
  });
  chart.addEventListener("pointermove", (event) => {
    byId("pointed").replaceChildren(describePoint(event));
    if (pressed === null) return;
    const [from, to] = [xOf(pressed), xOf(timeAt(event))];
    fill(byId("range"), { x: Math.min(from, to), width: Math.abs(to - from) }, []);
  });
  chart.addEventListener("pointerup", (event) => {
    if (pressed === null) return;
    const range = [pressed, timeAt(event)].sort((a, b) => a - b), span = spanAt(event);
    const dragged = xOf(range[1]) - xOf(range[0]) > 4 && range[1] - range[0] > 1e-8;
    pressed = null;
    if (span && !dragged) showBlock(span.block, span.row);
    drawChart(dragged ? range : view);
  });
  chart.addEventListener("pointercancel", () => (pressed = null));
  byId("whole").addEventListener("click", () => drawChart([0, stepSeconds]));
  window.addEventListener("resize", () => drawChart());
}

function markCurrent(parent, index) {
  [...parent.children].forEach((child, at) => child.setAttribute("aria-current", at === index));
}

// A block's nodes stand in the order in which they run, and an arc joins each to the nodes that it reads.
function showBlock(number, chosen = 0) {
  const nodes = data.functions[number].nodes, edges = [];
  markCurrent(byId("blocks"), number);
  byId("nodes").replaceChildren(...nodes.map((node, row) => html(
    "button", { class: "node", "data-kind": node.kind, click: () => showNode(number, row) },
    dot(NODE_KINDS[node.kind][0]), node.name, html("span", { class: "dim" }, node.module),
  )));
  nodes.forEach((node, row) => {
    for (const input of node.inputs) {
      const [from, to] = [(input + 0.5) * ROW, (row + 0.5) * ROW];
      const bend = GUTTER - Math.min(16 * Math.sqrt(row - input), 96);
      edges.push(svg("path", { d: `M${GUTTER} ${from}C${bend} ${from} ${bend} ${to} ${GUTTER} ${to}` }));
      edges.at(-1).ends = [input, row];
    }
  });
  fill(byId("edges"), { height: nodes.length * ROW }, []).replaceChildren(...edges);
  byId("detail").replaceChildren();
  if (nodes.length) showNode(number, chosen);
  byId("graph").scrollTop = (chosen - 6) * ROW;
}

function showNode(number, row) {
  const node = data.functions[number].nodes[row], code = html("pre", { class: "code" });
  markCurrent(byId("nodes"), row);
  for (const edge of byId("edges").children) edge.classList.toggle("lit", edge.ends.includes(row));
  const showFile = (name) => code.replaceChildren(files.get(name));
  const links = [...node.files, "program.py"].map((name) => html("button", { click: () => showFile(name) }, name));
  if (node.callee !== null) links.unshift(html("button", { click: () => showBlock(node.callee) }, "Open the block"));
  const results = node.results.length > 6 ? [...node.results.slice(0, 6), "..."] : node.results;
  byId("detail").replaceChildren(
    html("h3", {}, node.name),
    html("p", { class: "dim" }, NODE_KINDS[node.kind][1], node.module && ` in ${node.module}`,
      results.length ? `, giving ${results.join(", ")}` : ""),
    node.why ? html("p", { class: "why" }, `It is there because ${node.why}.`) : "",
    html("pre", { class: "origin" }, node.sources.join("\n")),
    html("p", {}, ...links),
    code,
  );
  if (node.files.length) showFile(node.files[0]);
  else if (node.kind === "library") code.append("On this target it calls the vendor's library.");
  else showFile("program.py");
}

showSummary();
listenToChart();
drawChart();
byId("blocks").append(...data.functions.map((block, number) => {
  const more = block.callers.length > 1 ? ` and ${block.callers.length - 1} more` : "";
  return html("button", { click: () => showBlock(number), title: block.name },
    html("div", {}, block.name), html("div", { class: "dim" }, block.callers[0] ?? "", more));
}));
const kernelCount = (block) => block.nodes.filter((node) => node.kind === "kernel").length;
const opening = data.functions.reduce((best, block) =>
  !block.name.includes("backward") && kernelCount(block) > kernelCount(best) ? block : best);
showBlock(data.functions.indexOf(opening), Math.max(opening.nodes.findIndex((node) => node.kind === "kernel"), 0));
