// Draws the charts with Plotly, and keeps the page fresh by swapping in the parts that changed.
"use strict";

const REFRESH_MS = 3000;
const root = document.documentElement;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function colour(name) {
  // A variable may hold light-dark(), which only an element's own style resolves.
  const probe = document.getElementById("theme");
  probe.style.caretColor = `var(--${name})`;
  return getComputedStyle(probe).caretColor;
}

const faded = (name, alpha) => colour(name).replace("rgb(", "rgba(").replace(")", `, ${alpha})`);

// Plotly reads a few tags, entities and %{templates} in any text that it is given.
const plain = (text) => text.replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const tip = (lines) => lines.map(plain).join("<br>");

function layout(xaxis, yaxis, rest) {
  const axis = { fixedrange: true, zeroline: false, automargin: true, ticklabelstandoff: 8 };
  const family = getComputedStyle(document.body).fontFamily;
  return {
    margin: { l: 8, r: 14, t: 12, b: 8 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family, size: 12, color: colour("muted") },
    hoverlabel: {
      bgcolor: colour("card"),
      bordercolor: colour("line-strong"),
      font: { family, size: 12, color: colour("text") },
      align: "left",
      namelength: -1,
    },
    showlegend: false,
    dragmode: false,
    xaxis: { ...axis, showgrid: false, showspikes: false, tickangle: 0, ticklabeloverflow: "hide past div", ...xaxis },
    yaxis: { ...axis, gridcolor: colour("line"), tickformatstops: DOLLARS, nticks: 6, ...yaxis },
    ...rest,
  };
}

function rule(y, text, name) {
  return {
    type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y,
    line: { color: colour(name), width: 1, dash: "4px,4px" },
    label: { text, textposition: "start", yanchor: "bottom", font: { size: 11, color: colour(name) } },
  };
}

const DATES = [
  { dtickrange: [null, 86399999], value: "%H:%M" },
  { dtickrange: [86400000, null], value: "%b %-d" },
];

const DOLLARS = [
  { dtickrange: [null, 0.009], value: "$,~f" },
  { dtickrange: [0.009, 0.9], value: "$,.2f" },
  { dtickrange: [0.9, null], value: "$,d" },
];

const CHARTS = {
  spend(chart, ticks) {
    const traces = chart.series.map((series) => ({
      type: "bar",
      name: plain(series.name),
      x: chart.x,
      y: series.usd,
      customdata: series.text,
      marker: { color: colour(series.colour), line: { color: colour("card"), width: chart.x.length > 20 ? 0 : 1 } },
      hovertemplate: "%{customdata}",
    }));
    const daily = chart.unit === "day";
    const every = Math.ceil(chart.x.length / ticks);
    const xaxis = {
      type: "date",
      tickvals: chart.x.filter((_, place) => (chart.x.length - 1 - place) % every === 0),
      tickformat: daily ? "%b %-d" : "%H:%M",
      hoverformat: daily ? "%a, %b %-d" : "%a %H:%M",
    };
    const rest = { barmode: "stack", bargap: 0.3, barcornerradius: 3, hovermode: "x unified" };
    return [traces, layout(xaxis, { rangemode: "tozero" }, rest)];
  },

  runs(chart, ticks) {
    const traces = ["good", "warn", "bad", "live"].map((tone) => {
      const points = chart.points.filter((point) => point.tone === tone);
      const usual = tone === "good";
      return {
        type: "scatter",
        mode: "markers",
        cliponaxis: false,
        x: points.map((point) => point.x),
        y: points.map((point) => point.usd),
        customdata: points.map((point) => point.id),
        hovertext: points.map((point) => tip(point.lines)),
        hoverinfo: "text",
        marker: usual
          ? { color: faded("accent", chart.points.length > 50 ? 0.55 : 0.9), size: chart.points.length > 50 ? 6 : 9 }
          : { color: colour(tone), size: 9, symbol: tone === "bad" ? "diamond" : "circle", line: { color: colour("card"), width: 1 } },
      };
    });
    // Costs of runs differ by factors, so the scale is logarithmic, with ticks at round amounts.
    const powers = chart.points.map((point) => Math.log10(point.usd));
    const range = [Math.min(...powers) - 0.3, Math.max(...powers) + 0.3];
    const steps = range[1] - range[0] > 3.5 ? [1] : range[1] - range[0] > 1.5 ? [1, 3] : [1, 2, 5];
    const tickvals = Array.from({ length: 19 }, (_, power) => steps.map((step) => Number(`${step}e${power - 9}`))).flat();
    const ticktext = tickvals.map((usd) => "$" + usd.toLocaleString("en", { minimumFractionDigits: usd < 1 ? 2 : 0, maximumFractionDigits: 9 }));
    const { p50, p99 } = chart.marks;
    const shapes = [];
    if (chart.points.length >= 20 && p50) shapes.push(rule(p50, "p50", "muted"));
    if (chart.points.length >= 20 && p99 > p50 * 1.5) shapes.push(rule(p99, "p99", "muted"));
    const xaxis = { type: "date", range: chart.range, nticks: ticks, tickformatstops: DATES };
    return [traces, layout(xaxis, { type: "log", range, tickvals, ticktext, tickformatstops: [] }, { shapes, hovermode: "closest" })];
  },

  curve({ points, limit }, ticks) {
    const x = points.map((point) => point.x);
    const total = points.at(-1).usd;
    const traces = [
      { type: "bar", x, y: points.map((point) => point.own), hoverinfo: "skip", marker: { color: faded("series-none", 0.6) } },
      {
        type: "scatter",
        mode: points.length > 80 ? "lines" : "lines+markers",
        x,
        y: points.map((point) => point.usd),
        fill: "tozeroy",
        fillcolor: faded("accent", 0.08),
        cliponaxis: false,
        line: { color: colour("accent"), width: 2 },
        marker: { size: 8, color: points.map((point) => colour(point.tone)), line: { color: colour("card"), width: 1.5 } },
        hovertext: points.map((point) => tip(point.lines)),
        hoverinfo: "text",
      },
    ];
    // A limit far above the spend would flatten the curve.
    const shown = limit && limit.usd <= total * 4;
    const top = Math.max(total, shown ? limit.usd : 0) * 1.12 || 1;
    const xaxis = { dtick: Math.ceil(x.at(-1) / ticks / 2), tickformat: ",d", title: { text: "call", standoff: 6, font: { size: 12 } } };
    const rest = { shapes: shown ? [rule(limit.usd, limit.text, "bad")] : [], bargap: 0.6, barcornerradius: 2, hovermode: "x" };
    return [traces, layout(xaxis, { range: [0, top] }, rest)];
  },
};

function draw(element) {
  if (!element.clientWidth) return;
  const chart = JSON.parse(element.dataset.chart);
  const [traces, look] = CHARTS[chart.kind](chart, Math.max(3, Math.floor(element.clientWidth / 95)));
  const isNew = !element.data;
  Plotly.react(element, traces, { ...look, width: element.clientWidth, height: element.clientHeight }, { displayModeBar: false });
  if (isNew && chart.kind === "runs") {
    element.on("plotly_click", (event) => location.assign(`/runs/${event.points[0].customdata}`));
    element.on("plotly_hover", () => element.classList.add("pointing"));
    element.on("plotly_unhover", () => element.classList.remove("pointing"));
  }
}

const charts = (within) => [...within.querySelectorAll("[data-chart]")];
const sizes = new ResizeObserver((entries) => entries.forEach((entry) => draw(entry.target)));
const served = new WeakMap();

// Remember each part as the server sent it, before Plotly draws in it.
function adopt(element) {
  for (const part of [element, ...element.querySelectorAll("[data-part]")]) served.set(part, part.outerHTML);
  charts(element).forEach((chart) => sizes.observe(chart));
}

function swap(old, fresh) {
  const html = fresh.outerHTML;
  for (const details of old.querySelectorAll("details[open]")) {
    fresh.querySelector(`#${CSS.escape(details.id)}`)?.setAttribute("open", "");
  }
  for (const chart of charts(old)) {
    sizes.unobserve(chart);
    Plotly.purge(chart);
  }
  const focused = old.contains(document.activeElement) && document.activeElement.getAttribute("href");
  old.replaceWith(fresh);
  adopt(fresh);
  served.set(fresh, html);
  if (focused) fresh.querySelector(`[href="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}

// Never pull away what someone is selecting, choosing from or pointing at.
function inUse(part) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && selection.containsNode(part, true);
  return selected || part.querySelector("select:focus, .hoverlayer > *");
}

function say(state) {
  const pulse = document.getElementById("pulse");
  if (pulse.textContent !== state) pulse.textContent = state;
  pulse.classList.toggle("lost", state !== "Live");
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(120000) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const [main, fresh] = [document, page].map((one) => one.querySelector("main"));
  document.title = page.title;
  if (main.dataset.page !== fresh.dataset.page) return swap(main, fresh);
  for (const part of fresh.querySelectorAll("[data-part]")) {
    const old = document.getElementById(part.id);
    if (old && served.get(old) !== part.outerHTML && !inUse(old)) swap(old, part);
  }
}

async function keepFresh() {
  const began = performance.now();
  if (!document.hidden) await refresh().then(() => say("Live"), () => say("Not connected"));
  // A run's page is read whole each time, so a very long one is asked for less often.
  const rest = location.pathname === "/" ? 0 : Math.min((performance.now() - began) * 10, 60000);
  setTimeout(keepFresh, Math.max(REFRESH_MS, rest));
}

const redraw = () => charts(document).forEach(draw);

document.addEventListener("change", (event) => event.target.form?.submit());
document.addEventListener("click", async ({ target }) => {
  if (target.id === "theme") {
    const system = prefersDark.matches ? "dark" : "light";
    const chosen = (root.dataset.theme || system) === "dark" ? "light" : "dark";
    // Choosing the system's own theme goes back to following it.
    root.dataset.theme = localStorage.theme = chosen === system ? "" : chosen;
    redraw();
  } else if (target.matches("[data-copy]")) {
    await navigator.clipboard.writeText(target.previousElementSibling.textContent);
    target.textContent = "Copied";
  }
});
prefersDark.addEventListener("change", redraw);
adopt(document.querySelector("main"));
setTimeout(keepFresh, REFRESH_MS);
