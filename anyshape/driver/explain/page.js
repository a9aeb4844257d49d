"use strict";
// Each tab is a function from the selected item's number to the page's sections. The address holds both: #graph/12.

const facts = JSON.parse(document.getElementById("facts").textContent);
const { launches, passes, survey, tenants } = facts;
const surveyed = new Map(survey.kernels.map((row) => [row.kernel, row]));
const SVG = new Set(["svg", "path", "circle", "rect", "text", "title"]);
const ROW = 22;

function h(tag, attributes, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) node.append(child);
  return node;
}

const faint = (text) => h("span", { class: "faint" }, text);
const colour = (launch) => `var(--${launch.kind}, var(--faint))`;
const launchLink = (number) => h("a", { href: `#graph/${number}` }, `${number} ${launches[number].name}`);
const tableRow = (cell, cells, attributes = {}) => h("tr", attributes, cells.map((x) => h(cell, {}, x)));

const rowsAt = (launch) => launch.runs.map(([name]) => surveyed.get(name));
const percent = (share) => `${(100 * share).toFixed(share < 0.095 ? 1 : 0)}%`;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const codes = (names) => names.map((x) => [h("code", {}, x), " "]);
const noteLines = (row) => row.notes.map((note) => h("div", { class: "note" }, note));

function standing(row) {
  if (row.of_ceiling === null) return "";
  return h("span", { class: row.is_far_below ? "cliff" : "" },
    h("meter", { value: row.of_ceiling, low: row.is_far_below ? 1 : 0, optimum: 1 }),
    ` ${percent(row.of_ceiling)} of the ${row.bound}`, row.is_far_below ? ": far below" : "");
}

function byteCount(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

// The graph is built once, so that choosing a launch keeps the scroll position and the search.
let graphSection;

function launchList() {
  const width = 84, x = width - 8, y = (number) => ROW * (number + 0.5);
  const arcs = launches.flatMap((launch, to) => launch.reads.map(([from]) => {
    const reach = to - from > 1 ? x - Math.min(22 * Math.log2(to - from), 96) : x;
    return h("path", { class: `at${from} at${to}${to - from > 16 ? " far" : ""}`,
                       d: `M${x} ${y(from)}C${reach} ${y(from)} ${reach} ${y(to)} ${x} ${y(to)}` });
  }));
  const dots = launches.map((launch, number) => h("circle", { cx: x, cy: y(number), r: 4.5, fill: colour(launch) }));
  const longest = Math.max(...launches.map((launch) => launch.name.length));
  const mark = (launch) => rowsAt(launch).some((row) => row.is_far_below) ? "cliff"
    : rowsAt(launch).some((row) => row.notes.length) ? "note" : "";
  const rows = launches.map((launch, number) => h("a", { class: "row", href: `#graph/${number}`, title: launch.shapes },
    faint(String(number).padStart(3)), h("span", { class: mark(launch) }, ` ${launch.name.padEnd(longest)}  `),
    faint(launch.shapes), faint(launch.within && `  in ${launch.within}`)));
  const search = h("input", { type: "search", placeholder: "Find an ONNX node or a kernel" });
  search.oninput = () => {
    const wanted = search.value.toLowerCase();
    const found = launches.map((x) => [...x.kernels, ...x.nodes].some((name) => name.toLowerCase().includes(wanted)));
    rows.forEach((row, number) => row.classList.toggle("unmatched", !found[number]));
    if (found.includes(true)) location.hash = `graph/${found.indexOf(true)}`;
  };
  const drawing = h("svg", { width, height: ROW * launches.length }, arcs, dots);
  return h("section", {}, search, h("div", { class: "graph" }, drawing, h("div", {}, rows)));
}

function graph(number) {
  const launch = launches[number];
  graphSection ??= launchList();
  graphSection.querySelectorAll(".row").forEach((row, other) => row.classList.toggle("current", other === number));
  graphSection.querySelectorAll("path").forEach((arc) => arc.classList.toggle("lit", arc.matches(`.at${number}`)));
  if (!launch) return [h("section", {}, "The model launches no kernel.")];
  const chosen = launch.runs.map(([name]) => name);
  const runs = launch.runs.map(([name, shapes]) => h("div", {},
    h("div", {}, h("code", {}, name), faint(` ${facts.kernels[name].variant}`)), h("div", { class: "shapes" }, shapes),
    standing(surveyed.get(name)), noteLines(surveyed.get(name))));
  const variants = launch.kernels.map((name) => {
    const kernel = facts.kernels[name], shown = name === (chosen[0] ?? launch.kernels[0]);
    const heading = h("summary", {}, h("code", {}, name), chosen.includes(name) ? faint(` runs at ${facts.sizes}`) : "");
    return h("details", shown ? { open: "" } : {}, heading, h("pre", {}, facts.sources[kernel.source]));
  });
  return [graphSection, h("section", {},
    h("h2", {}, `Launch ${number}: ${launch.name}`), h("code", {}, launch.shapes),
    faint(launch.within && ` in ${launch.within}`),
    h("h2", {}, `At ${facts.sizes}`), runs.length ? runs : faint("It is not launched, or a later kernel does its work."),
    h("h2", {}, "ONNX nodes"), launch.nodes.length ? codes(launch.nodes) : faint("none"),
    launch.reads.length ? h("h2", {}, "Not fused with") : "",
    h("table", {}, launch.reads.map(([from, why]) => tableRow("td", [launchLink(from), why]))),
    h("h2", {}, "IR"), h("pre", {}, launch.body),
    h("h2", {}, "Source"), variants)];
}

function kernels() {
  const total = survey.kernels.reduce((sum, row) => sum + row.seconds, 0), { ceilings } = survey;
  const giga = (rate) => Math.round(rate / 1e9).toLocaleString("en");
  const kernelLink = (name) => h("a", { href: `#graph/${surveyed.get(name).sites[0]}` }, name);
  const amount = (x, text) => (x ? text(x) : "");
  const figures = (row) => total
    ? [(row.seconds * 1e3).toFixed(3), percent(row.seconds / total), standing(row)]
    : [amount(row.bytes, byteCount), amount(row.flops, (x) => `${(x / 1e6).toFixed(3)} M`)];
  const rows = survey.kernels.map((row) => tableRow("td", [
    [kernelLink(row.kernel), h("div", {}, faint(row.variant))], row.launches, ...figures(row),
    [h("div", { class: "shapes" }, row.shapes), codes(row.nodes.slice(0, 3)),
     faint(row.nodes.length > 3 ? `and ${row.nodes.length - 3} more` : ""), noteLines(row)]]));
  const header = ["kernel", "launches", ...(total ? ["ms", "share", "ceiling"] : ["bytes", "operations"]),
                  "shapes and ONNX nodes"];
  const probed = ceilings && [`${giga(ceilings.bandwidth)} GB/s`,
    ...Object.entries(ceilings.peaks).map(([type, rate]) => `${giga(rate)} GFLOP/s in ${type}`)].join(", ");
  const slow = survey.slow_paths.map(([note, names]) => h("li", {}, h("span", { class: "note" }, note),
    names.length ? h("div", {}, faint("in "), names.map((name) => [kernelLink(name), " "])) : ""));
  return [h("section", {},
    slow.length ? [h("h2", {}, "Slow paths"), h("ul", {}, slow)] : "",
    h("h2", {}, `Kernels at ${facts.sizes}`),
    h("p", { class: "faint" },
      probed ? `Ceilings, as probed on this machine: ${probed}. A kernel whose data stay in a cache can pass 100%.` : "",
      survey.untimed && `There are no times, since ${survey.untimed}. These are the variants that a run would pick, ` +
        "with both branches of an If and one round of a loop."),
    h("table", { class: "kernels" }, tableRow("th", header), rows))];
}

function passSteps(number) {
  const rows = passes.map((step, other) => tableRow("td",
    [h("a", { href: `#passes/${other}` }, step.name), step.ms.toFixed(1), ...step.counts],
    other === number ? { class: "current" } : {}));
  const kinds = { "+": "added", "-": "removed", "@": "hunk" }, runs = [];
  const lines = (passes[number] ?? passes[0]).text.split("\n").slice(number ? 2 : 0);
  for (const line of lines) {
    const kind = (number && kinds[line[0]]) || "";
    if (runs.at(-1)?.kind !== kind) runs.push({ kind, lines: [] });
    runs.at(-1).lines.push(line);
  }
  const text = h("pre", {}, runs.map((run) => h("span", { class: run.kind }, run.lines.join("\n"))));
  return [
    h("section", { class: "narrow" },
      h("table", { class: "numbers" }, tableRow("th", ["pass", "ms", "instructions", "kernels"]), rows)),
    h("section", {}, lines.length ? text : "This pass changed nothing.")];
}

function fusion() {
  const reasons = new Map();
  launches.forEach((launch, to) => launch.reads.forEach(([from, why]) => {
    if (!reasons.has(why)) reasons.set(why, []);
    reasons.get(why).push([from, to]);
  }));
  const groups = [...reasons].sort((a, b) => b[1].length - a[1].length).map(([why, pairs]) => h("details", {},
    h("summary", {}, `${pairs.length} × ${why}`),
    h("table", {}, pairs.map(([from, to]) => tableRow("td", [launchLink(from), "→", launchLink(to)])))));
  return [h("section", {}, h("h2", {}, "Why each value goes through memory from one kernel to the next"),
    h("p", { class: "faint" }, "The reasons are inferred from the final graph."), groups)];
}

function memory() {
  const sizes = [];
  for (const x of tenants) sizes[x.slot] = Math.max(sizes[x.slot] ?? 0, x.bytes);
  const total = sizes.reduce((a, b) => a + b, 0), unshared = tenants.reduce((sum, x) => sum + x.bytes, 0);
  const left = 110, step = Math.max(4, (innerWidth - left - 60) / launches.length), tops = [];
  const tall = (bytes) => Math.max(3, (bytes / (total || 1)) * 480);
  let height = 0;
  sizes.forEach((bytes, slot) => { tops[slot] = height; height += Math.max(tall(bytes), 13) + 5; });
  const labels = sizes.map((bytes, slot) => h("text", { x: 0, y: tops[slot] + 10 }, `slot ${slot}: ${byteCount(bytes)}`));
  const boxes = tenants.map((x) => {
    const box = h("rect", { x: left + step * x.first, y: tops[x.slot], width: step * (x.last - x.first + 1) - 1,
                            height: tall(x.bytes), rx: 2, fill: colour(launches[x.first]), cursor: "pointer" },
      h("title", {}, `${x.shape}, ${byteCount(x.bytes)}, from launch ${x.first} (${launches[x.first].name}) to ${x.last}`));
    box.onclick = () => { location.hash = `graph/${x.first}`; };
    return box;
  });
  return [h("section", {},
    h("h2", {}, `The arena holds ${byteCount(total)} at ${facts.sizes}; unshared, it would be ${byteCount(unshared)}`),
    h("p", { class: "faint" }, "A box is a tensor, from the launch that writes it to the last that reads it."),
    h("svg", { width: left + step * launches.length, height }, labels, boxes))];
}

function signature() {
  return [h("section", {}, ["Inputs", "Outputs", "Guards"].map((title) => {
    const lines = facts[title.toLowerCase()];
    return [h("h2", {}, title), lines.length ? h("pre", {}, lines.join("\n")) : faint("none")];
  }))];
}

const tabs = { graph, kernels, passes: passSteps, fusion, memory, signature };

function show() {
  const [name, number] = location.hash.slice(1).split("/");
  const tab = Object.hasOwn(tabs, name) ? name : "graph", main = document.querySelector("main");
  document.querySelector("nav").replaceChildren(...Object.keys(tabs).map(
    (other) => h("a", { href: `#${other}`, class: other === tab ? "current" : "" }, other)));
  const sections = tabs[tab](parseInt(number) || 0);
  for (const old of [...main.children]) if (!sections.includes(old)) old.remove();
  main.append(...sections.filter((section) => !section.isConnected));
  if (document.activeElement.tagName !== "INPUT") main.querySelector(".current")?.scrollIntoView({ block: "nearest" });
}

document.title = document.querySelector("h1").textContent = facts.name;
document.getElementById("summary").textContent =
  `${facts.target} · ${launches.length} launches of ${Object.keys(facts.kernels).length} kernels`;
const far = survey.kernels.filter((row) => row.is_far_below).length, slowPaths = survey.slow_paths.length;
document.querySelector("nav").before(
  far ? h("a", { href: "#kernels", class: "cliff" }, `${counted(far, "kernel")} far below the ceiling`) : "",
  slowPaths ? h("a", { href: "#kernels", class: "note" }, counted(slowPaths, "slow path")) : "");
addEventListener("hashchange", show);
show();
