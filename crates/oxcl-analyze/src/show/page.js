"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const { report, texts, columns } = data;
const ranks = data.ranks.map(([state, host, doing, pid, step, cells, history], rank) => (
  { rank, state, host: texts[host], doing: texts[doing], pid, step, cells, history }));
const accused = new Set(report.ranks);
const byId = (id) => document.getElementById(id);
const ROWS = 16;
const COLORS = ["#2f7ed8", "#d9730d", "#1a9e6c", "#a455d6", "#d6456f", "#7a8699"];

// Children that are strings become text nodes, so no name is ever read as markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const row = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
const faint = (text) => html("p", { class: "faint" }, text);

function scaled(value, units) {
  const [unit, name] = units.findLast(([unit]) => value >= unit) ?? units[0];
  return `${+(value / unit).toFixed(value / unit < 9.95 ? 1 : 0)} ${name}`;
}
const duration = (seconds) => scaled(seconds, [[1e-6, "µs"], [1e-3, "ms"], [1, "s"], [60, "min"], [3600, "h"]]);
const size = (bytes) => scaled(bytes, [[1, "B"], [2 ** 10, "KiB"], [2 ** 20, "MiB"], [2 ** 30, "GiB"]]);
const rate = (speed) => scaled(speed, [[1, "B/s"], [1e3, "kB/s"], [1e6, "MB/s"], [1e9, "GB/s"]]);

function named(list) {
  const runs = [];
  for (const rank of list) {
    if (runs.at(-1)?.[1] === rank - 1) runs.at(-1)[1] = rank;
    else runs.push([rank, rank]);
  }
  const shown = runs.slice(0, 4).map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ");
  return list.length === 1 ? `rank ${shown}` : runs.length > 4 ? `${list.length} ranks: ${shown}, …` : `ranks ${shown}`;
}

function showVerdict() {
  document.title = byId("summary").textContent = report.summary;
  byId("verdict").className = report.verdict === "unknown" ? "unknown-verdict" : report.verdict;
  byId("job").textContent = `oxcl analyze · job ${report.job} · world size ${report.world_size}`;
  byId("advice").textContent = report.advice ?? "";
  for (const list of ["evidence", "notes"]) byId(list).append(...report[list].map((line) => html("li", {}, `${line}.`)));
}

// The accused come first. In a large job, one rank of each kind follows, so that the first rows tell the whole story.
const examples = new Set(ranks.length > ROWS ? report.whereabouts.map((set) => set.ranks[0]) : []);
const firstAccused = new Set(report.ranks.slice(0, ROWS / 2));
const precedence = ({ rank }) => (firstAccused.has(rank) ? 0 : examples.has(rank) ? 1 : accused.has(rank) ? 2 : 3);
const ordered = ranks.toSorted((a, b) => precedence(a) - precedence(b));
const longest = columns.map((_, at) => ranks.reduce((most, { cells }) => Math.max(most, cells[at]?.[2] ?? 0), 1));

function callCell(cell, at) {
  if (!cell) return html("td", { class: "call" });
  const [text, state, micros] = cell;
  const odd = text !== columns[at].call;
  const label = { absent: "not entered", unknown: "?", queued: "queued" }[state] ?? duration(micros / 1e6);
  const attributes = { class: odd ? "odd" : state, title: texts[text], style: `--share: ${100 * micros / longest[at]}%` };
  return html("td", { class: "call" }, html("div", attributes, odd ? "differs" : label));
}

function history({ rank, host, doing, pid, step, history }) {
  const facts = [`Rank ${rank}`, host && `on ${host}`, pid !== null && `pid ${pid}`, step !== null && `step ${step}`];
  const calls = history.map(([text, state, micros]) => row("td", [texts[text], state, duration(micros / 1e6)]));
  const content = [html("p", {}, `${facts.filter(Boolean).join(", ")}: ${doing}`), html("table", {}, calls)];
  return html("tr", { class: "history" }, html("td", { colspan: columns.length + 3 }, content));
}

function rankRow(each) {
  const line = html("tr", { class: `rank ${each.state}`, tabindex: 0 }, html("td", {}, each.rank),
    html("td", { class: "host", title: each.host }, each.host), each.cells.map(callCell),
    html("td", { class: "doing", title: each.doing }, each.doing));
  line.onclick = () => (line.nextSibling?.className === "history" ? line.nextSibling.remove() : line.after(history(each)));
  line.onkeydown = (event) => event.key === "Enter" && line.click();
  return line;
}

function matches({ rank, host }, word) {
  const range = word.match(/^(\d+)(?:-(\d+))?$/);
  return range ? rank >= +range[1] && rank <= +(range[2] ?? range[1]) : host.includes(word);
}

function showGrid(most) {
  const words = byId("filter").value.split(/[\s,]+/).filter(Boolean);
  const chosen = words.length ? ranks.filter((each) => words.some((word) => matches(each, word))) : ordered;
  const groups = [...Map.groupBy(columns, (column) => column.group)].map(([group, own]) =>
    html("th", { class: "group", colspan: own.length, title: group }, group));
  const calls = columns.map(({ seq, kind, call }) => html("th", { title: texts[call] }, `#${seq}`, html("br", {}), kind));
  byId("grid").replaceChildren(
    html("tr", {}, html("th", { colspan: 2 }), groups),
    html("tr", {}, html("th", {}, "Rank"), html("th", {}, "Host"), calls, html("th", {}, "Where it is")),
    ...chosen.slice(0, most).map(rankRow));
  byId("shown").textContent = `${Math.min(most, chosen.length)} of ${chosen.length} ranks. Click one for its last calls.`;
  byId("more").hidden = chosen.length <= most;
  byId("more").onclick = () => showGrid(most * 4);
}

function showMap() {
  if (ranks.length <= ROWS) return;
  const map = byId("map");
  map.style.setProperty("--side", `${ranks.length > 8192 ? 3 : ranks.length > 512 ? 6 : 14}px`);
  for (const { rank, state, host } of ranks) map.append(html("i", { class: state, title: `rank ${rank} ${host}`, "data-rank": rank }));
  map.onclick = ({ target }) => {
    byId("filter").value = target.dataset.rank ?? "";
    showGrid(ROWS);
  };
}

function showWaiting() {
  const section = byId("waiting");
  const who = (list) => html("b", { class: list.every((rank) => accused.has(rank)) ? "accused" : "" }, named(list));
  const waits = (report.cycle.length ? report.cycle : report.waits).filter((wait) => wait.awaited.length);
  for (const { ranks, call, seconds, awaited } of waits.slice(0, 8)) {
    section.append(html("div", { class: "wait" }, who(ranks), html("span", {}, `${duration(seconds)} in ${call}`), who(awaited)));
  }
  if (waits.length > 8) section.append(faint("Only the first 8 waits are drawn."));
  const { band, seconds, longest } = data.waiting;
  if (!longest.length) return section.append(faint("No call on record shows one rank waiting for another."));
  const [left, top, side, most] = [52, 36, Math.min(28, 256 / seconds.length), Math.max(...seconds.flat())];
  const end = side * seconds.length;
  const bandOf = (at) => named(ranks.slice(at * band, (at + 1) * band).map((each) => each.rank));
  const cells = seconds.flatMap((line, y) => line.map((time, x) => svg("rect",
    { x: left + x * side, y: top + y * side, width: side - 1, height: side - 1, fill: "var(--warn)", "fill-opacity": 0.07 + 0.93 * time / most },
    svg("title", {}, `${bandOf(y)} waited ${duration(time)} for ${bandOf(x)}`))));
  const ticks = seconds.flatMap((_, at) => (at % Math.ceil(seconds.length / (band > 1 ? 4 : 8)) ? [] : [
    svg("text", { x: left + (at + 0.5) * side, y: top - 5, "text-anchor": "middle" }, at * band),
    svg("text", { x: left - 5, y: top + (at + 0.5) * side + 4, "text-anchor": "end" }, at * band)]));
  const chart = svg("svg", { width: left + Math.max(end, 90) + 8, height: top + Math.max(end, 90) }, cells, ticks,
    svg("text", { x: left, y: 12 }, "awaited rank"),
    svg("text", { transform: `translate(11 ${top}) rotate(-90)`, "text-anchor": "end" }, "waiting rank"));
  const table = html("table", {}, row("th", ["Awaited longest", "By each other rank"]),
    longest.map(([rank, time]) => row("td", [`rank ${rank}`, duration(time)])));
  section.append(html("div", { class: "beside" }, chart, table),
    faint("Over all calls on record, each wait counted against the last rank to arrive."));
}

function showBandwidth() {
  const [section, points] = [byId("bandwidth"), data.bandwidth];
  if (!points.length) return section.append(faint("No finished collective with data is on record."));
  const [width, height, left, bottom] = [590, 240, 66, 24];
  const speeds = points.flatMap(({ bytes, seconds, with_waiting }) => [bytes / seconds, bytes / with_waiting]);
  // A logarithmic axis: its ticks, and the place of a value.
  const axis = (values, base, from, to) => {
    const power = (value) => Math.log(value) / Math.log(base);
    const [low, high] = [Math.floor(power(Math.min(...values)) - 0.01), Math.ceil(power(Math.max(...values)) + 0.01)];
    const ticks = Array.from({ length: high - low + 1 }, (_, at) => base ** (low + at));
    return [ticks.filter((_, at) => at % Math.ceil(ticks.length / 9) === 0), (value) => from + (to - from) * (power(value) - low) / (high - low)];
  };
  const [sizes, x] = axis(points.map((point) => point.bytes), 4, left, width - 26);
  const [rates, y] = axis(speeds, 10, height - bottom, 8);
  const chart = svg("svg", { viewBox: `0 0 ${width} ${height}`, width, height },
    sizes.map((bytes) => svg("text", { x: x(bytes), y: height - 6, "text-anchor": "middle" }, size(bytes))),
    rates.flatMap((speed) => [svg("line", { class: "rule", x1: left, x2: width - 26, y1: y(speed), y2: y(speed) }),
      svg("text", { x: left - 6, y: y(speed) + 4, "text-anchor": "end" }, rate(speed))]));
  const legend = html("p", { class: "legend faint" });
  [...Map.groupBy(points, (point) => point.kind)].forEach(([kind, own], at) => {
    const color = COLORS[at % COLORS.length];
    for (const [time, dashes, inside] of [["with_waiting", "3 3", "var(--card)"], ["seconds", "none", color]]) {
      const place = (point) => [x(point.bytes), y(point.bytes / point[time])];
      chart.append(svg("polyline", { points: own.map(place).join(" "), fill: "none", stroke: color, "stroke-width": 1.5, "stroke-dasharray": dashes }),
        ...own.map((point) => svg("circle", { cx: place(point)[0], cy: place(point)[1], r: 3.5, fill: inside, stroke: color },
          svg("title", {}, `${kind}, ${size(point.bytes)}: ${rate(point.bytes / point[time])}`))));
    }
    legend.append(html("span", {}, html("i", { style: `background: ${color}` }), kind), " ");
  });
  const table = html("table", {}, row("th", ["Call", "Size", "Calls", "Median time", "Bandwidth", "With waiting"]),
    points.map(({ kind, bytes, calls, seconds, with_waiting }) =>
      row("td", [kind, size(bytes), calls, duration(seconds), rate(bytes / seconds), rate(bytes / with_waiting)])));
  section.append(chart, legend, faint("Filled: from when the last rank had arrived. Hollow: with the wait for it."),
    html("details", {}, html("summary", { class: "faint" }, "As a table"), html("div", { class: "scroll" }, table)));
}

showVerdict();
showMap();
showGrid(ROWS);
byId("filter").oninput = () => showGrid(ROWS);
showWaiting();
showBandwidth();
